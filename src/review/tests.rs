use jiff::Timestamp;

use super::report::ReportBuilder;
use super::*;
use crate::http::refusal::Reason::{self, *};
use crate::journal::{Decision, Filter, Record, Time};
use crate::store::History;

fn record(url: &str, reason: Option<Reason>) -> Record<'static> {
    let decision = match reason {
        Some(reason) if reason.is_error() => Decision::Error,
        Some(_) => Decision::Deny,
        None => Decision::Allow,
    };
    let (url, status) = (url.to_owned().into(), reason.is_none().then_some(200));
    Record { url, method: "GET".into(), decision, reason, status, ..Record::default() }
}

fn report_on(host: Option<&str>, records: impl IntoIterator<Item = Record<'static>>) -> Report {
    let filter = Filter { host: host.map(Into::into), ..Filter::default() };
    let mut builder = ReportBuilder::new(&filter);
    for record in records {
        let mut line = Vec::new();
        record.write_line(&mut line);
        builder.add(&record, &line).unwrap();
    }
    builder.finish(&filter, &History::open(&[]).unwrap()).unwrap()
}

fn report(records: impl IntoIterator<Item = Record<'static>>) -> Report {
    report_on(None, records)
}

#[test]
fn a_page_is_lost_once_however_often_it_is_retried_and_not_if_it_is_fetched_later() {
    let late = |page| record(&format!("http://a.test/{page}"), Some(WaitExceeded));
    let report = report([late(1), late(1), late(1), late(2), record("http://a.test/2", None)]);
    assert_eq!((report.lost[0].pages, report.lost[0].tally.count), (1, 4));
}

#[test]
fn what_counts_as_lost() {
    let gate = |reason| record("http://a.test/", Some(reason));
    let site = |status| Record { status: Some(status), ..record("http://a.test/", None) };
    let left = |status| Record { reason: Some(Abandoned), ..site(status) };
    let masked = |hash, status| Record {
        url: "http://a.test/?token=***".into(),
        url_hash: Some(hash),
        ..site(status)
    };
    let post =
        |request_hash, status| Record { method: "POST".into(), request_hash, ..site(status) };
    let head = Record { method: "HEAD".into(), ..site(200) };
    let challenge = Record { blocked: "challenge: Cloudflare".into(), ..site(200) };
    let reported = |status| Record {
        decision: Decision::WouldDeny,
        reason: Some(RobotsDisallow),
        ..site(status)
    };
    for (records, lost) in [
        (vec![gate(WaitExceeded)], "wait_exceeded"),
        (vec![gate(RobotsUnreachable)], "robots_unreachable"),
        (vec![gate(Abandoned)], "abandoned"),
        (vec![left(200)], "abandoned"),
        (vec![Record { status: Some(200), ..gate(UpstreamFailed) }], "upstream_failed"),
        (vec![Record { status: Some(502), ..gate(UpstreamFailed) }], "upstream_failed"),
        (vec![site(403)], "site_403"),
        (vec![site(429), gate(WaitExceeded), site(500)], "site_500"),
        (vec![challenge], "site_challenge"),
        (vec![reported(503)], "site_503"),
        (vec![gate(SiteDenied), site(503)], "site_503"),
        (vec![head, site(503)], "site_503"),
        (vec![masked(1, 200), masked(2, 429)], "site_429"),
        (vec![masked(2, 429), masked(2, 200)], ""),
        (vec![post(Some(1), 200), post(Some(2), 500), post(Some(3), 200)], "site_500"),
        (vec![site(302), site(500)], "site_500"),
        (vec![post(Some(1), 500), post(Some(1), 200), post(None, 429), post(Some(2), 200)], ""),
        (vec![Record { method: "HEAD".into(), ..site(500) }, site(200)], ""),
        (vec![site(200), site(503)], ""),
        (vec![site(503), site(404)], ""),
        (vec![site(410), left(302), reported(200)], ""),
        (vec![gate(RobotsUnreachable), gate(RobotsDisallow)], ""),
        (vec![Record { dropped_asset: true, ..gate(Abandoned) }], ""),
        (vec![Record { url: "http://a.test/robots.txt".into(), ..site(403) }], ""),
    ] {
        let causes: Vec<_> = report(records.clone()).lost.into_iter().map(|it| it.reason).collect();
        assert_eq!(causes.concat(), lost, "{records:?}");
    }
}

#[test]
fn past_the_limit_on_groups_every_record_is_still_counted() {
    let denied = |host| record(&format!("http://h{host}.test/"), Some(SiteDenied));
    let report = report((0..31_000).map(denied));
    assert_eq!(report.traffic.hosts[0].name, "(all others)");
    assert_eq!(report.traffic.hosts[0].volume.denied, 1000);
    assert_eq!(report.refusals.iter().map(|it| it.tally.count).sum::<u64>(), 31_000);
}

#[test]
fn gaps_go_by_when_requests_were_sent_and_by_their_own_group() {
    // In the order that they ended.
    let sent = [
        (2100, "a.test", "*"),
        (0, "www.a.test", "*"),
        (2200, "a.test", "Partner"),
        (3600, "a.test", "*"),
        (3650, "b.a.test", "*"),
    ];
    let records = sent.map(|(millis, host, group)| Record {
        sent_at: Some(Time(Timestamp::from_millisecond(millis).unwrap())),
        group: group.into(),
        crawl_delay_ms: Some(2000),
        ..record(&format!("http://{host}/"), None)
    });
    let evidence = report_on(Some("a.test"), records).evidence.unwrap();
    let (all, gaps) = (&evidence.spacing[0], &evidence.gaps[0]);
    assert_eq!((all.shortest_gap_ms, all.median_gap_ms), (Some(50.0), Some(100.0)));
    assert_eq!((all.most_in_a_second, all.most_in_a_minute), (2, 5));
    assert_eq!((&*gaps.host, gaps.shortest_gap_ms, gaps.too_short), ("a.test", Some(1500.0), 1));
}

#[test]
fn a_strangers_text_stays_text_in_every_format() {
    let nasty = Record {
        crawler: "=cmd|a;@b".into(),
        rule: "Disallow: /<script>\x1b[2J".into(),
        ..record("http://a.test/", Some(RobotsDisallow))
    };
    let report = report([nasty]);
    let [text, csv, html] = [Format::Text, Format::Csv, Format::Html].map(|format| {
        let mut out = Vec::new();
        render(&report, format, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    });
    assert!(text.contains(r"/<script>\u{1b}[2J") && !csv.contains('\x1b'));
    assert!(csv.contains(",'=cmd|a;'@b,"), "{csv}");
    assert!(html.contains("&#60;script&#62;") && !html.contains("<script"));
}
