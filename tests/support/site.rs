//! A site that does as a test says, and logs what it is asked.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::{Message, Wire};

/// Names that every test's settings pin to loopback.
pub const NAMES: [&str; 4] = ["site.test", "www.site.test", "other.test", "xn--bcher-kva.test"];

/// The curve that most sites use. rcgen would choose P-384.
fn p256_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

/// Settings that pin more names to loopback.
pub fn pinned(names: &[impl AsRef<str>]) -> String {
    names.iter().map(|it| format!("network.resolve.'{}' = '127.0.0.1'\n", it.as_ref())).collect()
}

/// The CA of the test sites, which the gate is told to trust.
pub struct TestCa(CertifiedIssuer<'static, KeyPair>);

impl TestCa {
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<TestCa> = LazyLock::new(TestCa::new);
        &SHARED
    }

    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test sites");
        Self(CertifiedIssuer::self_signed(params, p256_key()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for every test name, those below new.test, and both loopback addresses.
    pub fn issue(&self) -> (rcgen::Certificate, KeyPair) {
        let names: Vec<_> = NAMES
            .iter()
            .chain(&["*.new.test", "127.0.0.1", "::1"])
            .map(|name| name.to_string())
            .collect();
        let (mut params, key) = (CertificateParams::new(names).unwrap(), p256_key());
        params.use_authority_key_identifier_extension = true;
        (params.signed_by(&key, &self.0).unwrap(), key)
    }

    pub fn server(&self) -> ServerConfig {
        let (certificate, key) = self.issue();
        Self::server_with(certificate.der().clone(), &key)
    }

    pub fn server_with(certificate: CertificateDer<'static>, key: &KeyPair) -> ServerConfig {
        let builder = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        builder
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key.into())
            .unwrap()
    }
}

#[derive(Debug, Clone)]
pub struct Seen {
    pub at: Instant,
    /// Counts the site's connections, from 0.
    pub connection: usize,
    pub request: Message,
}

impl Seen {
    pub fn path(&self) -> &str {
        self.request.word(1)
    }

    /// With no port.
    pub fn host(&self) -> &str {
        self.request.header("host").unwrap().split(':').next().unwrap()
    }
}

/// A whole response. `status` is like `404 Not Found`, and may go on with header lines.
pub fn respond(status: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let body = body.as_ref();
    [format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body]
        .concat()
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn ok(body: impl AsRef<[u8]>) -> Vec<u8> {
    respond("200 OK", body)
}

pub struct Site {
    pub address: SocketAddr,
    /// The host in its URLs.
    pub name: String,
    scheme: &'static str,
    log: Arc<Mutex<Vec<Seen>>>,
    is_stopped: Arc<AtomicBool>,
}

impl Site {
    /// Serves `robots`, and answers anything else with `page` and its path.
    pub fn with_robots(scheme: &'static str, robots: &str) -> Self {
        let robots = robots.to_owned();
        Self::answering(scheme, move |seen| match seen.path() {
            "/robots.txt" => ok(&robots),
            path => ok(format!("page {path}")),
        })
    }

    /// Has no robots.txt.
    pub fn with_pages(
        scheme: &'static str,
        page: impl Fn(&Seen) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        Self::answering(scheme, move |seen| {
            if seen.path() == "/robots.txt" { respond("404 Not Found", "") } else { page(seen) }
        })
    }

    /// Sends the bytes that `answer` gives. It hangs up if there are none, or they say so.
    pub fn answering(
        scheme: &'static str,
        answer: impl Fn(&Seen) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        Self::answering_at("127.0.0.1:0", scheme, answer)
    }

    pub fn answering_at(
        address: &str,
        scheme: &'static str,
        answer: impl Fn(&Seen) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        let tls = (scheme == "https").then(|| TestCa::shared().server());
        Self::start(address, tls, move |seen, wire| {
            let answer = answer(seen);
            wire.send(&answer);
            let head = String::from_utf8_lossy(&answer[..answer.len().min(500)]);
            !(answer.is_empty()
                || head.starts_with("HTTP/1.0")
                || head.contains("Connection: close"))
        })
    }

    /// `handle` writes the answer, and returns whether to keep the connection.
    pub fn start(
        address: &str,
        tls: Option<ServerConfig>,
        handle: impl Fn(&Seen, &mut Wire) -> bool + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let site = Self {
            address: listener.local_addr().unwrap(),
            name: "site.test".into(),
            scheme,
            log: Arc::default(),
            is_stopped: Arc::default(),
        };
        let (log, is_stopped, handle, tls) =
            (site.log.clone(), site.is_stopped.clone(), Arc::new(handle), tls.map(Arc::new));
        std::thread::spawn(move || {
            let streams =
                listener.incoming().flatten().take_while(|_| !is_stopped.load(Ordering::Relaxed));
            for (connection, stream) in streams.enumerate() {
                stream.set_nodelay(true).unwrap();
                let mut wire = match &tls {
                    Some(tls) => Wire::new(StreamOwned::new(
                        ServerConnection::new(tls.clone()).unwrap(),
                        stream,
                    )),
                    None => Wire::new(stream),
                };
                let (log, handle) = (log.clone(), handle.clone());
                std::thread::spawn(move || {
                    while let Ok(request) = wire.read() {
                        let seen = Seen { at: Instant::now(), connection, request };
                        log.lock().unwrap().push(seen.clone());
                        if !handle(&seen, &mut wire) {
                            break;
                        }
                    }
                });
            }
        });
        site
    }

    pub fn url(&self, path: &str) -> String {
        self.url_at(&self.name, path)
    }

    pub fn url_at(&self, host: &str, path: &str) -> String {
        match self.address.port() {
            80 | 443 => format!("{}://{host}{path}", self.scheme),
            port => format!("{}://{host}:{port}{path}", self.scheme),
        }
    }

    pub fn log(&self) -> Vec<Seen> {
        self.log.lock().unwrap().clone()
    }

    /// Empties the log, which would otherwise grow with a long benchmark.
    pub fn forget(&self) {
        self.log.lock().unwrap().clear();
    }

    /// Every request but those for robots.txt.
    pub fn pages(&self) -> Vec<Seen> {
        self.log().into_iter().filter(|seen| seen.path() != "/robots.txt").collect()
    }

    pub fn paths(&self) -> Vec<String> {
        self.log().iter().map(|seen| seen.path().into()).collect()
    }

    pub fn robots_fetches(&self) -> usize {
        self.log().iter().filter(|seen| seen.path() == "/robots.txt").count()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        _ = TcpStream::connect(self.address);
    }
}
