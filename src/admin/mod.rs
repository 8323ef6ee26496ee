//! The admin listener: the web page, its JSON API, metrics and health.

mod guard;
mod metrics;
mod routes;
mod views;

use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::gate::{Gate, Worker};
use crate::proxy::Listener;

const MAX_CONNECTIONS: usize = 256;
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);

pub struct Admin {
    pub gate: Arc<Gate>,
    /// What a command needs in order to find this gate.
    pub flags: String,
    /// The proxy's port.
    pub listener: Arc<Listener>,
    pub worker: Arc<Worker>,
}

impl Admin {
    pub async fn serve(self, listener: TcpListener) {
        let service = TowerToHyperService::new(routes::router(self.into()));
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let mut builder = hyper::server::conn::http1::Builder::new();
            let connection = builder
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIMEOUT)
                .serve_connection(TokioIo::new(stream), service.clone());
            tokio::spawn(async move { drop((connection.await, permit)) });
        }
    }

    /// What keeps the gate from taking requests.
    fn readiness_problems(&self) -> Vec<String> {
        let is_full = self.gate.journal.health.is_full();
        let problems = [
            self.listener.is_closing().then(|| "The gate is stopping.".into()),
            self.gate.pacer.cut_off().map(|cause| format!("No request is sent, because {cause}.")),
            is_full.then(|| "The journal cannot be written, so requests are refused.".into()),
        ];
        problems.into_iter().flatten().collect()
    }
}
