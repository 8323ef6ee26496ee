//! Tells who a request is from, and whether they may use the gate.

use std::borrow::Cow;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{CheckResult, Policy, agent_name, agent_names};
use crate::config::{
    CacheMode, Crawler, HostPattern, Mode, ProxyUrl, Purpose, Purposes, Range, Subresources,
};
use crate::http::headers::basic_credentials;
use crate::http::refusal::{Reason, Refusal};
use crate::pacing::Flow;
use crate::signing::{Form, Signer};
use crate::target::{Scheme, Target};
use crate::upstream::{self, Proxies, split_session};
use crate::util::text::nearest;

/// A client can make up any name, and the journal should not have to hold all of it.
const MAX_NAME_BYTES: usize = 100;

/// No client waits on the gate's own fetch for long, but the fetch keeps its place in the queue.
const MAX_OWN_WAIT: Duration = Duration::from_hours(48);

pub const OWN_USER_AGENT: &str = concat!("crawlgate/", env!("CARGO_PKG_VERSION"));

/// What a request says of itself.
pub struct ClientInfo<'a> {
    pub address: IpAddr,
    pub authorization: Option<&'a HeaderValue>,
    pub user_agent: Option<&'a HeaderValue>,
    /// Added to the purposes in the settings.
    pub purposes: Purposes,
    /// The proxy that a captured connection was meant for.
    pub proxy: Option<ProxyUrl>,
}

/// What the owner of the state directory has asked for one run or check.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunOptions {
    pub crawler: Option<String>,
    /// The name of the program that `run` starts. Other commands have none.
    pub command: Option<String>,
    pub allow_private: bool,
    pub replay: Option<Duration>,
    pub purposes: Vec<Purpose>,
    pub pass_through: Vec<HostPattern>,
    pub subresources: Option<Subresources>,
    /// It is one of the gate's own commands, which needs no password and is held to the rules in any mode.
    pub is_internal: bool,
    /// It only reads what a site says of itself, so no purposes apply and nothing is replayed.
    pub metadata_only: bool,
    pub is_reviewing: bool,
    /// `crawler` comes from an old record, and need not be in the settings any more.
    pub is_recorded_name: bool,
    /// A name or a whole User-Agent to use in place of the settings'.
    pub agent: Option<String>,
    /// The proxies that the run's environment named, for http and for https.
    pub proxy_urls: [Option<String>; 2],
    /// Those URLs, parsed by the gate.
    #[serde(skip)]
    pub proxies: Option<[Arc<Proxies>; 2]>,
}

#[derive(Clone)]
pub struct Caller {
    pub policy: Arc<Policy>,
    /// Empty if nothing names it.
    pub crawler: Arc<str>,
    /// The id of its `crawlgate run`.
    pub run: Option<Arc<str>>,
    /// The position of its `[[crawler]]` in the policy's settings.
    entry: Option<usize>,
    /// Whom it takes turns as.
    pub flow: Flow,
    pub agent: Option<Arc<str>>,
    /// The other names in its User-Agent. Their rules apply only where they are stricter.
    pub(super) aliases: Vec<Arc<str>>,
    /// The User-Agent that the site will see.
    pub user_agent: Option<HeaderValue>,
    pub signer: Option<Arc<Signer>>,
    pub mode: Mode,
    pub purposes: Purposes,
    pub max_wait: Duration,
    pub may_burst: bool,
    /// An audit is how a review gets made, so it cannot need one.
    pub(super) is_reviewing: bool,
    /// For how long its pages are kept whatever the site says.
    pub min_ttl: Option<Duration>,
    /// It is one of the gate's commands, such as `audit`.
    pub is_internal: bool,
    /// It reads only what a site says of itself, so what it fetches is not a page taken.
    pub metadata_only: bool,
    pub(super) has_private_cache: bool,
    /// It is the gate itself, fetching a site's rules on behalf of `crawler`.
    pub is_gate: bool,
    /// It is the gate, and has been redirected, so `robots.timeout` is running.
    pub is_redirected: bool,
    /// The caller's part of the cache key.
    pub(super) cache_digest: u64,
    pub(super) allow_private: bool,
    pub(super) proxies: Option<[Arc<Proxies>; 2]>,
    /// Its requests keep one exit of an upstream pool.
    pub(super) session: Option<Arc<str>>,
    /// The proxy that the scraper's own code names. It comes before any in the settings.
    pub(super) client_proxy: Option<Arc<Proxies>>,
    /// The hosts that its run passes through.
    pub(super) pass_through: Vec<HostPattern>,
}

impl Caller {
    /// The gate, as it fetches rules for this caller. Redirects leave by the same `proxies`.
    pub fn as_gate(&self, proxies: Option<Arc<Proxies>>) -> Self {
        Self {
            is_gate: true,
            // The crawler's `hosts` and `daily_limit` are for its pages.
            entry: None,
            // The gate's fetches do not queue behind the crawler's pages, but have its weight.
            flow: Flow { name: format!("(gate) {}", self.crawler).into(), ..self.flow },
            is_redirected: false,
            is_internal: false,
            mode: Mode::Enforce,
            // Reading the rules is no use of the site's pages, and needs no review.
            purposes: Purposes::default(),
            is_reviewing: true,
            max_wait: MAX_OWN_WAIT,
            may_burst: false,
            proxies: proxies.map(|it| [it.clone(), it]),
            ..self.clone()
        }
    }

    /// For pages that were taken long ago: only what their site says counts, with the purposes of that time.
    pub fn for_recheck(self, purposes: Purposes) -> Self {
        Self { entry: None, is_reviewing: true, purposes, ..self }
    }

    /// Who signs its request for `target`, and how, if anyone does.
    pub fn signing(&self, target: &Target) -> Option<(&Signer, Form)> {
        let signer = self.signer.as_deref().filter(|_| target.origin.scheme() == Scheme::Https)?;
        let site = self.policy.settings.site(target.origin.host().as_str());
        Some((signer, site.and_then(|it| it.signature).unwrap_or_default()))
            .filter(|it| it.1 != Form::Off)
    }

    pub fn entry(&self) -> Option<&Crawler> {
        self.entry.map(|at| self.policy.settings.crawlers[at].get_ref())
    }

    /// Whether a password or an address shows that it is the crawler that it claims to be.
    pub fn is_authenticated(&self) -> bool {
        self.entry().is_some_and(Crawler::is_authenticated)
    }

    /// The mode of its crawler. The gate's own commands are held to the rules whatever this is.
    pub fn crawler_mode(&self) -> Mode {
        self.entry().and_then(|it| it.mode).unwrap_or(self.policy.settings.mode)
    }

    /// A redirected fetch goes ahead of those that have not begun, or a busy domain would time it out.
    pub fn flow_at_domain(&self) -> &Flow {
        static REDIRECTED: LazyLock<Flow> =
            LazyLock::new(|| Flow { name: "(gate, redirected)".into(), weight: NonZeroU32::MAX });
        if self.is_redirected { &REDIRECTED } else { &self.flow }
    }

    pub(super) fn proxies(&self, scheme: Scheme) -> Option<&Arc<Proxies>> {
        self.proxies.as_ref().map(|proxies| &proxies[usize::from(scheme == Scheme::Https)])
    }
}

/// `None` for a client that matches no `[[crawler]]`.
type Matched<'a> = Result<Option<&'a Crawler>, Refusal>;

struct Credentials {
    user: String,
    password: Vec<u8>,
}

fn auth_required(cause: &str) -> Refusal {
    Refusal::new(Reason::AuthRequired, cause).advise(
        "Put the crawler's name and password in the proxy URL: http://NAME:PASSWORD@HOST:PORT",
    )
}

impl Policy {
    pub fn identify(
        self: &Arc<Self>,
        client: &ClientInfo,
        options: Option<&RunOptions>,
    ) -> Result<Caller, Refusal> {
        let basic = client.authorization.and_then(basic_credentials);
        let credentials = basic.map(|(user, password)| Credentials { user, password });
        let named = credentials.as_ref().filter(|it| self.named(&it.user).is_none());
        let session =
            named.and_then(|it| split_session(&it.user)).map(|(_, session)| session.into());
        let run_name = options.and_then(|options| options.crawler.as_deref());
        let crawler = match run_name {
            Some(name) if options.is_some_and(|it| it.is_recorded_name) => self.named(name),
            Some(name) => self.for_run(name)?,
            None if options.is_some_and(|options| options.is_internal) => None,
            None => self.admit(client.address, credentials.as_ref(), options.is_some())?,
        };
        let label = run_name
            .or(credentials.as_ref().map(|it| it.user.as_str()).filter(|it| !it.is_empty()));
        // Unlike one in the settings, this proxy is a client's choice, so the guard has a say.
        let allowed = self.network.allowed_private(options.is_some_and(|it| it.allow_private));
        if let Some(url) = &client.proxy
            && let Some(kind) = url.host.address().and_then(|it| upstream::objection(it, allowed))
        {
            return Err(Refusal::new(
                Reason::PrivateAddress,
                format!("the proxy {url} is at {kind} address"),
            ));
        }
        Ok(Caller { session, ..self.caller(crawler, label, client, options) })
    }

    /// For a command that sends no request of its own.
    pub fn caller_for(self: &Arc<Self>, options: &RunOptions) -> Result<Caller, Refusal> {
        self.caller_sending(None, options)
    }

    /// The same, as if a client had sent this User-Agent.
    pub fn caller_sending(
        self: &Arc<Self>,
        user_agent: Option<&HeaderValue>,
        options: &RunOptions,
    ) -> Result<Caller, Refusal> {
        let client = ClientInfo {
            address: std::net::Ipv4Addr::LOCALHOST.into(),
            authorization: None,
            user_agent,
            purposes: Purposes::default(),
            proxy: None,
        };
        self.identify(&client, Some(options))
    }

    fn caller(
        self: &Arc<Self>,
        crawler: Option<&Crawler>,
        label: Option<&str>,
        client: &ClientInfo,
        options: Option<&RunOptions>,
    ) -> Caller {
        let settings = &self.settings;
        let configured =
            crawler.and_then(|it| it.user_agent.as_ref()).or(settings.identity.user_agent.as_ref());
        let (is_internal, metadata_only) =
            options.map_or((false, false), |it| (it.is_internal, it.metadata_only));
        let sent = configured.map(|it| &it.1).or(client.user_agent).map(HeaderValue::as_bytes);
        let mut text = sent.or(is_internal.then_some(OWN_USER_AGENT.as_bytes()));
        let spelled = String::from_utf8_lossy(sent.unwrap_or_default());
        let mut agent = crawler
            .and_then(|it| Some(it.agent.as_ref()?.0.as_str()))
            .or_else(|| agent_name(&spelled));
        // A name that the settings give already keeps the whole User-Agent that goes with it.
        if let Some(given) =
            options.and_then(|it| it.agent.as_deref()).filter(|&given| Some(given) != agent)
        {
            text = Some(given.as_bytes());
            agent = CheckResult::agent_in(given);
        }
        let sent_text = String::from_utf8_lossy(text.unwrap_or_default());
        let aliases = agent_names(&sent_text).into_iter().filter(|&it| Some(it) != agent);
        // Copy it, because the request's header would keep the whole read buffer alive.
        let user_agent = text.and_then(|text| HeaderValue::from_bytes(text).ok());
        let purposes =
            crawler.and_then(|it| it.purposes.as_ref()).unwrap_or(&settings.identity.purposes);
        let for_run = options.iter().flat_map(|it| &it.purposes);
        let purposes = purposes.iter().chain(for_run).copied().chain(client.purposes.iter());
        let short = |name: &str| Arc::from(&name[..name.floor_char_boundary(MAX_NAME_BYTES)]);
        let own_proxies = crawler.and_then(|it| self.network.proxies(it.upstream.as_ref()?));
        let name = crawler
            .map(|it| it.name.as_str())
            .or(label)
            .or(is_internal.then_some("crawlgate"))
            .or(agent)
            .unwrap_or_default();
        // A User-Agent must not put its requests among those of a crawler that proves who it is.
        let is_taken = crawler.is_none() && self.named(name).is_some_and(Crawler::is_authenticated);
        let name = &*if is_taken { Cow::from(format!("(unproven) {name}")) } else { name.into() };
        let min_ttl = options
            .and_then(|it| it.replay)
            .or_else(|| Some(crawler?.cache_min_ttl?.0))
            .filter(|it| !it.is_zero() && !metadata_only);
        let has_private_cache =
            min_ttl.is_none() && crawler.is_some_and(|it| it.cache == CacheMode::Private);
        let owner = match min_ttl {
            Some(_) => xxh3_64(name.as_bytes()),
            // Apart from what it has replayed, which may hold cookies.
            None if has_private_cache => xxh3_64_with_seed(name.as_bytes(), 1),
            None => 0,
        };
        let user_agent_bytes = user_agent.as_ref().map_or(&b""[..], HeaderValue::as_bytes);
        let subresources =
            options.and_then(|it| it.subresources).or(crawler.map(|it| it.subresources));
        let mode = crawler.and_then(|it| it.mode).unwrap_or(settings.mode);
        Caller {
            policy: self.clone(),
            crawler: short(name),
            run: None,
            min_ttl,
            is_internal,
            metadata_only,
            has_private_cache,
            signer: crawler.map_or(&settings.identity.signer, |it| &it.signer).clone(),
            is_gate: false,
            is_redirected: false,
            session: None,
            client_proxy: client.proxy.as_ref().map(|url| self.network.client_proxy(url)),
            pass_through: options.map(|it| it.pass_through.clone()).unwrap_or_default(),
            cache_digest: xxh3_64_with_seed(user_agent_bytes, owner),
            entry: crawler.map(|it| self.crawlers[&it.name]),
            flow: Flow {
                name: short(name),
                weight: crawler.and_then(|it| it.weight).unwrap_or(NonZeroU32::MIN),
            },
            agent: agent.map(short),
            aliases: aliases.map(short).collect(),
            mode: if is_internal { Mode::Enforce } else { mode },
            purposes: Purposes::declared(purposes.filter(|_| !metadata_only)),
            max_wait: crawler.and_then(|it| it.max_wait).unwrap_or(settings.pacing.max_wait).0,
            may_burst: subresources == Some(Subresources::Burst),
            is_reviewing: options.is_some_and(|options| options.is_reviewing),
            allow_private: options.is_some_and(|options| options.allow_private),
            proxies: own_proxies
                .map(|it| [it.clone(), it.clone()])
                .or_else(|| options?.proxies.clone()),
            user_agent,
        }
    }

    fn named(&self, name: &str) -> Option<&Crawler> {
        self.crawlers.get(name).map(|&at| self.settings.crawlers[at].get_ref())
    }

    /// With no `[[crawler]]` at all, a name is only a label for the journal.
    fn for_run(&self, name: &str) -> Matched<'_> {
        if self.named(name).is_some() || self.settings.crawlers.is_empty() {
            return Ok(self.named(name));
        }
        let guess = nearest(name, self.settings.crawlers().map(|it| it.name.as_str()));
        let guess = guess.map(|it| format!(": did you mean `{it}`?")).unwrap_or_default();
        let cause = format!("no [[crawler]] is named `{name}`{guess}");
        Err(Refusal::new(Reason::ClientNotAllowed, cause))
    }

    fn admit(
        &self,
        address: IpAddr,
        credentials: Option<&Credentials>,
        is_own_port: bool,
    ) -> Matched<'_> {
        let not_allowed = || {
            Refusal::new(Reason::ClientNotAllowed, format!("{address} may not use this gate"))
                .advise("The gate's operator can add this address to clients.allow.")
        };
        let is_listed =
            self.settings.clients.allow.as_ref().map(|allow| Range::any_holds(allow, address));
        if is_listed == Some(false) && !is_own_port {
            return Err(not_allowed());
        }
        let is_welcome = is_listed.is_some() || address.is_loopback() || is_own_port;
        match self.select(address, credentials)? {
            Some(crawler) if is_welcome || crawler.password.is_some() => Ok(Some(crawler)),
            None if self.settings.has_passwords() => Err(auth_required(match credentials {
                Some(_) => WRONG_CREDENTIALS,
                None => "this gate needs a crawler's name and password",
            })),
            None if is_welcome => Ok(None),
            _ => Err(not_allowed()),
        }
    }

    fn select(&self, address: IpAddr, credentials: Option<&Credentials>) -> Matched<'_> {
        if let Some(offered) = credentials
            && let Some(crawler) =
                self.named(&offered.user).or_else(|| self.named(split_session(&offered.user)?.0))
        {
            let password_fits =
                crawler.password.as_ref().is_none_or(|password| password.is(&offered.password));
            let address_fits = crawler.from.is_empty() || Range::any_holds(&crawler.from, address);
            let fits = password_fits && address_fits;
            return if fits { Ok(Some(crawler)) } else { Err(auth_required(WRONG_CREDENTIALS)) };
        }
        let by_address = self.settings.crawlers().filter(|it| it.password.is_none());
        let fits =
            by_address.flat_map(|crawler| crawler.from.iter().map(move |range| (range.0, crawler)));
        let narrowest = fits
            .filter(|(range, _)| range.contains(&address))
            .min_by_key(|(range, _)| u8::MAX - range.prefix_len());
        Ok(narrowest.map(|(_, crawler)| crawler))
    }
}

/// One message for a wrong name, password or address, so that it confirms neither a name nor a password.
const WRONG_CREDENTIALS: &str =
    "the crawler's name or password is wrong, or is not for this address";
