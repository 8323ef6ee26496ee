//! What must hold for any input to each parser. The fuzzer and the seeded tests both run these.

use std::time::{Duration, SystemTime};

use crawlgate::cache::rules::{Fit, Freshness, RequestDirectives, Selection, may_share, select};
use crawlgate::journal::{Filter, Reader, latest_refusals};
use crawlgate::review::{Format, Report, render};
use crawlgate::robots::RobotsTxt;
use crawlgate::signals::{TdmRep, all_in_robots_txt, in_fields, in_html, in_robots_txt};
use crawlgate::store::History;
use crawlgate::target::Target;
use hyper::{HeaderMap, Method, StatusCode};

pub struct Parser {
    /// Also the name of its seed.
    pub name: &'static str,
    pub check: fn(&[u8]),
}

pub const ALL: [Parser; 5] = [
    Parser { name: "robots", check: robots },
    Parser { name: "target", check: target },
    Parser { name: "signals", check: signals },
    Parser { name: "cache-control", check: cache_control },
    Parser { name: "journal", check: journal },
];

/// The first line is the path to judge.
fn robots(input: &[u8]) {
    let (path, body) =
        input.split_at(input.iter().position(|&byte| byte == b'\n').map_or(0, |at| at + 1));
    let (path, file) = (String::from_utf8_lossy(path), RobotsTxt::parse(body.to_vec()));
    let lines = file.lines().count() as u32;
    for agent in [None, Some("Bot")] {
        let judgement = file.judge(agent, path.trim_end());
        assert!(
            judgement.citation().map_or(judgement.allowed(), |it| (1..=lines).contains(&it.line))
        );
        assert!(file.judge(agent, "/robots.txt").allowed());
        let signals = [
            in_robots_txt(&file, agent, &path, &Default::default()),
            all_in_robots_txt(&file, agent, &Default::default()),
        ];
        assert!(signals.concat().iter().all(|signal| signal.line <= Some(lines)));
    }
    assert!(file.notes().iter().all(|note| note.line <= lines + 1));
}

fn target(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert!(crawlgate::policy::agent_name(&text).is_none_or(|name| !name.is_empty()));
    let sent = text.parse().ok().and_then(|uri| Target::from_uri(&uri).ok());
    for target in [Target::parse(&text).ok(), sent].into_iter().flatten() {
        let uri: hyper::Uri = target.to_string().parse().expect("what is judged can be sent");
        assert_eq!(Target::from_uri(&uri).as_ref(), Ok(&target), "what is sent is what was judged");
        assert!(
            !uri.path()
                .split('/')
                .any(|segment| matches!(&*segment.to_lowercase().replace("%2e", "."), "." | ".."))
        );
        assert!(target.masked().starts_with(target.origin.as_str()));
    }
}

fn fields(input: &[u8]) -> HeaderMap {
    let field = |line: &[u8]| {
        let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
        Some((
            hyper::header::HeaderName::from_bytes(name).ok()?,
            value[1..].trim_ascii().try_into().ok()?,
        ))
    };
    input.split(|&byte| byte == b'\n').take(100).filter_map(field).collect()
}

fn signals(input: &[u8]) {
    let mut signals =
        [in_fields(&fields(input), Some("Bot")), in_html(input, Some("Bot"))].concat();
    signals.extend(
        input.split(|&byte| byte == b'\n').filter_map(|line| TdmRep::parse(line).signal_for("/a")),
    );
    assert!(signals.iter().all(|signal| signal.text.len() <= 300));
}

fn cache_control(input: &[u8]) {
    let (fields, now) = (fields(input), SystemTime::UNIX_EPOCH + Duration::from_secs(784_111_780));
    let stored = Freshness::new(StatusCode::OK, &fields, now, now);
    assert!(
        RequestDirectives::of(&fields, &[]).fit(&stored, true, now) != Fit::Usable
            || !stored.always_revalidate
    );
    assert!(!may_share(StatusCode::OK, &fields) || !fields.contains_key("set-cookie"));
    assert!(crawlgate::http::headers::retry_after(&fields, now) <= Some(Duration::from_hours(24)));
    if let Selection::Part(range) = select(&Method::GET, &fields, StatusCode::OK, &fields, 10) {
        assert!(range.start < range.end && range.end <= 10);
    }
}

fn journal(input: &[u8]) {
    thread_local!(static FOLDER: tempfile::TempDir = tempfile::tempdir().unwrap());
    FOLDER.with(|folder| {
        std::fs::write(
            folder.path().join("refused-20270102T030405.000006Z.jsonl"),
            [input, input].concat(),
        )
        .unwrap();
        let filter = Filter { host: Some("[::1]".into()), ..Filter::default() };
        let report = Report::of(
            &mut Reader::new([folder.path()], filter.clone()),
            &filter,
            &History::open(&[]).unwrap(),
        )
        .unwrap();
        assert!(
            report.traffic.totals.requests
                <= latest_refusals(folder.path(), &filter, usize::MAX).unwrap().lines.len() as u64
        );
        for format in [Format::Text, Format::Csv, Format::Html] {
            let mut out = Vec::new();
            render(&report, format, &mut out).unwrap();
            assert!(!out.contains(&0x1b));
        }
    });
}
