//! Many clients that keep asking one site through some gates, whatever happens to those.

use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{PATIENCE, Seen, Site, Wire};

/// The clients are spread over the gates, and each request's path starts with its gate's number.
pub fn while_crawling<T>(
    gates: &[SocketAddr],
    clients: usize,
    site: &Site,
    during: impl FnOnce() -> T,
) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for client in 0..clients {
            let (gate, is_over) = (client % gates.len(), &is_over);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    let request = format!(
                        "GET {} HTTP/1.1\r\nUser-Agent: CrowdBot\r\nPrefer: wait=8\r\n\r\n",
                        site.url(&format!("/{gate}/{client}"))
                    );
                    let ask = |stream: TcpStream| {
                        stream
                            .set_read_timeout(Some(PATIENCE))
                            .and_then(|()| Wire::new(stream).send(request).read())
                    };
                    if !TcpStream::connect(gates[gate])
                        .and_then(ask)
                        .is_ok_and(|answer| answer.status() == 200)
                    {
                        std::thread::sleep(Duration::from_millis(50));
                    }
                }
            });
        }
        let _stop = Stop(&is_over);
        during()
    })
}

/// Between each request and the next, as the site saw them.
pub fn gaps(seen: &[Seen]) -> Vec<Duration> {
    let mut arrivals: Vec<Instant> = seen.iter().map(|it| it.at).collect();
    arrivals.sort();
    arrivals.windows(2).map(|pair| pair[1] - pair[0]).collect()
}
