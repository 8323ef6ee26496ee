//! A proxy client that sends just what it is told to.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::*;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::{Message, PATIENCE, Wire};

#[derive(Clone)]
pub struct Client {
    pub proxy: SocketAddr,
    pub ca: PathBuf,
    /// Header lines for the proxy, and for the site.
    pub to_proxy: String,
    pub to_site: String,
}

pub fn trusting(certificates: &[PathBuf]) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    for path in certificates {
        roots.add(CertificateDer::from_pem_file(path).unwrap()).unwrap();
    }
    let builder = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions();
    builder.unwrap().with_root_certificates(roots).with_no_client_auth()
}

impl Client {
    /// Adds a header line.
    pub fn with(mut self, line: &str) -> Self {
        self.to_site += &format!("{line}\r\n");
        self
    }

    pub fn as_agent(self, user_agent: &str) -> Self {
        self.with(&format!("User-Agent: {user_agent}"))
    }

    pub fn as_crawler(self, name_and_password: &str) -> Self {
        Self {
            to_proxy: format!(
                "Proxy-Authorization: Basic {}\r\n",
                BASE64_STANDARD.encode(name_and_password)
            ),
            ..self
        }
    }

    fn try_socket(&self) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(self.proxy)?;
        stream.set_read_timeout(Some(PATIENCE)).and(stream.set_nodelay(true)).map(|()| stream)
    }

    pub fn socket(&self) -> TcpStream {
        self.try_socket().unwrap()
    }

    pub fn connect(&self) -> Wire {
        Wire::new(self.socket())
    }

    /// The tunnel, or the answer that refused it.
    pub fn tunnel(&self, authority: &str) -> Result<TcpStream, Message> {
        self.try_tunnel(authority).unwrap()
    }

    fn try_tunnel(&self, authority: &str) -> io::Result<Result<TcpStream, Message>> {
        let socket = self.try_socket()?;
        let mut wire = Wire::new(socket.try_clone()?);
        let answer = wire
            .send(format!("CONNECT {authority} HTTP/1.1\r\n{}\r\n", self.to_proxy))
            .read_head()?;
        Ok(if answer.status() == 200 { Ok(socket) } else { Err(answer) })
    }

    pub fn tls(&self) -> ClientConfig {
        trusting(std::slice::from_ref(&self.ca))
    }

    pub fn tls_tunnel(&self, authority: &str) -> Result<Wire, Message> {
        self.tunnel(authority).map(|tunnel| self.secure(authority, tunnel))
    }

    fn secure(&self, authority: &str, tunnel: TcpStream) -> Wire {
        let host = authority.rsplit_once(':').unwrap().0.trim_matches(['[', ']']).to_owned();
        let tls = ClientConnection::new(Arc::new(self.tls()), host.try_into().unwrap()).unwrap();
        Wire::new(StreamOwned::new(tls, tunnel))
    }

    /// Sends a request's head, as a client would for this scheme. The URL must have a port and a path.
    pub fn start(&self, method: &str, url: &str) -> Result<Wire, Message> {
        self.try_start(method, url).unwrap()
    }

    /// For when the gate may be away.
    pub fn try_start(&self, method: &str, url: &str) -> io::Result<Result<Wire, Message>> {
        let (scheme, rest) = url.split_once("://").unwrap();
        let (authority, path) = rest.split_at(rest.find('/').unwrap());
        let (mut wire, target, to_proxy) = match scheme {
            "https" => match self.try_tunnel(authority)? {
                Ok(tunnel) => (self.secure(authority, tunnel), path, ""),
                Err(refusal) => return Ok(Err(refusal)),
            },
            _ => (Wire::new(self.try_socket()?), url, self.to_proxy.as_str()),
        };
        wire.send(format!(
            "{method} {target} HTTP/1.1\r\nHost: {authority}\r\n{to_proxy}{}\r\n",
            self.to_site
        ));
        Ok(Ok(wire))
    }

    pub fn request(&self, method: &str, url: &str, body: &[u8]) -> Message {
        let client = if body.is_empty() {
            self.clone()
        } else {
            self.clone().with(&format!("Content-Length: {}", body.len()))
        };
        client.start(method, url).map_or_else(|refusal| refusal, |mut wire| wire.ask(body))
    }

    pub fn get(&self, url: &str) -> Message {
        self.request("GET", url, b"")
    }

    /// All at once, each on its own connection.
    pub fn get_all(&self, urls: impl IntoIterator<Item = String>) -> Vec<Message> {
        std::thread::scope(|scope| {
            let asking: Vec<_> =
                urls.into_iter().map(|url| scope.spawn(move || self.get(&url))).collect();
            asking.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }
}
