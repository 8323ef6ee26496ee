//! One client connection, and what its requests have in common.

use std::net::IpAddr;
use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{HOST, HeaderMap, HeaderValue, PROXY_AUTHORIZATION, USER_AGENT};
use hyper::http::request::Parts;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::socket::SocketFlags;
use super::workers::Worker;
use super::{Gate, Listener, RemoteRunOptions};
use crate::http::refusal::{Reason, Refusal};
use crate::journal::Counts;
use crate::policy::{Caller, ClientInfo};
use crate::target::{BadTarget, Host, Origin, Target};

const MAX_URL_BYTES: usize = 32 << 10;
const MAX_HEADER_BYTES: usize = 64 << 10;

pub struct ClientConnection {
    pub listener: Arc<Listener>,
    pub worker: Arc<Worker>,
    address: IpAddr,
    pub address_text: String,
    pub tunnel: Option<Tunnel>,
    pub options: RemoteRunOptions,
    pub flags: Arc<SocketFlags>,
    /// The entrance's, in a copy that no other connection locks.
    pub closing: CancellationToken,
    /// `None` past the limit on connections, when it is served only to be told so.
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
    /// Whether anything has been said yet about its User-Agent.
    pub introduced: std::sync::Once,
    claimed: [Option<Box<[u8]>>; 2],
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

    /// Who a request is from, under the settings now in force. Most requests repeat the last answer.
    pub fn identify(&self, headers: &HeaderMap) -> Result<Arc<Identity>, Refusal> {
        if self.connection_permit.is_none() {
            return Err(Refusal::new(
                Reason::Overloaded,
                "the gate has as many connections as it can take",
            )
            .advise("Close idle connections, or raise the gate's limit on open files.")
            .retry_after(std::time::Duration::from_secs(1)));
        }
        let authorization = self
            .tunnel
            .as_ref()
            .and_then(|it| it.authorization.as_ref())
            .or_else(|| headers.get(PROXY_AUTHORIZATION));
        let claim = ClientInfo {
            address: self.address,
            authorization,
            user_agent: headers.get(USER_AGENT),
            purposes: self.options.purposes,
        };
        let claimed =
            [claim.authorization, claim.user_agent].map(|value| value.map(HeaderValue::as_bytes));
        let (policy, mut last) = (self.gate().policy.load(), self.last.lock());
        if let Some(last) = &*last
            && Arc::ptr_eq(&last.caller.policy, &policy)
            && last.claimed.each_ref().map(Option::as_deref) == claimed
        {
            return Ok(last.clone());
        }
        let caller = policy.identify(&claim, self.listener.run_options.as_ref())?;
        let counts = self.gate().counts.of(&caller.crawler, caller.is_configured);
        let identity = Identity {
            caller,
            counts,
            introduced: std::sync::Once::new(),
            claimed: claimed.map(|it| it.map(Box::from)),
        };
        Ok(last.insert(Arc::new(identity)).clone())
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
