//! Checks that involve more than one value.

use std::collections::HashSet;
use std::time::Duration;

use ipnet::IpNet;
use toml::Spanned;

use super::{Permission, Range, Settings, Site};
use crate::util::text::nearest;

pub enum Location {
    Offset(usize),
    Key(&'static str),
}

pub struct Problem(pub Location, pub String);

impl Problem {
    /// Makes problems that point at an entry.
    pub fn of<T>(entry: &Spanned<T>) -> impl Fn(String) -> Self + use<T> {
        let offset = entry.span().start;
        move |message| Self(Location::Offset(offset), message)
    }
}

pub fn check_and_index(settings: &mut Settings) -> Result<(), Problem> {
    check_limits(settings)?;
    check_not_open(settings)?;
    let mut names = HashSet::new();
    for entry in &settings.upstreams {
        let upstream = entry.get_ref();
        let problem = Problem::of(entry);
        check_name(&upstream.name, &mut names).map_err(&problem)?;
        ensure(!upstream.urls.is_empty(), "an upstream needs at least one of `urls`")
            .map_err(problem)?;
    }
    names.clear();
    for entry in &settings.crawlers {
        let crawler = entry.get_ref();
        check_name(&crawler.name, &mut names).map_err(Problem::of(entry))?;
        check_upstream(settings, &crawler.upstream).map_err(Problem::of(entry))?;
        let message = "`hosts` needs at least one host: leave it out to allow every host";
        ensure(crawler.hosts.as_ref().is_none_or(|it| !it.is_empty()), message)
            .map_err(Problem::of(entry))?;
    }
    for entry in &settings.sites {
        let site = entry.get_ref();
        check_site(site).map_err(Problem::of(entry))?;
        check_upstream(settings, &site.upstream).map_err(Problem::of(entry))?;
    }
    for crawler in settings.crawlers.iter_mut().map(Spanned::get_mut) {
        for pattern in crawler.hosts.iter().flatten() {
            crawler.host_index.insert(pattern, 0, true);
        }
    }
    index_sites(settings)
}

fn ensure(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn check_limits(settings: &Settings) -> Result<(), Problem> {
    let Settings { robots, network, tls, .. } = settings;
    let wrong = |key, message: &str| Err(Problem(Location::Key(key), format!("{key} {message}")));
    for (key, duration) in [
        ("robots.ttl", robots.ttl),
        ("robots.timeout", robots.timeout),
        ("robots.retry", robots.retry),
        ("journal.max_age", settings.journal.max_age),
        ("network.connect_timeout", network.connect_timeout),
        ("network.read_timeout", network.read_timeout),
    ] {
        if duration.0.is_zero() {
            return wrong(key, "must be longer than zero");
        }
    }
    if robots.ttl.0 > Duration::from_hours(24) {
        return wrong("robots.ttl", "can be \"24h\" at most, as RFC 9309 asks");
    }
    if !(0.0..=100.0).contains(&settings.pacing.latency_factor) {
        return wrong("pacing.latency_factor", "must be a number from 0 to 100");
    }
    if settings.journal.max_size.0 < 64 << 10 {
        return wrong("journal.max_size", "must be at least \"64KiB\"");
    }
    match (&tls.ca_cert, &tls.ca_key) {
        (Some(_), None) => wrong("tls.ca_cert", "needs tls.ca_key too"),
        (None, Some(_)) => wrong("tls.ca_key", "needs tls.ca_cert too"),
        _ => Ok(()),
    }
}

pub fn check_not_open(settings: &Settings) -> Result<(), Problem> {
    let admin = &settings.admin;
    if admin.enabled && admin.token.is_none() && !admin.listen.0.ip().to_canonical().is_loopback() {
        let message = format!("the admin page on {} needs admin.token", admin.listen);
        return Err(Problem(Location::Key("admin.listen"), message));
    }
    let listen = settings.listen.0;
    if listen.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    let is_everyone = |ranges: &[Range]| {
        let merged = IpNet::aggregate(&ranges.iter().map(|range| range.0).collect());
        merged.iter().any(|net| net.prefix_len() <= 3)
    };
    let open = match &settings.clients.allow {
        None => !settings.has_passwords(),
        Some(allow) => {
            let unguarded = |it: &super::Crawler| {
                it.password.is_none() && (it.from.is_empty() || is_everyone(&it.from))
            };
            is_everyone(allow) && (!settings.has_passwords() || settings.crawlers().any(unguarded))
        }
    };
    let message = format!(
        "listening on {listen} would make an open proxy: list your own networks in clients.allow, \
         or give each [[crawler]] a password"
    );
    ensure(!open, &message).map_err(|message| Problem(Location::Key("listen"), message))
}

fn check_name<'a>(name: &'a str, taken: &mut HashSet<&'a str>) -> Result<(), String> {
    let usable = !name.is_empty() && !name.contains(|c: char| c == ':' || c.is_control());
    ensure(usable, "a name cannot be empty or hold a colon")?;
    ensure(taken.insert(name), &format!("another entry is named `{name}` too"))
}

fn check_upstream(settings: &Settings, wanted: &Option<String>) -> Result<(), String> {
    let Some(wanted) = wanted else { return Ok(()) };
    let message = "`upstream` takes the name of an [[upstream]] entry: put the URL in its `urls`";
    ensure(!wanted.contains("://"), message)?;
    let names = || settings.upstreams.iter().map(|entry| entry.get_ref().name.as_str());
    if names().any(|name| name == wanted) {
        return Ok(());
    }
    let guess = nearest(wanted, names()).map(|name| format!(": did you mean `{name}`?"));
    Err(format!("no [[upstream]] is named `{wanted}`{}", guess.unwrap_or_default()))
}

fn check_site(site: &Site) -> Result<(), String> {
    let has_text = |text: &str| !text.trim().is_empty();
    ensure(!site.hosts.is_empty(), "`hosts` needs at least one host")?;
    let deny = site.deny.as_deref();
    ensure(deny.is_none_or(has_text), "`deny` takes the reason, which refusals show")?;
    ensure(site.review.as_ref().is_none_or(|review| has_text(&review.by)), "a review needs `by`")?;
    if let Some(Permission { by, reason, paths, .. }) = &site.permission {
        ensure(has_text(by) && has_text(reason), "a permission needs `by` and `reason`")?;
        ensure(!paths.is_empty(), "a permission needs `paths`: [\"/\"] is the whole site")?;
        ensure(deny.is_none(), "`deny` and `permission` contradict each other: keep one")?;
    }
    let rules = [
        ("deny", site.deny.is_some()),
        ("delay", site.delay.is_some()),
        ("max_in_flight", site.max_in_flight.is_some()),
        ("shared_pace", site.shared_pace),
        ("hours", site.hours.is_some()),
        ("daily_limit", site.daily_limit.is_some()),
        ("bandwidth", site.bandwidth.is_some()),
        ("permission", site.permission.is_some()),
        ("signature", site.signature.is_some()),
    ];
    match rules.iter().find(|(_, set)| *set && site.pass_through) {
        Some((key, _)) => Err(format!("`{key}` has no effect with `pass_through`: keep one")),
        None => Ok(()),
    }
}

fn index_sites(settings: &mut Settings) -> Result<(), Problem> {
    for (at, entry) in settings.sites.iter_mut().enumerate() {
        let problem = Problem::of(entry);
        let site = entry.get_mut();
        for pattern in &site.hosts {
            let earlier = settings.site_index.insert(pattern, at, !site.pass_through);
            if earlier.is_some_and(|other| other != at) {
                let message = format!("`{pattern}` is in an earlier [[site]] too: merge the two");
                return Err(problem(message));
            }
        }
        settings.has_daily_limit |= site.daily_limit.is_some();
        if site.shared_pace {
            settings.has_shared_pace = true;
            let first = site.hosts.iter().map(|pattern| &pattern.0).min();
            site.shared_key = first.map(|first| format!("{first} (shared)"));
        }
    }
    Ok(())
}
