//! The least that hyper can do as a proxy: no checks, no log, no timeouts, one thread.
//!
//! A faithful one also does what a scraper would notice the lack of: it keeps the case of header
//! names, takes as many response headers as crawlgate, and refuses in as many words.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use crawlgate::http::refusal::Reason;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::ext::ReasonPhrase;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{LocalSet, spawn_local};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::rows::{REFUSED, host};
use crate::support::{TestCa, trusting};

type Answer = Response<Either<Incoming, Full<Bytes>>>;

struct Bare {
    idle: RefCell<HashMap<String, Vec<SendRequest<Incoming>>>>,
    /// The origin's, for http and for https.
    ports: [u16; 2],
    acceptor: TlsAcceptor,
    connector: TlsConnector,
    is_faithful: bool,
    refusal_phrase: ReasonPhrase,
    refusal_fields: HeaderMap,
}

/// As long as crawlgate's in this benchmark.
const REFUSAL_TEXT: &[u8] = &[b'x'; 316];

/// `shared` is the folder with the origin's certificate, which this shows as its own.
pub fn serve(port: u16, ports: [u16; 2], shared: &Path, is_faithful: bool) {
    use rustls::pki_types::pem::PemObject;
    let certificate = PemObject::from_pem_file(shared.join("site.pem")).unwrap();
    let key = std::fs::read_to_string(shared.join("site-key.pem")).unwrap();
    let server = TestCa::server_with(certificate, &rcgen::KeyPair::from_pem(&key).unwrap());
    let (refusal_phrase, reason, proxy_status) = Reason::RobotsDisallow.on_the_wire();
    let refusal_fields = [
        ("content-type", HeaderValue::from_static("text/plain; charset=utf-8")),
        ("crawlgate-refusal", reason),
        ("proxy-status", proxy_status),
        ("cache-control", HeaderValue::from_static("no-store")),
        ("x-content-type-options", HeaderValue::from_static("nosniff")),
    ]
    .map(|(name, value)| (HeaderName::from_static(name), value));
    let bare = Rc::new(Bare {
        idle: RefCell::default(),
        ports,
        acceptor: Arc::new(server).into(),
        connector: Arc::new(trusting(&[shared.join("test-ca.pem")])).into(),
        is_faithful,
        refusal_phrase,
        refusal_fields: HeaderMap::from_iter(refusal_fields),
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            bare.clone().speak(stream);
        }
    });
}

impl Bare {
    fn speak(self: Rc<Self>, io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.preserve_header_case(self.is_faithful).title_case_headers(self.is_faithful);
        let service = service_fn(move |request| self.clone().answer(request));
        spawn_local(builder.serve_connection(TokioIo::new(io), service).with_upgrades());
    }

    async fn answer(self: Rc<Self>, request: Request<Incoming>) -> hyper::Result<Answer> {
        if request.method() == Method::CONNECT {
            spawn_local(async {
                let tunnel = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                if let Ok(tls) = self.acceptor.accept(tunnel).await {
                    self.speak(tls);
                }
            });
            return Ok(Response::new(Either::Right(Full::default())));
        }
        if request.uri().path().starts_with(REFUSED) {
            let mut refusal = Response::new(Either::Right("no".into()));
            *refusal.status_mut() = StatusCode::FORBIDDEN;
            if self.is_faithful {
                refusal.extensions_mut().insert(self.refusal_phrase.clone());
                *refusal.headers_mut() = self.refusal_fields.clone();
                *refusal.body_mut() = Either::Right(REFUSAL_TEXT.into());
            }
            return Ok(refusal);
        }
        Ok(self.forward(request).await?.map(Either::Left))
    }

    async fn forward(&self, mut request: Request<Incoming>) -> hyper::Result<Response<Incoming>> {
        // A request inside a tunnel names no host.
        let name = request.uri().host().unwrap_or_default().to_owned();
        *request.uri_mut() = request.uri().path_and_query().unwrap().clone().into();
        let idle =
            self.idle.borrow_mut().get_mut(&name).and_then(|idle| {
                Some(idle.swap_remove(idle.iter().rposition(SendRequest::is_ready)?))
            });
        let mut sender = match idle {
            Some(sender) => sender,
            None => Box::pin(self.dial(name.is_empty())).await?,
        };
        let response = sender.send_request(request).await;
        self.idle.borrow_mut().entry(name).or_default().push(sender);
        response
    }

    async fn dial(&self, is_secure: bool) -> hyper::Result<SendRequest<Incoming>> {
        let stream =
            TcpStream::connect(("127.0.0.1", self.ports[usize::from(is_secure)])).await.unwrap();
        stream.set_nodelay(true).unwrap();
        if is_secure {
            self.link(self.connector.connect(host(0).try_into().unwrap(), stream).await.unwrap())
                .await
        } else {
            self.link(stream).await
        }
    }

    async fn link(
        &self,
        io: impl AsyncRead + AsyncWrite + Unpin + 'static,
    ) -> hyper::Result<SendRequest<Incoming>> {
        let mut builder = http1::Builder::new();
        if self.is_faithful {
            builder.preserve_header_case(true).max_headers(1000);
        }
        let (sender, connection) = builder.handshake(TokioIo::new(io)).await?;
        spawn_local(connection);
        Ok(sender)
    }
}
