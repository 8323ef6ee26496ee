//! One client connection, and what its requests have in common.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::Duration;

use hyper::header::{HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION, USER_AGENT};
use hyper::http::request::Parts;
use hyper::{StatusCode, Version};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::identity::{Identity, RemoteRunOptions};
use super::socket::SocketFlags;
use super::{Listener, reporting};
use crate::cache::SessionOwner;
use crate::gate::{Client, Gate, RequestContext, Waits, Worker};
use crate::http::headers::seconds_in;
use crate::http::refusal::{Reason, Refusal};
use crate::journal::Record;
use crate::policy::{ClientInfo, PolicyRequest, Verdict};
use crate::target::{BadTarget, Host, Origin, Target};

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
    pub options: RemoteRunOptions,
    pub flags: Arc<SocketFlags>,
    /// Child of the listener's shutdown token, to avoid a shared lock.
    pub closing: CancellationToken,
    /// `None` past the limit on connections. Its first request is then refused.
    pub connection_permit: Option<Arc<OwnedSemaphorePermit>>,
    last: Mutex<Option<Arc<Identity>>>,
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
            listener,
            worker,
            address,
            address_text: address.to_string(),
            connection_permit,
            flags: Arc::default(),
            tunnel: None,
            options: RemoteRunOptions::default(),
            closing,
            last: Mutex::default(),
        }
    }

    pub fn inside(&self, tunnel: Tunnel) -> Self {
        Self { tunnel: Some(tunnel), ..self.with_options(self.options.clone()) }
    }

    /// The same connection, after an upgrade.
    pub fn with_options(&self, options: RemoteRunOptions) -> Self {
        let permit = self.connection_permit.clone();
        let fresh = Self::new(self.listener.clone(), self.worker.clone(), self.address, permit);
        Self { options, flags: self.flags.clone(), ..fresh }
    }

    pub fn gate(&self) -> &Gate {
        &self.listener.gate
    }

    /// For the record of a request that names no URL. Empty outside a tunnel.
    pub fn tunnel_url(&self) -> String {
        self.tunnel.as_ref().map(|it| it.origin.to_string()).unwrap_or_default()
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
            None if head.uri.authority().is_some() => Ok(Target::from_uri(&head.uri)?),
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
        let info = ClientInfo {
            address: self.address,
            authorization,
            user_agent: headers.get(USER_AGENT),
            purposes: self.options.purposes,
        };
        let claimed =
            [info.authorization, info.user_agent].map(|value| value.map(HeaderValue::as_bytes));
        let policy = self.gate().current_policy.load();
        let mut last = self.last.lock();
        if let Some(last) = &*last
            && Arc::ptr_eq(&last.caller.policy, &policy)
            && last.claimed.each_ref().map(Option::as_deref) == claimed
        {
            return Ok(last.clone());
        }
        let caller = policy.identify(&info, self.listener.run_options.as_ref())?;
        let counts = self.gate().counts.of(&caller.crawler, caller.is_configured);
        let claimed = claimed.map(|it| it.map(Box::from));
        let identity = Identity { caller, counts, user_agent_checked: Once::new(), claimed };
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
        match self.listener.run_options {
            Some(_) => Arc::downgrade(&self.listener) as SessionOwner,
            None => Arc::downgrade(self) as SessionOwner,
        }
    }

    fn set_waiting(&self, is_waiting: bool) {
        self.flags.is_waiting.store(is_waiting, Relaxed);
    }

    fn on_record(context: &ClientRequest, record: &Record) {
        reporting::count(&context.client.listener, context, record);
        reporting::log(&context.client.listener, context, record);
    }
}

impl ClientRequest {
    pub fn begin(client: Arc<ClientConnection>, head: &Parts) -> Box<Self> {
        let mut context = Self::new(client, Some(head.method.clone()), head.version);
        context.max_wait = seconds_in(&head.headers, PREFER, "wait").unwrap_or(Duration::MAX);
        context
    }

    /// Works out who asks for what.
    pub fn open(&mut self, head: &Parts) -> Result<Target, Refusal> {
        let target = self.client.target(head);
        self.set_url(target.as_ref().map_or_else(|_| self.client.tunnel_url(), Target::masked));
        self.identify(&head.headers).and(target)
    }

    /// Records bytes that could not be read as a request.
    pub fn unparsed(client: Arc<ClientConnection>, refusal: Refusal) {
        let mut context = Self::new(client, None, Version::default());
        context.set_url(context.client.tunnel_url());
        _ = context.identify(&HeaderMap::new());
        context.status = Some(refusal.status);
        context.outcome = Some(Err(refusal));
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

pub fn bad_request(cause: impl Into<String>) -> Refusal {
    Refusal::new(Reason::BadRequest, cause.into())
}

impl From<BadTarget> for Refusal {
    fn from(fault: BadTarget) -> Self {
        Self::new(Reason::BadRequest, fault.to_string())
    }
}
