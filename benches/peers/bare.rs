//! The least that hyper can do as a proxy: no checks, no log, no timeouts, one thread.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{LocalSet, spawn_local};

type Pool = Rc<RefCell<HashMap<String, Vec<SendRequest<Incoming>>>>>;

pub fn serve(port: u16, origin: u16) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let (listener, pool) =
            (TcpListener::bind(("127.0.0.1", port)).await.unwrap(), Pool::default());
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            let pool = pool.clone();
            let service =
                hyper::service::service_fn(move |request| forward(request, pool.clone(), origin));
            spawn_local(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    });
}

async fn forward(
    mut request: Request<Incoming>,
    pool: Pool,
    origin: u16,
) -> hyper::Result<Response<Incoming>> {
    let host = request.uri().host().unwrap().to_owned();
    *request.uri_mut() = request.uri().path_and_query().unwrap().clone().into();
    let idle = pool
        .borrow_mut()
        .get_mut(&host)
        .and_then(|idle| Some(idle.swap_remove(idle.iter().rposition(SendRequest::is_ready)?)));
    let mut sender = match idle {
        Some(sender) => sender,
        None => {
            let stream = TcpStream::connect(("127.0.0.1", origin)).await.unwrap();
            stream.set_nodelay(true).unwrap();
            let (sender, connection) = handshake(TokioIo::new(stream)).await?;
            spawn_local(connection);
            sender
        }
    };
    let response = sender.send_request(request).await;
    pool.borrow_mut().entry(host).or_default().push(sender);
    response
}
