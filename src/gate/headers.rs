//! Which header fields cross the gate (RFC 9110 7.6.1).

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Version};

use crate::http::headers;
use crate::http::refusal::{Reason, Refusal};
use crate::policy::Caller;
use crate::target::Target;
use crate::upstream::Upload;

const USUAL_RESPONSE_FIELDS: usize = 24;

/// Transfer-Encoding is not here: hyper frames each side anew, and keeps any other coding it names.
fn is_hop_by_hop(name: &HeaderName) -> bool {
    match *name {
        header::CONNECTION
        | header::PROXY_AUTHORIZATION
        | header::PROXY_AUTHENTICATE
        | header::TE
        | header::UPGRADE => true,
        _ => matches!(name.as_str(), "keep-alive" | "proxy-connection"),
    }
}

/// Such headers are removed from answers, so that a site cannot forge a refusal.
pub fn is_ours(name: &HeaderName) -> bool {
    name.as_str().starts_with("crawlgate-")
}

/// No other upgrade is passed on: after `h2c`, say, requests would flow unjudged.
fn is_websocket(fields: &HeaderMap) -> bool {
    headers::list_has(fields, header::UPGRADE, "websocket")
}

fn asks_for_websocket(head: &Parts) -> bool {
    head.version == Version::HTTP_11 && head.method == Method::GET && is_websocket(&head.headers)
}

fn add_upgrade(fields: &mut HeaderMap) {
    fields.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    fields.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

fn add_via(fields: &mut HeaderMap, received: Version, caller: &Caller) {
    if caller.policy.settings.network.via {
        let via = match received {
            Version::HTTP_10 => "1.0 crawlgate",
            Version::HTTP_2 => "2 crawlgate",
            _ => "1.1 crawlgate",
        };
        fields.append(header::VIA, HeaderValue::from_static(via));
    }
}

/// Max-Forwards, where it applies (RFC 9110 7.6.2).
pub fn forwards_left(head: &Parts) -> Option<u64> {
    matches!(head.method, Method::OPTIONS | Method::TRACE)
        .then(|| headers::text(&head.headers, header::MAX_FORWARDS)?.parse().ok())?
}

/// Builds every request that leaves the gate, its own fetches included.
pub fn upstream_request(
    head: &Parts,
    target: &Target,
    caller: &Caller,
    body: Upload,
) -> Request<Upload> {
    let (authority, nominated) = (target.origin.authority(), headers::nominated(&head.headers));
    let host = |sent: Option<&HeaderValue>| match sent {
        Some(sent) if sent == authority => sent.clone(),
        _ => HeaderValue::from_str(authority).expect("a canonical host is ASCII"),
    };
    // hyper reads the answer into this same map.
    let mut fields = HeaderMap::with_capacity(head.headers.len().max(USUAL_RESPONSE_FIELDS));
    let mut user_agent = caller.user_agent.as_ref();
    let mut has_upgrade = false;
    if !head.headers.keys().any(|name| name == header::HOST) {
        fields.append(header::HOST, host(None));
    }
    for (name, value) in &head.headers {
        has_upgrade |= name == header::UPGRADE;
        let passed_on = match *name {
            // Send the host that was judged, and keep the order of the headers.
            header::HOST => Some(host(Some(value))),
            header::USER_AGENT if caller.user_agent.is_some() => user_agent.take().cloned(),
            header::TE if value == "trailers" && head.version == Version::HTTP_2 => {
                Some(value.clone())
            }
            _ if is_hop_by_hop(name) || nominated.contains(name) => None,
            _ => Some(value.clone()),
        };
        if let Some(value) = passed_on {
            fields.append(name, value);
        }
    }
    if let Some(user_agent) = user_agent {
        fields.append(header::USER_AGENT, user_agent.clone());
    }
    if let Some(left) = forwards_left(head) {
        fields.insert(header::MAX_FORWARDS, left.saturating_sub(1).into());
    }
    if has_upgrade && asks_for_websocket(head) {
        add_upgrade(&mut fields);
    }
    add_via(&mut fields, head.version, caller);

    let mut request = Request::new(body);
    *request.method_mut() = head.method.clone();
    *request.version_mut() = head.version;
    *request.headers_mut() = fields;
    // hyper keeps the letter case of each name there.
    *request.extensions_mut() = head.extensions.clone();
    request
}

pub fn downstream_response<B>(
    mut response: Response<B>,
    request: &Parts,
    caller: &Caller,
) -> Result<Response<B>, Refusal> {
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    if switches && !(asks_for_websocket(request) && is_websocket(response.headers())) {
        let cause = "the site switched to a protocol that was not asked for";
        return Err(Refusal::new(Reason::UpstreamFailed, cause));
    }
    // An HTTP/2 client takes a length that is not met for a broken stream.
    let has_no_content = response.status() == StatusCode::NO_CONTENT;
    let received = std::mem::replace(response.version_mut(), Version::HTTP_11);
    let fields = response.headers_mut();
    let nominated = headers::nominated(fields);
    if fields.contains_key(header::TRANSFER_ENCODING) && request.version != Version::HTTP_11 {
        let cause = "the site used a transfer coding, which only HTTP/1.1 can pass on";
        return Err(Refusal::new(Reason::UpstreamFailed, cause));
    }
    let stops_here = |name: &&HeaderName| {
        let is_unmet_length = *name == header::CONTENT_LENGTH && has_no_content;
        is_unmet_length || is_hop_by_hop(name) || nominated.contains(name) || is_ours(name)
    };
    for name in fields.keys().filter(stops_here).cloned().collect::<Vec<_>>() {
        fields.remove(name);
    }
    state_length_once(fields);
    if switches {
        add_upgrade(fields);
    }
    add_via(fields, received, caller);
    Ok(response)
}

/// hyper accepts a length that is repeated, which must not be forwarded so (RFC 9110 8.6).
fn state_length_once(fields: &mut HeaderMap) {
    let mut lines = fields.get_all(header::CONTENT_LENGTH).iter();
    if lines.next().is_some_and(|first| first.as_bytes().contains(&b',')) || lines.next().is_some()
    {
        let mut lengths: Vec<_> =
            headers::list(fields, header::CONTENT_LENGTH).map(str::parse::<u64>).collect();
        lengths.dedup();
        match lengths[..] {
            [Ok(length)] => fields.insert(header::CONTENT_LENGTH, length.into()),
            _ => fields.remove(header::CONTENT_LENGTH),
        };
    }
}
