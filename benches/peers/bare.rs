//! The least that hyper can do as a proxy: no checks, no log, no timeouts, one thread.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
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
}

/// `shared` is the folder with the origin's certificate, which this shows as its own.
pub fn serve(port: u16, ports: [u16; 2], shared: &Path) {
    use rustls::pki_types::pem::PemObject;
    let certificate = PemObject::from_pem_file(shared.join("site.pem")).unwrap();
    let key = std::fs::read_to_string(shared.join("site-key.pem")).unwrap();
    let server = TestCa::server_with(certificate, &rcgen::KeyPair::from_pem(&key).unwrap());
    let bare = Rc::new(Bare {
        idle: RefCell::default(),
        ports,
        acceptor: Arc::new(server).into(),
        connector: Arc::new(trusting(&[shared.join("test-ca.pem")])).into(),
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
        let service = service_fn(move |request| self.clone().answer(request));
        let builder = hyper::server::conn::http1::Builder::new();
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
            link(self.connector.connect(host(0).try_into().unwrap(), stream).await.unwrap()).await
        } else {
            link(stream).await
        }
    }
}

async fn link(
    io: impl AsyncRead + AsyncWrite + Unpin + 'static,
) -> hyper::Result<SendRequest<Incoming>> {
    let (sender, connection) = handshake(TokioIo::new(io)).await?;
    spawn_local(connection);
    Ok(sender)
}
