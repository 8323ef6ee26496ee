//! One client connection, and what its requests have in common.

use std::borrow::Borrow;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper::header::{HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION, USER_AGENT};
use hyper::http::request::Parts;
use hyper::{StatusCode, Version};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::socket::SocketFlags;
use super::{Listener, RemoteRunOptions, reporting};
use crate::cache::SessionOwner;
use crate::gate::{Client, Gate, RequestContext, Waits, Worker};
use crate::http::headers::seconds_in;
use crate::http::refusal::{Reason, Refusal};
use crate::journal::{Counts, Record};
use crate::policy::{Caller, ClientInfo, PolicyRequest, Verdict};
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
    /// Credentials come on the CONNECT alone.
    pub authorization: Option<HeaderValue>,
}

/// A caller, with the headers that it was worked out from.
pub struct Identity {
    pub caller: Caller,
    pub counts: Arc<Counts>,
    pub user_agent_checked: std::sync::Once,
    claimed: [Option<Box<[u8]>>; 2],
}

impl Borrow<Caller> for Identity {
    fn borrow(&self) -> &Caller {
        &self.caller
    }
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
        Self {
            options,
            flags: self.flags.clone(),
            ..Self::new(
                self.listener.clone(),
                self.worker.clone(),
                self.address,
                self.connection_permit.clone(),
            )
        }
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
            let refusal = Refusal::new(
                Reason::BadRequest,
                format!("the URL is over {} KiB long", MAX_URL_BYTES >> 10),
            );
            return Err(refusal.with_status(StatusCode::URI_TOO_LONG));
        }
        if head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum::<usize>()
            > MAX_HEADER_BYTES
        {
            let refusal = Refusal::new(
                Reason::BadRequest,
                format!("the headers are over {} KiB long", MAX_HEADER_BYTES >> 10),
            );
            return Err(refusal.with_status(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE));
        }
        if head.headers.len() > head.headers.keys_len()
            && head.headers.get_all(HOST).iter().count() > 1
        {
            return Err(Refusal::new(
                Reason::BadRequest,
                "the request has more than one Host line",
            ));
        }
        match &self.tunnel {
            Some(tunnel) => {
                let named = head.uri.authority().map(|it| it.as_str().as_bytes());
                let mut named = named
                    .into_iter()
                    .chain(head.headers.get_all(HOST).iter().map(HeaderValue::as_bytes));
                named.try_for_each(|authority| check_authority(&tunnel.origin, authority))?;
                Ok(Target::new(tunnel.origin.clone(), head.uri.path_and_query())?)
            }
            None if head.uri.authority().is_some() => Ok(Target::from_uri(&head.uri)?),
            None => Err(Refusal::new(
                Reason::BadRequest,
                "this is a proxy, and the request names no site",
            )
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
            return Err(Refusal::new(
                Reason::Overloaded,
                "the gate has as many connections as it can take",
            )
            .advise("Close idle connections, or raise the gate's limit on open files.")
            .retry_after(Duration::from_secs(1)));
        }
        let authorization = self
            .tunnel
            .as_ref()
            .and_then(|it| it.authorization.as_ref())
            .or_else(|| headers.get(PROXY_AUTHORIZATION));
        let info = ClientInfo {
            address: self.address,
            authorization,
            user_agent: headers.get(USER_AGENT),
            purposes: self.options.purposes,
        };
        let claimed =
            [info.authorization, info.user_agent].map(|value| value.map(HeaderValue::as_bytes));
        let (policy, mut last) = (self.gate().current_policy.load(), self.last.lock());
        if let Some(last) = &*last
            && Arc::ptr_eq(&last.caller.policy, &policy)
            && last.claimed.each_ref().map(Option::as_deref) == claimed
        {
            return Ok(last.clone());
        }
        let caller = policy.identify(&info, self.listener.run_options.as_ref())?;
        let counts = self.gate().counts.of(&caller.crawler, caller.is_configured);
        let identity = Identity {
            caller,
            counts,
            user_agent_checked: std::sync::Once::new(),
            claimed: claimed.map(|it| it.map(Box::from)),
        };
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
        reporting::count(context, record);
        reporting::log(context, record);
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
    Err(Refusal::new(
        Reason::BadRequest,
        format!("the request is for {host}{port}, in a tunnel to {}", tunnel.authority()),
    )
    .advise("Open a tunnel for each host.")
    .with_status(StatusCode::MISDIRECTED_REQUEST))
}

impl From<BadTarget> for Refusal {
    fn from(fault: BadTarget) -> Self {
        Self::new(Reason::BadRequest, fault.to_string())
    }
}
