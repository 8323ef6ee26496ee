//! The wording of refusals.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{CachedRobots, Caller, Unreachable, Verdict};
use crate::config::{Hours, Purposes, Site};
use crate::http::refusal::{Reason, Refusal};
use crate::pacing::{Cause, Clock, Pace, Slowdown};
use crate::signals::Signal;
use crate::target::{Host, Target, site_name};
use crate::util::text::{format_duration, printable, shell_word};

/// For trouble that is likely to pass by itself.
pub const RETRY_SOON: Duration = Duration::from_secs(5);

pub fn disallowed(
    target: &Target,
    caller: &Caller,
    copy: &CachedRobots,
    verdict: &Verdict,
    now: Timestamp,
) -> Refusal {
    let agent = caller.agent.as_deref();
    let (line, rule) = verdict.citation.as_ref().map_or((0, ""), |it| (it.line, &it.rule));
    let (origin, group) = (&target.origin, verdict.group.as_deref().unwrap_or_default());
    let rule = printable(rule);
    let cause =
        format!("{origin}/robots.txt, line {line}, in the group for {group}:\n      {rule}");
    let private_flag = if caller.allow_private { "--allow-private " } else { "" };
    let agent_flag = match agent {
        // `=` keeps a name that starts with a dash from being read as a flag.
        Some(name) if name.starts_with('-') => format!("--agent={name} "),
        Some(name) => format!("--agent {name} "),
        None => String::new(),
    };
    Refusal::new(Reason::RobotsDisallow, cause).advise(format!(
        "Judged as {}, with a copy fetched {} ago. To see more:\n  crawlgate check {private_flag}{agent_flag}{}",
        agent.unwrap_or("an agent with no name"),
        format_duration(now.duration_since(copy.last_served()).try_into().unwrap_or_default()),
        shell_word(&printable(&target.masked())),
    ))
}

pub fn unreachable(file: &Target, cause: &Unreachable, retry_in: Duration) -> Refusal {
    let what = format!("{file} cannot be fetched: {}", printable(&cause.failure.to_string()));
    let hint = cause.failure.advice();
    let advice =
        format!("The gate refuses all requests to this site until it can fetch the file. {hint}");
    Refusal::new(Reason::RobotsUnreachable, what).advise(advice.trim_end()).retry_after(retry_in)
}

pub fn reserved(target: &Target, signal: &Signal, purposes: Purposes) -> Refusal {
    let uses = signal.reserves.shared_with(purposes);
    let text = printable(&signal.text);
    let cause = format!("{} reserves {uses}, in {}: {text}", target.origin, signal.whereabouts());
    Refusal::new(Reason::UsageReserved, cause).advise(format!(
        "This crawler's purposes are: {purposes}. Ask the site for a licence, or leave the page out. To see all its signals:\n  crawlgate audit {}",
        shell_word(target.origin.as_str())
    ))
}

pub fn paused(host: &Host, (left, cause): (Duration, Option<Arc<Cause>>)) -> Refusal {
    let what = cause.map_or("answered 429 or 503".into(), |it| it.to_string());
    let cause = format!("{host} {what}, and is paused for another {}", format_duration(left));
    let word = shell_word(host.as_str());
    let advice = format!("Try again then. To end the pause by hand:\n  crawlgate resume {word}");
    Refusal::new(Reason::WaitExceeded, cause).advise(advice).retry_after(left)
}

pub fn site_denied(host: &Host, why: &str) -> Refusal {
    Refusal::new(Reason::SiteDenied, format!("the team's settings deny {host}: {}", printable(why)))
        .advise("The gate's operator can change that in the host's [[site]] entry.")
}

pub fn out_of_scope(host: &Host, crawler: &str) -> Refusal {
    Refusal::new(
        Reason::OutOfScope,
        format!("{host} is not among the hosts of the crawler {crawler}"),
    )
    .advise("The gate's operator can add it to `hosts` in that [[crawler]] entry.")
}

/// Settings for a person to fill in. `site` is the entry that applies now.
pub fn review_block(host: &Host, site: Option<&Site>) -> String {
    let today = Timestamp::now().strftime("%F");
    let review =
        format!("review = {{ by = \"NAME\", on = \"{today}\", note = \"WHAT THEY FOUND\" }}");
    let mut names = site.iter().flat_map(|site| &site.hosts);
    if let Some(name) = names.find(|it| site_name(&it.0) == site_name(host.as_str())) {
        return format!("# In the [[site]] entry that names {name}:\n{review}");
    }
    // The new entry will decide alone, so it repeats the limits of the wildcard's.
    let keys = site.and_then(|site| toml::Table::try_from(site).ok()).unwrap_or_default();
    let lines = keys.iter().map(|(key, value)| match key.as_str() {
        "hosts" | "review" => String::new(),
        "shared_pace" => "# With an entry of its own, this host leaves its shared pace.\n".into(),
        _ => format!("{key} = {value}\n"),
    });
    format!("[[site]]\nhosts = [\"{host}\"]\n{}{review}", lines.collect::<String>())
}

pub fn unreviewed(host: &Host) -> Refusal {
    Refusal::new(Reason::SiteUnreviewed, format!("{host} has no review, and require_review is on"))
        .advise(format!(
            "Go through `crawlgate audit {}`, which ends with the `review` to put in a [[site]] entry.",
            shell_word(host.as_str()),
        ))
}

pub fn outside_hours(host: &Host, hours: &Hours, opens_in: Duration) -> Refusal {
    Refusal::new(Reason::OutsideHours, format!("{host} is crawled only during {hours}"))
        .advise(format!("Try again in {}.", format_duration(opens_in)))
        .retry_after(opens_in)
}

pub fn daily_limit(host: &Host, limit: u32, resets_in: Duration) -> Refusal {
    let cause = format!("today's limit of {limit} requests to {host} is used up");
    let wait = format_duration(resets_in);
    let advice = format!("Try again in {wait}, or raise daily_limit in the host's [[site]] entry.");
    Refusal::new(Reason::DailyLimit, cause).advise(advice).retry_after(resets_in)
}

pub fn crawler_limit(crawler: &str, limit: u32, resets_in: Duration) -> Refusal {
    let cause = format!("the crawler {crawler} has used up today's limit of {limit} requests");
    let wait = format_duration(resets_in);
    let advice = format!("Try again in {wait}, or raise daily_limit in its [[crawler]] entry.");
    Refusal::new(Reason::DailyLimit, cause).advise(advice).retry_after(resets_in)
}

pub fn cut_off(cause: crate::fleet::Unavailable) -> Refusal {
    let cause = format!("{cause}, so the gate cannot share the pace with other gates");
    Refusal::new(Reason::ClusterUnavailable, cause)
        .advise("The gate's log says more. The gate recovers by itself once the server works.")
        .retry_after(Duration::from_millis(250))
}

/// As in "the gate sends it one request every 4 s, with at most 2 in flight".
fn pace_in_words((pace, slowdown): (Pace, Option<Slowdown>)) -> String {
    let why = match slowdown {
        Some(Slowdown::Latency) => " while it is slow to answer",
        Some(Slowdown::RateLimit) => " so that its rate limit lasts",
        None => "",
    };
    let gap = format_duration(pace.longest());
    format!(
        "the gate sends it one request every {gap}{why}, with at most {} in flight",
        pace.max_in_flight
    )
}

pub fn no_slot(host: &Host, waited: Duration, pace: (Pace, Option<Slowdown>)) -> Refusal {
    let (waited, pace) = (format_duration(waited), pace_in_words(pace));
    Refusal::new(Reason::WaitExceeded, format!("no slot for {host} came within {waited}: {pace}")).advise(
        "Send this host fewer requests at once, or raise pacing.max_wait and the client's timeout.",
    )
}

pub fn no_slot_at_domain(host: &Host, waited: Duration, gap: Duration) -> Refusal {
    let cause = format!(
        "no slot for {host} came within {}: all names under {} together take one request every {}",
        format_duration(waited),
        host.domain().unwrap_or_default(),
        format_duration(gap),
    );
    Refusal::new(Reason::WaitExceeded, cause)
        .advise("Send this domain fewer requests at once, or raise pacing.max_wait and the client's timeout.")
}

pub fn still_fetching(host: &Host, domain_gap: Option<(Clock, Duration)>) -> Refusal {
    let mut cause = String::from("the site's robots.txt is still being fetched");
    if let Some((domain, (_, gap))) = host.domain().zip(domain_gap) {
        let gap = format_duration(gap);
        cause += &format!(
            ", or is queued: all names under {domain} together take one request every {gap}"
        );
    }
    Refusal::new(Reason::WaitExceeded, cause).retry_after(RETRY_SOON)
}

pub fn far_off(host: &Host, slot_in: Duration, pace: (Pace, Option<Slowdown>)) -> Refusal {
    let (slot_in, pace) = (format_duration(slot_in), pace_in_words(pace));
    Refusal::new(Reason::WaitExceeded, format!("the next slot for {host} is in {slot_in}: {pace}"))
        .advise(
            "Try again then. This crawler has other sites to fetch, so it was not kept waiting.",
        )
}

pub fn queue_full(host: &Host) -> Refusal {
    let cause =
        format!("too many requests are waiting for {host}, or too many hosts are being paced");
    Refusal::new(Reason::Overloaded, cause)
        .advise("Lower the crawler's concurrency.")
        .retry_after(RETRY_SOON)
}

pub fn cannot_record(what: &str) -> Refusal {
    let cause = format!("{what} cannot be written, and nothing is sent unrecorded");
    Refusal::new(Reason::JournalUnavailable, cause)
        .advise("Free some space in the gate's state directory.")
        .retry_after(RETRY_SOON)
}
