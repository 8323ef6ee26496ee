use jiff::Timestamp;

use super::evidence::EvidenceBuilder;
use super::report::ReportBuilder;
use super::*;
use crate::http::refusal::Reason;
use crate::journal::{Decision, Filter, Record, Time};
use crate::store::History;

fn record(url: &str, reason: Option<Reason>) -> Record<'static> {
    let decision = if reason.is_some() { Decision::Deny } else { Decision::Allow };
    let url = url.to_owned().into();
    Record { url, method: "GET".into(), decision, reason, ..Record::default() }
}

fn report(records: impl IntoIterator<Item = Record<'static>>) -> Report {
    let mut builder = ReportBuilder::default();
    records.into_iter().for_each(|record| builder.add(&record));
    builder.finish()
}

#[test]
fn a_page_is_lost_once_however_often_it_is_retried_and_not_if_it_is_fetched_later() {
    let late = |page| record(&format!("http://a.test/{page}"), Some(Reason::WaitExceeded));
    let report = report([late(1), late(1), late(1), late(2), record("http://a.test/2", None)]);
    assert_eq!((report.lost[0].pages, report.lost[0].tally.count), (1, 4));
}

#[test]
fn past_the_limit_on_groups_every_record_is_still_counted() {
    let denied = |host| record(&format!("http://h{host}.test/"), Some(Reason::SiteDenied));
    let report = report((0..31_000).map(denied));
    assert_eq!(report.hosts[0].name, "(all others)");
    assert_eq!(report.hosts[0].volume.denied, 1000);
    assert_eq!(report.refusals.iter().map(|it| it.tally.count).sum::<u64>(), 31_000);
}

#[test]
fn gaps_go_by_when_requests_were_sent_and_by_their_own_group() {
    let mut evidence = EvidenceBuilder::new(&"a.test".parse().unwrap());
    // In the order that they ended.
    for (millis, group, asked) in
        [(2100, "*", 2000), (0, "*", 2000), (2200, "Partner", 0), (3600, "*", 2000)]
    {
        let sent_at = Some(Time(Timestamp::from_millisecond(millis).unwrap()));
        evidence.add(&Record {
            sent_at,
            group: group.into(),
            crawl_delay_ms: Some(asked),
            ..Record::default()
        });
    }
    let evidence = evidence.finish(&Filter::default(), &History::open(&[]).unwrap()).unwrap();
    assert_eq!(evidence.shortest_gap_ms, Some(100.0));
    assert_eq!((evidence.gaps[0].shortest_gap_ms, evidence.gaps[0].too_short), (Some(1500.0), 1));
}

#[test]
fn a_strangers_text_stays_text_in_every_format() {
    let nasty = Record {
        crawler: "=cmd|a;@b".into(),
        rule: "Disallow: /<script>\x1b[2J".into(),
        ..record("http://a.test/", Some(Reason::RobotsDisallow))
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
