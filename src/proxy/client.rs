//! One client connection, and what its requests have in common.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

use hyper::header::{
    HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION, RANGE, USER_AGENT,
};
use hyper::http::request::Parts;
use hyper::{StatusCode, Version};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::bad_url::Parsing;
use super::heartbeat::Heartbeat;
use super::hints::Hints;
use super::identity::Identity;
use super::run::{OpenRequest, Run};
use super::socket::SocketFlags;
use super::{Listener, reporting};
use crate::cache::SessionOwner;
use crate::config::{ProxyUrl, Purposes};
use crate::gate::{self, Client, Forecast, Gate, RecentSites, RequestContext, Waits, Worker};
use crate::http::headers::{self, basic_credentials, seconds_in};
use crate::http::refusal::{Reason, Refusal};
use crate::journal::Record;
use crate::policy::{ClientInfo, PolicyRequest, Verdict};
use crate::store::Pending;
use crate::target::{BadTarget, Host, Origin, Scheme, Target, is_masked};
use crate::util::secret_hash::SecretHash;

const PREFER: HeaderName = HeaderName::from_static("prefer");
const MAX_URL_BYTES: usize = 32 << 10;
const MAX_HEADER_BYTES: usize = 64 << 10;

pub type ClientRequest = RequestContext<ClientConnection>;

pub struct ClientConnection {
    pub listener: Arc<Listener>,
    pub worker: Arc<Worker>,
    address: IpAddr,
    pub address_text: String,
    pub tunnel: Option<Tunnel>,
    pub captured: Option<Captured>,
    pub run: Option<Arc<Run>>,
    /// What a teammate's run has added.
    pub purposes: Purposes,
    /// The credentials of a teammate's run, for clients that send none.
    pub run_authorization: Option<HeaderValue>,
    pub heartbeat: Arc<Heartbeat>,
    pub flags: Arc<SocketFlags>,
    pub parsing: Parsing,
    /// Child of the listener's shutdown token, to avoid a shared lock.
    pub closing: CancellationToken,
    /// `None` past the limit on connections. Its first request is then refused.
    pub connection_permit: Option<Arc<OwnedSemaphorePermit>>,
    last: Mutex<Option<Arc<Identity>>>,
}

/// Where a captured connection was going.
#[derive(Clone)]
pub enum Captured {
    Site(SocketAddr),
    /// Its requests must leave through this proxy, and their `Proxy-Authorization` is meant for it.
    Proxy(ProxyUrl),
}

pub struct Tunnel {
    pub origin: Origin,
    /// From the CONNECT. Requests inside the tunnel do not repeat it.
    pub authorization: Option<HeaderValue>,
}

impl ClientConnection {
    pub fn new(
        listener: Arc<Listener>,
        worker: Arc<Worker>,
        address: IpAddr,
        connection_permit: Option<Arc<OwnedSemaphorePermit>>,
    ) -> Self {
        let closing = listener.closing.child_token();
        Self {
            run: listener.run.clone(),
            listener,
            worker,
            address,
            address_text: address.to_string(),
            connection_permit,
            flags: Arc::default(),
            parsing: Parsing::default(),
            tunnel: None,
            captured: None,
            purposes: Purposes::default(),
            run_authorization: None,
            heartbeat: Arc::default(),
            closing,
            last: Mutex::default(),
        }
    }

    /// The same connection, for the requests that come after a CONNECT or an upgrade.
    pub fn upgraded(&self, tunnel: Option<Tunnel>) -> Self {
        let permit = self.connection_permit.clone();
        Self {
            tunnel,
            captured: self.captured.clone(),
            run: self.run.clone(),
            purposes: self.purposes,
            run_authorization: self.run_authorization.clone(),
            flags: self.flags.clone(),
            ..Self::new(self.listener.clone(), self.worker.clone(), self.address, permit)
        }
    }

    pub fn hints(&self) -> &Hints {
        self.run.as_ref().map_or(&self.listener.hints, |run| &run.hints)
    }

    pub fn gate(&self) -> &Gate {
        &self.listener.gate
    }

    /// For the record of a request that names no URL. Empty outside a tunnel.
    pub fn tunnel_url(&self) -> String {
        self.tunnel.as_ref().map(|it| it.origin.to_string()).unwrap_or_default()
    }

    /// The Host header of a run's request whose target has no host, or has `localhost` in its place.
    /// Node's own proxy support sends both, for Crawlee among others.
    pub fn host_from_node<'a>(&self, head: &'a Parts) -> Option<&'a str> {
        let is_incomplete = head.uri.authority().is_none_or(|it| it == "localhost")
            && head.uri.scheme_str() != Some("https");
        if self.run.is_none() || self.captured.is_some() || !is_incomplete {
            return None;
        }
        // A run within this one names the port itself.
        headers::text(&head.headers, HOST).filter(|&host| host != "127.0.0.1")
    }

    pub fn target(&self, head: &Parts) -> Result<Target, Refusal> {
        if head.uri.path_and_query().is_some_and(|path| path.as_str().len() > MAX_URL_BYTES) {
            let cause = format!("the URL is over {} KiB long", MAX_URL_BYTES >> 10);
            return Err(bad_request(cause).with_status(StatusCode::URI_TOO_LONG));
        }
        let sizes = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        if sizes.sum::<usize>() > MAX_HEADER_BYTES {
            let cause = format!("the headers are over {} KiB long", MAX_HEADER_BYTES >> 10);
            return Err(bad_request(cause).with_status(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE));
        }
        let hosts = || head.headers.get_all(HOST).iter();
        if head.headers.len() > head.headers.keys_len() && hosts().count() > 1 {
            return Err(bad_request("the request has more than one Host line"));
        }
        match &self.tunnel {
            Some(tunnel) => {
                let named = head.uri.authority().map(|it| it.as_str().as_bytes());
                let mut named = named.into_iter().chain(hosts().map(HeaderValue::as_bytes));
                named.try_for_each(|authority| check_authority(&tunnel.origin, authority))?;
                Ok(Target::new(tunnel.origin.clone(), head.uri.path_and_query())?)
            }
            None if let Some(host) = self.host_from_node(head) => {
                Ok(Target::new(Origin::parse(Scheme::Http, host)?, head.uri.path_and_query())?)
            }
            None if head.uri.authority().is_some() => Ok(Target::from_uri(&head.uri)?),
            None if let Some(Captured::Site(destination)) = self.captured => {
                let named = hosts()
                    .next()
                    .map(|it| Host::with_port(&String::from_utf8_lossy(it.as_bytes())));
                let host = named.transpose()?.map_or(destination.ip().into(), |(host, _)| host);
                Ok(Target::new(
                    Origin::new(Scheme::Http, host, destination.port()),
                    head.uri.path_and_query(),
                )?)
            }
            None => Err(bad_request("this is a proxy, and the request names no site")
                .advise("Point a scraper at it with:\n  eval \"$(crawlgate env)\"")),
        }
    }
}

impl Client for ClientConnection {
    type Identity = Identity;

    fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    fn name(&self) -> &str {
        &self.address_text
    }

    fn run(&self) -> Option<&str> {
        self.run.as_ref()?.id.as_deref()
    }

    fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    /// Most requests on a connection have the same identity as the last.
    fn identify(&self, headers: &HeaderMap) -> Result<Arc<Identity>, Refusal> {
        if self.connection_permit.is_none() {
            let cause = "the gate has as many connections as it can take";
            return Err(Refusal::new(Reason::Overloaded, cause)
                .advise("Close idle connections, or raise the gate's limit on open files.")
                .retry_after(Duration::from_secs(1)));
        }
        let on_connect = self.tunnel.as_ref().and_then(|it| it.authorization.as_ref());
        let authorization = on_connect.or_else(|| headers.get(PROXY_AUTHORIZATION));
        let user_agent = headers.get(USER_AGENT);
        let claimed = [authorization, user_agent].map(|value| value.map(HeaderValue::as_bytes));
        let policy = self.gate().current_policy.load();
        let mut last = self.last.lock();
        if let Some(last) = &*last
            && Arc::ptr_eq(&last.caller.policy, &policy)
            && last.claimed.each_ref().map(Option::as_deref) == claimed
        {
            return Ok(last.clone());
        }
        let (authorization, proxy) = match &self.captured {
            Some(Captured::Proxy(url)) => {
                let sent = authorization.and_then(basic_credentials);
                let sent =
                    sent.map(|(user, password)| (user, String::from_utf8_lossy(&password).into()));
                (
                    None,
                    Some(ProxyUrl { credentials: sent.or(url.credentials.clone()), ..url.clone() }),
                )
            }
            _ => (authorization, None),
        };
        let authorization = authorization.or(self.run_authorization.as_ref());
        let info = ClientInfo {
            address: self.address,
            authorization,
            user_agent,
            purposes: self.purposes,
            proxy,
        };
        let mut caller = policy.identify(&info, self.listener.run_options.as_ref())?;
        caller.run = self.run.as_ref().and_then(|it| it.id.clone());
        self.gate().user_agents.note(&caller);
        let counts = self.gate().counts.of(&caller.crawler, caller.entry().is_some());
        // Runs with no name of their own may be unrelated, though their library is the same.
        let is_unnamed = caller.entry().is_none()
            && *caller.crawler == *caller.agent.as_deref().unwrap_or_default();
        let recent_sites = match &self.run {
            Some(run) if is_unnamed => run.recent_sites.clone(),
            _ => self.gate().recent_sites.get_with_by_ref(&caller.crawler, Arc::default),
        };
        let claimed = claimed.map(|it| it.map(Box::from));
        let identity =
            Identity { caller, counts, recent_sites, user_agent_checked: Once::new(), claimed };
        Ok(last.insert(Arc::new(identity)).clone())
    }

    fn judge(
        &self,
        request: &PolicyRequest,
        waits: Waits,
    ) -> impl Future<Output = Result<Verdict, Refusal>> {
        self.worker.judge(request, waits)
    }

    /// A run keeps its cookies until it ends. Of other clients, only the connection is known.
    fn session_owner(self: &Arc<Self>) -> SessionOwner {
        match &self.run {
            Some(run) => Arc::downgrade(run) as SessionOwner,
            None => Arc::downgrade(self) as SessionOwner,
        }
    }

    fn recent_sites(identity: &Identity) -> Option<&RecentSites> {
        Some(&identity.recent_sites)
    }

    fn on_wait(context: &ClientRequest) {
        let is_waiting = context.waiting_since.is_some();
        context.client.flags.is_waiting.store(is_waiting, Relaxed);
        if let Some(run) = &context.client.run {
            run.set_waiting(context.key(), is_waiting);
        }
    }

    fn on_forecast(&self, forecast: Forecast) {
        self.heartbeat.expect(forecast);
    }

    fn on_sent(&self) {
        self.heartbeat.end();
    }

    fn on_record(context: &ClientRequest, record: &Record) {
        let client = &context.client;
        reporting::count(client.gate(), context, record);
        // Being asked for a proxy's password is a step on the way, and no outcome.
        let is_challenge = record.reason == Some(Reason::AuthRequired)
            && matches!(client.captured, Some(Captured::Proxy(_)));
        if let Some(run) = &client.run
            && run.close(context.key(), Some(record).filter(|_| !is_challenge))
        {
            // The stored period must take this late record in.
            run.store(client.gate(), |_| {}).into_iter().for_each(Pending::detach);
        }
        if !(record.dropped_asset && client.run.is_some()) {
            reporting::log(client.hints(), context, record);
        }
    }
}

impl ClientRequest {
    pub fn begin(client: Arc<ClientConnection>, head: &Parts) -> Box<Self> {
        let mut context = Self::new(client, Some(head.method.clone()), head.version);
        context.max_wait = seconds_in(&head.headers, PREFER, "wait").unwrap_or(Duration::MAX);
        if head.version == Version::HTTP_11 {
            context.client.heartbeat.start(context.began);
        }
        context
    }

    /// Works out who asks for what.
    pub fn open(&mut self, head: &Parts) -> Result<Target, Refusal> {
        let target = self.client.target(head);
        let url = target.as_ref().map_or_else(|_| self.client.tunnel_url(), Target::masked);
        self.url_hash = target
            .as_ref()
            .ok()
            .filter(|_| is_masked(&url))
            .and_then(|it| SecretHash::of(it.path_and_query().as_str().as_bytes()).value());
        self.request_hash = head.headers.get(RANGE).map(|it| SecretHash::of(it.as_bytes()));
        self.set_url(url);
        let may_burst = self.identify(&head.headers)?.caller.may_burst;
        let target = target?;
        if let Some(run) = &self.client.run {
            let (host, is_asset) =
                (target.origin.host().clone(), gate::is_asset(&target, &head.headers));
            run.open(
                self.key(),
                OpenRequest { host, began: self.began, is_waiting: false, is_asset, may_burst },
            );
        }
        Ok(target)
    }

    /// Passes a 407 on, because browsers and Java give a proxy its password only when they are asked for it.
    pub async fn ask_for_proxy_password(
        &self,
        head: &Parts,
        target: &Target,
    ) -> Result<(), Refusal> {
        let (Some(Captured::Proxy(url)), Some(caller)) = (&self.client.captured, self.caller())
        else {
            return Ok(());
        };
        if self.client.tunnel.is_some() || head.headers.contains_key(PROXY_AUTHORIZATION) {
            return Ok(());
        }
        let request = PolicyRequest::new(caller, target, false);
        // Boxed, so that other requests do not carry the state of a dial.
        if request.site_objection().is_none()
            && request.check_denial().is_ok()
            && Box::pin(request.route.proxy_wants_credentials(&target.origin)).await
        {
            return Err(Refusal::new(
                Reason::AuthRequired,
                format!("the proxy {url} wants a name and a password"),
            ));
        }
        Ok(())
    }

    /// Records bytes that could not be read as a request.
    pub fn unparsed(client: Arc<ClientConnection>, refusal: Refusal) {
        let mut context = Self::new(client, None, Version::default());
        context.set_url(context.client.tunnel_url());
        _ = context.identify(&HeaderMap::new());
        context.status = Some(refusal.status);
        context.outcome = Some(Err(refusal.into()));
    }
}

fn check_authority(tunnel: &Origin, named: &[u8]) -> Result<(), Refusal> {
    if named == tunnel.authority().as_bytes() {
        return Ok(());
    }
    let (host, port) = Host::with_port(&String::from_utf8_lossy(named))?;
    if host == *tunnel.host() && port.is_none_or(|port| port == tunnel.port()) {
        return Ok(());
    }
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    let cause = format!("the request is for {host}{port}, in a tunnel to {}", tunnel.authority());
    let refusal = bad_request(cause).advise("Open a tunnel for each host.");
    Err(refusal.with_status(StatusCode::MISDIRECTED_REQUEST))
}

/// Whether the start of a request line is that of a request to a proxy: any target but a path or `*`.
pub fn is_for_proxy(start: &[u8]) -> bool {
    start
        .split(|&byte| byte == b' ')
        .nth(1)
        .is_some_and(|target| !matches!(target, [] | [b'/' | b'*', ..]))
}

pub fn bad_request(cause: impl Into<String>) -> Refusal {
    Refusal::new(Reason::BadRequest, cause.into())
}

impl From<BadTarget> for Refusal {
    fn from(fault: BadTarget) -> Self {
        Self::new(Reason::BadRequest, fault.to_string())
    }
}
