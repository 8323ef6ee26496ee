//! `CRAWLGATE_*` variables. `pacing.max_wait` is `CRAWLGATE_PACING_MAX_WAIT`.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use toml::Value;

use super::{ConfigError, Settings};

pub type Variables = BTreeMap<String, String>;
type Setter = fn(&mut Settings, &str) -> Result<(), toml::de::Error>;

macro_rules! settable {
    ($($($key:ident).+),* $(,)?) => {
        &[$((
            concat!("crawlgate" $(, "_", stringify!($key))+),
            |settings, text| read(text).map(|value| settings.$($key).+ = value),
        )),*]
    };
}

#[rustfmt::skip]
const SETTABLE: &[(&str, Setter)] = settable![
    listen, state_dir, mode, require_review, identity.user_agent, identity.purposes, clients.allow,
    identity.signing_key, identity.signature_agent,
    robots.ttl, robots.timeout, robots.retry, robots.hold, robots.when_unreachable,
    pacing.default_delay, pacing.max_in_flight, pacing.max_wait, pacing.backoff,
    pacing.domain_delay, pacing.latency_factor,
    network.allow_private, network.connect_timeout, network.read_timeout, network.via,
    network.nameservers, network.resolve, tls.extra_roots, tls.ca_cert, tls.ca_key,
    signals.training_crawlers, signals.input_crawlers,
    cache.enabled, cache.heuristic, cache.ignore_headers, cache.memory_size, cache.disk_size,
    journal.max_age, journal.max_size, journal.stdout,
    admin.enabled, admin.listen, admin.hosts, admin.token, admin.token_file,
    cluster.url, cluster.url_file, cluster.sentinel_password, cluster.trust, cluster.name, cluster.prefix,
    run.capture, run.capture_ports,
];

/// Reads a value written as in the file, as bare text, or as a list with commas.
fn read<T: DeserializeOwned>(text: &str) -> Result<T, toml::de::Error> {
    let as_written = text.parse::<Value>().unwrap_or_else(|_| text.into());
    let as_list = || Value::from(text.split(',').map(str::trim).collect::<Vec<_>>());
    as_written.try_into().or_else(|error: toml::de::Error| {
        if error.message().contains("expected a sequence") {
            as_list().try_into()
        } else {
            Value::from(text).try_into().map_err(|_| error)
        }
    })
}

/// Picks the variables that hold settings. A name that is a letter or two off is an error;
/// the rest are left alone, as they may be a `password_env` or come from an orchestrator.
pub fn select(variables: impl Iterator<Item = (String, String)>) -> Result<Variables, ConfigError> {
    let mut selected = BTreeMap::new();
    for (name, value) in variables {
        if !name.starts_with("CRAWLGATE_") || value.is_empty() {
            continue;
        }
        let lower = name.to_lowercase();
        let distances =
            SETTABLE.iter().map(|(known, _)| (strsim::osa_distance(&lower, known), known));
        match distances.min() {
            Some((0, _)) => drop(selected.insert(name, value)),
            Some((distance, known)) if distance <= known.len() / 12 => {
                let advice = format!("unknown variable: did you mean {}?", known.to_uppercase());
                return Err(ConfigError::at(&name, advice));
            }
            _ => {}
        }
    }
    Ok(selected)
}

pub fn apply(variables: &Variables, settings: &mut Settings) -> Result<(), ConfigError> {
    for (known, set) in SETTABLE {
        let name = known.to_uppercase();
        if let Some(text) = variables.get(&name) {
            set(settings, text).map_err(|error| ConfigError::at(&name, error.message()))?;
        }
    }
    Ok(())
}
