//! The environment that sends each common client through the gate and makes it trust the CA.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use anyhow::Result;

use crate::config::{ProxyKind, ProxyUrl};
use crate::tls::ClientFiles;

/// Holds the gate's own URL, so that a later command can tell the gate from another proxy.
const OWN_PROXY: &str = "CRAWLGATE_PROXY";
/// Java reads the last of each option, so the user's own can stay in front.
const JAVA_MARKER: &str = "-Dcrawlgate=1";
const PROXY_VARIABLES: [&str; 7] =
    ["http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", OWN_PROXY];
const CA_VARIABLES: [&str; 5] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
];

/// A variable's value, under its lower-case or upper-case name.
pub fn inherited(name: &str) -> Option<String> {
    let get = |name: &str| std::env::var(name).ok().filter(|it| !it.trim().is_empty());
    get(name).or_else(|| get(&name.to_uppercase()))
}

/// The proxies that this process was given, for http and for https.
pub fn inherited_proxies() -> [Option<String>; 2] {
    ["http_proxy", "https_proxy"].map(|name| inherited(name).or_else(|| inherited("all_proxy")))
}

/// Whether the environment names a proxy that is not a gate.
pub fn names_another_proxy(gate: &ProxyUrl) -> bool {
    let is_gate = |text: &String| {
        text.parse().is_ok_and(|it: ProxyUrl| (&it.host, it.port) == (&gate.host, gate.port))
    };
    let ours = std::env::var(OWN_PROXY).ok();
    !inherited_proxies().iter().flatten().all(|text| is_gate(text) || Some(text) == ours.as_ref())
}

/// How a client on this machine reaches a listener.
pub fn local_url(listener: SocketAddr) -> ProxyUrl {
    let address = match listener.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        address => address,
    };
    let port = listener.port();
    ProxyUrl { kind: ProxyKind::Http, host: address.into(), port, credentials: None }
}

pub fn for_gate(proxy: &ProxyUrl, files: &ClientFiles) -> Result<Vec<(&'static str, String)>> {
    let path = |path: &Path| path.to_string_lossy().into_owned();
    let mut variables = Vec::new();
    let mut set = |names: &[&'static str], value: String| {
        variables.extend(names.iter().map(|&name| (name, value.clone())))
    };
    set(&PROXY_VARIABLES, proxy.with_credentials());
    // A host listed here would silently bypass the gate.
    set(&["no_proxy", "NO_PROXY"], String::new());
    set(&CA_VARIABLES, path(&files.bundle));
    set(&["WGETRC"], path(&files.wgetrc));
    set(&["NODE_USE_ENV_PROXY"], "1".into());
    set(&["CRAWLGATE_CA_SPKI"], files.public_key_hash()?);
    set(&["JAVA_TOOL_OPTIONS"], java_options(proxy, &path(&files.java_store)));
    Ok(variables)
}

fn java_options(proxy: &ProxyUrl, trust_store: &str) -> String {
    let before = std::env::var("JAVA_TOOL_OPTIONS").unwrap_or_default();
    let before = before.split(JAVA_MARKER).next().unwrap_or_default().trim();
    let host = proxy.host.unbracketed();
    let port = proxy.port;
    let options = format!(
        "{before} {JAVA_MARKER} -Dhttp.proxyHost={host} -Dhttp.proxyPort={port} -Dhttps.proxyHost={host} -Dhttps.proxyPort={port} \
         -Dhttp.nonProxyHosts= -Djdk.http.auth.tunneling.disabledSchemes= -Djavax.net.ssl.trustStore=\"{trust_store}\" \
         -Djavax.net.ssl.trustStoreType=JKS -Djavax.net.ssl.trustStorePassword=changeit"
    );
    options.trim().into()
}
