//! What `run` says of a command's traffic. Pure.

use crate::capture::Findings;
use crate::http::refusal::Reason;
use crate::journal::{Decision, Summary};
use crate::proxy::{HandshakeFailure, RunStatus};
use crate::review::LostPages;
use crate::util::text::counted;

/// The rest are counted by port.
const MAX_PLACES_NAMED: usize = 50;
const TRUST_ADVICE: &str = "It uses its own root certificates, or was started without run's variables. \
    Give it the bundle that $CRAWLGATE_CA_BUNDLE names";

pub struct Circumstances<'a> {
    /// `None` if connections were not captured.
    pub findings: Option<&'a Findings>,
    pub direct_localhost: bool,
    pub is_remote: bool,
    /// What follows `crawlgate log` to show this run's records.
    pub log_suffix: &'a str,
}

/// As in "3 requests allowed, 1 refused (1 robots_disallow)".
pub fn totals(summary: &Summary) -> String {
    let mut parts = vec![format!("{} allowed", counted(summary.total(Decision::Allow), "request"))];
    for (decision, what) in [
        (Decision::Deny, "refused"),
        (Decision::WouldDeny, "would be refused"),
        (Decision::Error, "failed"),
    ] {
        let rows = summary.0.iter().filter(|it| it.0 == decision);
        let reasons =
            rows.filter_map(|&(_, reason, count)| Some(format!("{count} {}", reason?.name())));
        let reasons = reasons.collect::<Vec<_>>().join(", ");
        if !reasons.is_empty() || decision == Decision::Deny {
            let reasons = if reasons.is_empty() { reasons } else { format!(" ({reasons})") };
            parts.push(format!("{} {what}{reasons}", summary.total(decision)));
        }
    }
    parts.join(", ")
}

/// The totals come last.
pub fn lines(status: &RunStatus, run: &Circumstances) -> Vec<String> {
    let mut lines: Vec<_> = status
        .failed_handshakes
        .iter()
        .map(|(failure, (count, host))| handshakes(failure, *count, host))
        .collect();
    lines.extend(run.findings.into_iter().flat_map(bypasses));
    if status.dropped_assets > 0 {
        lines.push(format!(
            "a browser cancelled {} while they waited",
            counted(status.dropped_assets, "image or script request")
        ));
    }
    let summary = &status.summary;
    if summary.0.is_empty() {
        if lines.is_empty() {
            lines.push(nothing_came(run));
        }
        return lines;
    }
    let is_by_rules = |it: &(_, _, _)| {
        matches!(it, (Decision::Deny, Some(Reason::RobotsDisallow | Reason::RobotsUnreachable), _))
    };
    if !run.is_remote && summary.0.iter().any(is_by_rules) {
        lines.push("if a refused host is your team's own service, add --pass-through HOST".into());
    }
    let id = status.id.as_deref().unwrap_or_default();
    let log = |flags| format!("crawlgate log --run {id}{flags}{}", run.log_suffix);
    lines.extend(status.has_purposes.then(|| {
        format!("the journal does not keep records for ever. To keep a list of the pages taken: crawlgate manifest --run {id}{}", run.log_suffix)
    }));
    lines.extend(status.lost.map(|LostPages { count, masked }| {
        let lost = format!("run {id} lost {}", counted(count, "page"));
        match masked {
            _ if count == 0 && status.has_lost_handshakes() => {
                format!("run {id} lost no recorded page, but the failed handshakes may have cost it some")
            }
            _ if count == 0 => format!("run {id} lost no page"),
            0 => format!("{lost}. To list the URLs: {}", log(" --lost --urls")),
            _ => format!(
                "{lost}, {masked} with a masked URL that cannot be retried. To list the URLs: {}",
                log(" --lost --urls")
            ),
        }
    }));
    let denied = summary.total(Decision::Deny) + summary.total(Decision::WouldDeny);
    let hint = match (denied, summary.total(Decision::Error)) {
        (0, 0) => String::new(),
        (0, _) => format!(" To see why: {}", log("")),
        _ => format!(" To see why: {}", log(" --denied")),
    };
    lines.push(format!("{}.{hint}", totals(summary)));
    lines
}

fn handshakes(failure: &HandshakeFailure, count: u64, host: &str) -> String {
    let failed = format!("{} failed, first for {host}", counted(count, "TLS handshake"));
    match failure {
        HandshakeFailure::Rejected => {
            format!("{failed}: the client does not trust the gate's CA. {TRUST_ADVICE}")
        }
        HandshakeFailure::Closed => format!(
            "{failed}: the client hung up with no request, as some do when they do not trust the gate's CA. \
             If its pages are missing, give it the bundle that $CRAWLGATE_CA_BUNDLE names"
        ),
        HandshakeFailure::Other(error) => format!("{failed}: {error}"),
    }
}

fn bypasses(findings: &Findings) -> impl Iterator<Item = String> {
    let mut places: Vec<_> = findings
        .direct
        .iter()
        .take(MAX_PLACES_NAMED)
        .map(|(place, program)| format!("{place} ({program})"))
        .collect();
    let mut ports: Vec<_> =
        findings.direct.keys().skip(MAX_PLACES_NAMED).map(|it| it.port()).collect();
    ports.sort_unstable();
    places.extend(
        ports
            .chunk_by(PartialEq::eq)
            .map(|same| format!("{} more on port {}", same.len(), same[0])),
    );
    let direct = (!places.is_empty()).then(|| {
        format!("reached directly, not through the gate: {}. If one is a site or a proxy, add its port to run.capture_ports, and for a private address, --allow-private", places.join(", "))
    });
    let unreadable = findings.unreadable.iter().map(|program| {
        format!(
            "the connections of {program} could not be captured, because its memory cannot be read"
        )
    });
    direct.into_iter().chain(unreadable)
}

fn nothing_came(run: &Circumstances) -> String {
    let mut line = String::from("nothing came through the gate");
    if run.findings.is_none() {
        line += ". Connections were not captured, so a client that ignores the proxy variables, as aiohttp and Node 20 do, was not seen by this run";
    }
    if run.direct_localhost && !run.is_remote {
        line += ". localhost goes direct, unless you add --allow-private";
    }
    line
}
