//! Which requests a stored response is for.
//!
//! RFC 9111 4.1 trusts `Vary` to name the headers that matter. Sites often leave it out, so here
//! every header matters unless it is known not to.

use hyper::header::{self, HeaderMap, HeaderName};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::config::FieldName;
use crate::http::headers;
use crate::signing::{has_bot_signature, is_signature_field};

/// Raise this when the meaning of a key changes, so that older entries never match.
const VERSION: u64 = 2;

/// Whether a header stays out of the key unless `Vary` names it.
fn cannot_change_a_page(name: &HeaderName, request: &HeaderMap) -> bool {
    match name.as_str() {
        // These are in the URL and the scope, as the site sees them.
        "host" | "user-agent" => true,
        // These never reach the site.
        "connection" | "keep-alive" | "proxy-connection" | "proxy-authorization" | "te" => true,
        "if-none-match" | "if-modified-since" | "if-range" | "range" => true,
        "cache-control" | "pragma" | "content-length" => true,
        "prefer" => headers::list(request, name).all(|it| it.starts_with("wait=")),
        // Tracing.
        "baggage" => headers::list(request, name).all(|it| it.starts_with("sentry-")),
        "traceparent" | "tracestate" | "b3" | "sentry-trace" | "uber-trace-id" | "newrelic" => true,
        "x-amzn-trace-id" | "x-cloud-trace-context" => true,
        "signature" | "signature-input" | "signature-agent" => has_bot_signature(request),
        // Request ids.
        "request-id" | "x-request-id" | "x-correlation-id" => true,
        other => other.starts_with("x-b3-") || other.starts_with("x-datadog-"),
    }
}

/// A digest of a request's headers, in any order. It holds none of their text.
pub fn of_request(request: &HeaderMap, ignored: &[FieldName], with_cookies: bool) -> u64 {
    let is_ignored = |name| {
        !with_cookies && name == header::COOKIE
            || cannot_change_a_page(name, request)
            || ignored.iter().any(|it| it.0 == name)
    };
    // A page that was stored while a header was ignored may be wrong once it no longer is.
    let rules = ignored.iter().map(|it| xxh3_64_with_seed(it.0.as_ref(), VERSION));
    let fields = request.keys().filter(|&name| !is_ignored(name)).map(|name| digest(name, request));
    rules.chain(fields).fold(VERSION, u64::wrapping_add)
}

/// The headers that a response's `Vary` names, but for the User-Agent, which is in the scope, and signatures.
pub fn vary(response: &HeaderMap) -> Vec<HeaderName> {
    let named = headers::list(response, header::VARY).filter_map(|name| name.parse().ok());
    let mut names: Vec<HeaderName> =
        named.filter(|name| name != header::USER_AGENT && !is_signature_field(name)).collect();
    names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    names.dedup();
    names
}

/// The key of a request, for a response that varies by those headers.
pub fn with_vary(key: u64, vary: &[HeaderName], request: &HeaderMap) -> u64 {
    let present = vary.iter().filter(|&name| request.contains_key(name));
    present.fold(key, |key, name| xxh3_64_with_seed(&digest(name, request).to_le_bytes(), key))
}

/// What a response in a private cache varies by. The site tells one session's page from another's by
/// its ETag, so the cookies need not match. A date cannot do that, and a weak ETag may not.
pub fn private_vary(response: &HeaderMap) -> Vec<HeaderName> {
    let mut names = vary(response);
    match response.get(header::ETAG).map(|it| it.as_bytes()) {
        Some([b'W', b'/', ..]) => {}
        Some(_) => names.retain(|name| name != header::COOKIE),
        None => names.push(header::COOKIE),
    }
    names
}

fn digest(name: &HeaderName, request: &HeaderMap) -> u64 {
    let seed = xxh3_64_with_seed(name.as_ref(), 0);
    let lines = request.get_all(name).iter().map(|line| line.as_bytes());
    if matches!(*name, header::ACCEPT_LANGUAGE | header::ACCEPT_ENCODING) {
        // Case, and the space around commas, are known to mean nothing in these.
        let members = lines.flat_map(|line| line.split(|&byte| byte == b','));
        members
            .fold(seed, |seed, it| xxh3_64_with_seed(&it.trim_ascii().to_ascii_lowercase(), seed))
    } else {
        lines.fold(seed, |seed, line| xxh3_64_with_seed(line, seed))
    }
}
