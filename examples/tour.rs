//! A small site, a gate, and two crawlers that are in a hurry. Nothing leaves this machine.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result};
use bytes::Bytes;
use crawlgate::app::{App, Role};
use crawlgate::config::Source;
use crawlgate::store::StateDir;
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};

const ROBOTS_TXT: &str = "User-agent: *\nDisallow: /cart/\nCrawl-delay: 1.5\n";

/// When each request came, from whom, and for what.
type SiteLog = Arc<Mutex<Vec<(Instant, String, String)>>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (site, log) = start_site().await?;
    println!("A shop is at http://{site}, with this robots.txt:\n\n{}", indented(ROBOTS_TXT));

    let folder = tempfile::tempdir()?;
    let listen = Some("127.0.0.1:0".parse().map_err(anyhow::Error::msg)?);
    let source = Source {
        listen,
        state_dir: Some(folder.path().into()),
        allow_private: true,
        ..Source::default()
    };
    let lock = StateDir::new(folder.path()).lock()?.context("the folder is new")?;
    let gate = App::start(source.clone(), source.load()?, Role::Serving, lock).await?;
    let proxy = gate.address().context("the gate has a port")?;

    println!(
        "Two crawlers each ask the gate for three pages at once, and one wants the cart too.\n"
    );
    let pages = ["PriceBot", "StockBot"]
        .into_iter()
        .flat_map(|agent| (1..=3).map(move |it| (agent, format!("/product/{it}"))));
    let wanted = pages.chain([("StockBot", "/cart/17".into())]);
    let answers =
        try_join_all(wanted.map(|(agent, path)| get(proxy, agent, format!("http://{site}{path}"))))
            .await?;
    for refusal in answers.iter().filter(|answer| !answer.status().is_success()) {
        println!("That one is refused with {}:\n\n{}", refusal.status(), indented(refusal.body()));
    }

    println!("What the shop saw:\n");
    let mut last_page = None;
    for (at, agent, path) in log.lock().expect("no thread panicked").iter() {
        let gap = last_page.map(|last| {
            format!("{:.3} s after the last page", at.duration_since(last).as_secs_f64())
        });
        println!("{}", format!("    {agent}  {path:12} {}", gap.unwrap_or_default()).trim_end());
        last_page = (path != "/robots.txt").then_some(*at);
    }
    gate.stop.cancel();
    gate.run().await
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("    {line}\n")).collect()
}

async fn start_site() -> Result<(SocketAddr, SiteLog)> {
    let (listener, log) = (TcpListener::bind("127.0.0.1:0").await?, SiteLog::default());
    let started = (listener.local_addr()?, log.clone());
    let site = hyper::service::service_fn(move |request: Request<Incoming>| {
        let agent =
            crawlgate::http::headers::text(request.headers(), "user-agent").unwrap_or_default();
        let path = request.uri().path();
        log.lock().expect("no thread panicked").push((Instant::now(), agent.into(), path.into()));
        let body = if path == "/robots.txt" { ROBOTS_TXT } else { "A fine product." };
        std::future::ready(Ok::<_, Infallible>(Response::new(body.to_owned())))
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), site.clone()),
            );
        }
    });
    Ok(started)
}

async fn get(proxy: SocketAddr, agent: &str, url: String) -> Result<Response<String>> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(TcpStream::connect(proxy).await?))
            .await?;
    tokio::spawn(connection);
    let request = Request::get(url).header("user-agent", agent).body(Empty::<Bytes>::new())?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    Ok(Response::from_parts(head, String::from_utf8(body.collect().await?.to_bytes().into())?))
}
