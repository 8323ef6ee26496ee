//! Access control for the admin listener, mainly against pages open in a local browser.

use axum::extract::Request;
use hyper::header::{AUTHORIZATION, HOST, ORIGIN};
use hyper::{HeaderMap, StatusCode};

use crate::config;
use crate::http::headers::{self, basic_credentials};
use crate::signing::DIRECTORY_PATH;
use crate::target::Host;

/// These need no token: health probes cannot always send one, and they reveal nothing.
const OPEN_PATHS: [&str; 2] = ["/healthz", "/readyz"];

pub fn check(
    settings: &config::Admin,
    request: &Request,
) -> Result<(), (StatusCode, &'static str)> {
    // It is public, and a reverse proxy asks for it under its own name.
    if request.uri().path() == DIRECTORY_PATH {
        return Ok(());
    }
    let headers = request.headers();
    // Against DNS rebinding: another site's name that resolves here would be same-origin with the page.
    let authority = headers::text(headers, HOST).unwrap_or_default();
    let is_ours = |host: Host| {
        host.address().is_some()
            || host.as_str() == "localhost"
            || settings.hosts.iter().any(|it| it.0 == host.as_str())
    };
    if authority.contains('@') || !Host::with_port(authority).is_ok_and(|(host, _)| is_ours(host)) {
        let why = "This name is not in admin.hosts. Use the address, or add the name there.";
        return Err((StatusCode::FORBIDDEN, why));
    }
    if let Some(token) =
        settings.token.as_ref().filter(|_| !OPEN_PATHS.contains(&request.uri().path()))
    {
        let bearer = headers::text(headers, AUTHORIZATION)
            .and_then(|it| it.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let offered = bearer
            .map(|(_, token)| token.trim().into())
            .or_else(|| Some(basic_credentials(headers.get(AUTHORIZATION)?)?.1));
        if !offered.is_some_and(|offered: Vec<u8>| token.is(&offered)) {
            let why = "Send admin.token as a Bearer token, or as the password with any user name.";
            return Err((StatusCode::UNAUTHORIZED, why));
        }
    }
    if !request.method().is_safe() && is_from_another_site(headers) {
        return Err((StatusCode::FORBIDDEN, "Another site's page cannot make changes here."));
    }
    Ok(())
}

pub fn is_from_another_site(headers: &HeaderMap) -> bool {
    let authority = headers::text(headers, HOST).unwrap_or_default();
    let origin = headers.get(ORIGIN).map(|it| it.to_str().unwrap_or_default());
    match (headers::text(headers, "sec-fetch-site"), origin) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => {
            !origin.split_once("://").is_some_and(|(_, it)| it.eq_ignore_ascii_case(authority))
        }
        (None, None) => false,
    }
}
