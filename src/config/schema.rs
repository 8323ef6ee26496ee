//! Every setting and its default. `config/full.toml` says what each one means.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::host_index::HostIndex;
use super::signing::{KeyFiles, SignatureAgent};
use super::sites::Site;
use super::values::{Address, AgentName, ConfigDuration, FieldName, Range, Secret, Size};
use super::values::{HostName, HostPattern, Listen, UserAgent};
use super::{ClusterUrl, ProxyUrl, Purpose};
use crate::signing::Signer;

/// Declares a table of settings, each with its default.
macro_rules! table {
    ($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $key:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Deserialize, Serialize)]
        #[serde(default, deny_unknown_fields, expecting = "a table of settings")]
        pub struct $name {
            $($(#[$attribute])* pub $key: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)* }
            }
        }
    };
}

table!(Settings {
    listen: Listen = Listen(([127, 0, 0, 1], 3128).into()),
    /// Empty until loading fills in the platform's.
    state_dir: PathBuf = PathBuf::new(),
    mode: Mode = Mode::Enforce,
    require_review: bool = false,
    identity: Identity = Identity::default(),
    clients: Clients = Clients::default(),
    robots: Robots = Robots::default(),
    signals: Signals = Signals::default(),
    pacing: Pacing = Pacing::default(),
    network: Network = Network::default(),
    tls: Tls = Tls::default(),
    cache: Cache = Cache::default(),
    journal: Journal = Journal::default(),
    admin: Admin = Admin::default(),
    cluster: Cluster = Cluster::default(),
    run: Run = Run::default(),
    #[serde(rename = "crawler", skip_serializing_if = "Vec::is_empty")]
    crawlers: Vec<Spanned<Crawler>> = Vec::new(),
    #[serde(rename = "site", skip_serializing_if = "Vec::is_empty")]
    sites: Vec<Spanned<Site>> = Vec::new(),
    #[serde(rename = "upstream", skip_serializing_if = "Vec::is_empty")]
    upstreams: Vec<Spanned<Upstream>> = Vec::new(),
    #[serde(skip)]
    site_index: HostIndex = HostIndex::default(),
    #[serde(skip)]
    has_shared_pace: bool = false,
    #[serde(skip)]
    has_daily_limit: bool = false,
    /// `--allow-private`.
    #[serde(skip)]
    allow_all_private: bool = false,
    /// The files that the settings name. A change to one also triggers a reload.
    #[serde(skip)]
    named_files: Vec<PathBuf> = Vec::new(),
});

table!(Identity {
    user_agent: Option<UserAgent> = None,
    purposes: Vec<Purpose> = Vec::new(),
    signing_key: Option<KeyFiles> = None,
    signature_agent: Option<SignatureAgent> = None,
    #[serde(skip)]
    signer: Option<Arc<Signer>> = None,
});

table!(Run {
    capture: bool = true,
    capture_ports: Vec<u16> = vec![80, 443, 8080, 8443],
});

table!(Clients {
    allow: Option<Vec<Range>> = None,
});

table!(Robots {
    ttl: ConfigDuration = ConfigDuration::seconds(24 * 3600),
    timeout: ConfigDuration = ConfigDuration::seconds(15),
    retry: ConfigDuration = ConfigDuration::seconds(1),
    hold: ConfigDuration = ConfigDuration::seconds(4),
    when_unreachable: WhenUnreachable = WhenUnreachable::Deny,
});

table!(Signals {
    training_crawlers: Vec<AgentName> = names("GPTBot ClaudeBot Google-Extended Applebot-Extended CCBot Bytespider meta-externalagent anthropic-ai Amazonbot AI2Bot cohere-training-data-crawler"),
    input_crawlers: Vec<AgentName> = names("OAI-SearchBot PerplexityBot Claude-SearchBot ChatGPT-User Claude-User Perplexity-User"),
});

fn names(list: &str) -> Vec<AgentName> {
    list.split(' ').map(|name| AgentName(name.into())).collect()
}

impl Signals {
    /// The known AI crawlers, by what they crawl for.
    pub fn lists(&self) -> impl Iterator<Item = (Purpose, &Vec<AgentName>)> {
        [(Purpose::AiTrain, &self.training_crawlers), (Purpose::AiInput, &self.input_crawlers)]
            .into_iter()
    }
}

impl Robots {
    pub fn uses_last_copy(&self) -> bool {
        self.when_unreachable == WhenUnreachable::LastCopy
    }
}

table!(Pacing {
    default_delay: ConfigDuration = ConfigDuration::seconds(1),
    max_in_flight: NonZeroU32 = NonZeroU32::new(2).expect("not zero"),
    max_wait: ConfigDuration = ConfigDuration::seconds(120),
    backoff: ConfigDuration = ConfigDuration::seconds(10),
    domain_delay: Option<ConfigDuration> = None,
    latency_factor: f64 = 2.0,
});

impl Pacing {
    pub fn domain_delay(&self) -> Duration {
        self.domain_delay.map_or(self.default_delay.0 / 4, |it| it.0)
    }
}

table!(Network {
    allow_private: Vec<Range> = Vec::new(),
    connect_timeout: ConfigDuration = ConfigDuration::seconds(10),
    read_timeout: ConfigDuration = ConfigDuration::seconds(60),
    via: bool = false,
    nameservers: Vec<Listen> = Vec::new(),
    resolve: BTreeMap<HostName, Address> = BTreeMap::new(),
});

table!(Tls {
    extra_roots: Vec<PathBuf> = Vec::new(),
    ca_cert: Option<PathBuf> = None,
    ca_key: Option<PathBuf> = None,
});

table!(Cache {
    enabled: bool = true,
    heuristic: bool = false,
    ignore_headers: Vec<FieldName> = Vec::new(),
    memory_size: Size = Size(256 << 20),
    disk_size: Size = Size(10 << 30),
});

table!(Journal {
    max_age: ConfigDuration = ConfigDuration::seconds(90 * 24 * 3600),
    max_size: Size = Size(10 << 30),
    stdout: bool = false,
});

table!(
    #[derive(Clone, PartialEq)]
    Cluster {
        url: Option<ClusterUrl> = None,
        #[serde(skip_serializing)]
        url_file: Option<PathBuf> = None,
        #[serde(skip_serializing)]
        url_env: Option<String> = None,
        sentinel_password: Option<Secret> = None,
        #[serde(skip_serializing)]
        sentinel_password_file: Option<PathBuf> = None,
        #[serde(skip_serializing)]
        sentinel_password_env: Option<String> = None,
        trust: Option<PathBuf> = None,
        name: Option<String> = None,
        prefix: String = "crawlgate".into(),
    }
);

table!(Admin {
    enabled: bool = true,
    listen: Listen = Listen(([127, 0, 0, 1], 3129).into()),
    hosts: Vec<HostName> = Vec::new(),
    token: Option<Secret> = None,
    #[serde(skip_serializing)]
    token_file: Option<PathBuf> = None,
    #[serde(skip_serializing)]
    token_env: Option<String> = None,
});

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    Enforce,
    Report,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhenUnreachable {
    Deny,
    LastCopy,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Subresources {
    #[default]
    Paced,
    Burst,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CacheMode {
    #[default]
    Shared,
    Private,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a [[crawler]] entry")]
pub struct Crawler {
    pub name: String,
    pub password: Option<Secret>,
    #[serde(skip_serializing)]
    pub(super) password_file: Option<PathBuf>,
    #[serde(skip_serializing)]
    pub(super) password_env: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub from: Vec<Range>,
    pub user_agent: Option<UserAgent>,
    pub agent: Option<AgentName>,
    pub purposes: Option<Vec<Purpose>>,
    pub signing_key: Option<KeyFiles>,
    pub signature_agent: Option<SignatureAgent>,
    #[serde(skip)]
    pub signer: Option<Arc<Signer>>,
    pub mode: Option<Mode>,
    #[serde(default)]
    pub cache: CacheMode,
    pub max_wait: Option<ConfigDuration>,
    pub cache_min_ttl: Option<ConfigDuration>,
    pub upstream: Option<String>,
    #[serde(default)]
    pub subresources: Subresources,
    pub weight: Option<NonZeroU32>,
    pub daily_limit: Option<NonZeroU32>,
    pub hosts: Option<Vec<HostPattern>>,
    #[serde(skip)]
    pub(super) host_index: HostIndex,
}

impl Crawler {
    /// Whether a client needs more than its name to act as it.
    pub fn is_authenticated(&self) -> bool {
        self.password.is_some() || !self.from.is_empty()
    }

    /// Whether its `hosts` let it fetch from this one.
    pub fn may_fetch(&self, host: &str) -> bool {
        self.hosts.is_none() || self.host_index.covering(host).is_some()
    }
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an [[upstream]] entry")]
pub struct Upstream {
    pub name: String,
    #[serde(default)]
    pub urls: Vec<ProxyUrl>,
    #[serde(skip_serializing)]
    pub(super) urls_file: Option<PathBuf>,
    #[serde(skip_serializing)]
    pub(super) urls_env: Option<String>,
}

impl Settings {
    pub fn crawlers(&self) -> impl Iterator<Item = &Crawler> {
        self.crawlers.iter().map(Spanned::get_ref)
    }

    /// The user name and password that select a crawler. Some clients need a password even if the gate does not.
    pub fn credentials(&self, name: &str) -> anyhow::Result<(String, String)> {
        let crawler = self.crawlers().find(|crawler| crawler.name == name);
        let is_known = crawler.is_some() || self.crawlers.is_empty();
        anyhow::ensure!(is_known, "no [[crawler]] is named `{name}`");
        let password = crawler.and_then(|it| it.password.as_ref()).map_or("x", Secret::reveal);
        Ok((name.into(), password.into()))
    }

    /// Restores from `old` the settings that need a restart, and returns the keys that differed.
    pub fn keep_fixed(&mut self, old: &Self) -> anyhow::Result<Vec<&'static str>> {
        fn keep<T: Clone + PartialEq>(new: &mut T, old: &T) -> bool {
            let differs = new != old;
            new.clone_from(old);
            differs
        }
        let differed = [
            ("listen", keep(&mut self.listen, &old.listen)),
            ("state_dir", keep(&mut self.state_dir, &old.state_dir)),
            ("tls.ca_cert", keep(&mut self.tls.ca_cert, &old.tls.ca_cert)),
            ("tls.ca_key", keep(&mut self.tls.ca_key, &old.tls.ca_key)),
            ("cache.memory_size", keep(&mut self.cache.memory_size, &old.cache.memory_size)),
            ("cache.disk_size", keep(&mut self.cache.disk_size, &old.cache.disk_size)),
            ("journal.stdout", keep(&mut self.journal.stdout, &old.journal.stdout)),
            ("cluster", keep(&mut self.cluster, &old.cluster)),
            ("admin.enabled", keep(&mut self.admin.enabled, &old.admin.enabled)),
            ("admin.listen", keep(&mut self.admin.listen, &old.admin.listen)),
        ];
        // The new settings were checked against the new addresses, but the old ones stay in use.
        super::validate::check_not_open(self).map_err(|problem| anyhow::anyhow!(problem.1))?;
        Ok(differed.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect())
    }

    pub fn has_passwords(&self) -> bool {
        self.crawlers().any(|crawler| crawler.password.is_some())
    }
}
