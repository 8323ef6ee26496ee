//! Who may use the admin listener. A browser on the same machine is the likeliest way in.

use hyper::header::{AUTHORIZATION, HOST, HeaderMap, ORIGIN};
use hyper::{Method, StatusCode};

use crate::config;
use crate::http::headers::{self, basic_credentials};
use crate::target::Host;

/// Probes cannot always send a token, and these tell nothing.
const OPEN_PATHS: [&str; 2] = ["/healthz", "/readyz"];

pub fn check(
    settings: &config::Admin,
    method: &Method,
    path: &str,
    fields: &HeaderMap,
) -> Result<(), (StatusCode, &'static str)> {
    // A stranger's name that has been pointed at this address would be same-origin with the page.
    let authority = headers::text(fields, HOST).unwrap_or_default();
    let is_ours = |host: Host| {
        host.address().is_some()
            || host.as_str() == "localhost"
            || settings.hosts.iter().any(|it| it.0 == host.as_str())
    };
    if authority.contains('@') || !Host::with_port(authority).is_ok_and(|(host, _)| is_ours(host)) {
        return Err((
            StatusCode::FORBIDDEN,
            "This name is not in admin.hosts. Use the address, or add the name there.",
        ));
    }
    if let Some(token) = settings.token.as_ref().filter(|_| !OPEN_PATHS.contains(&path)) {
        let bearer = headers::text(fields, AUTHORIZATION)
            .and_then(|it| it.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let offered = bearer
            .map(|(_, token)| token.trim().into())
            .or_else(|| Some(basic_credentials(fields.get(AUTHORIZATION)?)?.1));
        if !offered.is_some_and(|offered: Vec<u8>| token.is(&offered)) {
            return Err((
                StatusCode::UNAUTHORIZED,
                "Send admin.token as a Bearer token, or as the password with any user name.",
            ));
        }
    }
    let is_same_origin = match (
        headers::text(fields, "sec-fetch-site"),
        fields.get(ORIGIN).map(|it| it.to_str().unwrap_or_default()),
    ) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => {
            origin.split_once("://").is_some_and(|(_, it)| it.eq_ignore_ascii_case(authority))
        }
        (None, None) => true,
    };
    if !method.is_safe() && !is_same_origin {
        return Err((StatusCode::FORBIDDEN, "Another site's page cannot make changes here."));
    }
    Ok(())
}
