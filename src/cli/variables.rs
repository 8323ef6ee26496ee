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
const CA_VARIABLES: [&str; 11] = [
    "CRAWLGATE_CA_BUNDLE",
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "PERL_LWP_SSL_CA_FILE",
    "AWS_CA_BUNDLE",
    "HTTPLIB2_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "DENO_CERT",
];
/// What `SSL_CERT_FILE` was before it was pointed at a gate's bundle.
const OUTER_CERT_FILE: &str = "CRAWLGATE_OUTER_CERT_FILE";
pub const LOCALHOST: &str = "localhost,127.0.0.1,::1";

pub type Variables = Vec<(&'static str, String)>;

/// A variable's value, under its lower-case or upper-case name.
pub fn inherited(name: &str) -> Option<String> {
    let get = |name: &str| std::env::var(name).ok().filter(|it| !it.trim().is_empty());
    get(name).or_else(|| get(&name.to_uppercase()))
}

/// Undoes `crawlgate env` for this process, which would otherwise take a gate's bundle for the
/// system's roots, and so trust that gate's CA for every site. No other thread may have started.
#[expect(unsafe_code, reason = "the crates that find the system's roots read the environment")]
pub fn restore_system_roots() {
    let Some(file) = std::env::var_os("SSL_CERT_FILE") else { return };
    if Some(file) == std::env::var_os(CA_VARIABLES[0]) {
        // SAFETY: the process has one thread, so nothing else reads the environment.
        unsafe {
            match std::env::var_os(OUTER_CERT_FILE) {
                Some(outer) => std::env::set_var("SSL_CERT_FILE", outer),
                None => std::env::remove_var("SSL_CERT_FILE"),
            }
        }
    }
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

/// With `direct_localhost`, local helpers such as chromedriver are reached without the gate.
pub fn for_gate(
    proxy: &ProxyUrl,
    files: &ClientFiles,
    direct_localhost: bool,
) -> Result<Variables> {
    let path = |path: &Path| path.to_string_lossy().into_owned();
    let mut variables = Vec::new();
    let mut set = |names: &[&'static str], value: String| {
        variables.extend(names.iter().map(|&name| (name, value.clone())))
    };
    set(&PROXY_VARIABLES, proxy.with_credentials());
    // Any other host listed here would silently bypass the gate.
    set(&["no_proxy", "NO_PROXY"], if direct_localhost { LOCALHOST } else { "" }.into());
    set(&CA_VARIABLES, path(&files.bundle));
    if let Ok(outer) = std::env::var("SSL_CERT_FILE") {
        set(&[OUTER_CERT_FILE], outer);
    }
    set(&["SYSTEM_WGETRC"], path(&files.wgetrc));
    set(&["NODE_USE_ENV_PROXY", "PERL_LWP_ENV_PROXY"], "1".into());
    set(&["CRAWLGATE_CA_SPKI"], files.public_key_hash()?);
    set(&["JAVA_TOOL_OPTIONS"], java_options(proxy, &path(&files.java_store), direct_localhost));
    Ok(variables)
}

/// What loads crawlgate's own code or settings into a client. It is for one command, and not for a whole shell.
pub fn hooks(files: &ClientFiles, is_captured: bool) -> Result<Variables> {
    let own = |name| std::env::var(name).ok().filter(|it: &String| !it.is_empty());
    let folder = |file: &Path| file.parent().unwrap_or(file).display().to_string();
    let before = |name, value: String, separator| {
        (name, [Some(value), own(name)].into_iter().flatten().collect::<Vec<_>>().join(separator))
    };
    // Node reads its options with double quotes and backslashes, as JSON has them.
    let node_hook = serde_json::to_string(&files.node_hook)?;
    let chromium_flag =
        format!("--ignore-certificate-errors-spki-list={}", files.public_key_hash()?);
    Ok(vec![
        before("PYTHONPATH", folder(&files.python_hook), ":"),
        before("NODE_OPTIONS", format!("--require {node_hook}"), " "),
        before("CHROME_EXTRA_FLAGS", chromium_flag, " "),
        // An empty entry stands for PHP's own folder.
        (
            "PHP_INI_SCAN_DIR",
            format!("{}:{}", own("PHP_INI_SCAN_DIR").unwrap_or_default(), folder(&files.php_ini)),
        ),
    ]
    .into_iter()
    .chain(is_captured.then(|| ("CRAWLGATE_CAPTURED", "1".into())))
    .collect())
}

fn java_options(proxy: &ProxyUrl, trust_store: &str, direct_localhost: bool) -> String {
    let before = std::env::var("JAVA_TOOL_OPTIONS").unwrap_or_default();
    let before = before.split(JAVA_MARKER).next().unwrap_or_default().trim();
    let host = proxy.host.unbracketed();
    let port = proxy.port;
    let direct = if direct_localhost { "localhost|127.0.0.1|[::1]" } else { "" };
    let options = format!(
        "{before} {JAVA_MARKER} -Dhttp.proxyHost={host} -Dhttp.proxyPort={port} -Dhttps.proxyHost={host} -Dhttps.proxyPort={port} \
         -Dhttp.nonProxyHosts={direct} -Djdk.http.auth.tunneling.disabledSchemes= -Djavax.net.ssl.trustStore=\"{trust_store}\" \
         -Djavax.net.ssl.trustStoreType=JKS -Djavax.net.ssl.trustStorePassword=changeit"
    );
    options.trim().into()
}
