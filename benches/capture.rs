//! What capture adds to a connection, and to `run -- true`.

#[path = "../tests/support/mod.rs"]
mod support;

use std::net::TcpStream;
use std::time::Duration;

use support::{Home, Ran, Site, Wire, median_time, ok};

const CONNECTIONS: u32 = 3000;

/// As the command of a run: prints the median time of one request on a new connection.
fn client(address: &str, target: &str) {
    let address = if address == "proxy" {
        std::env::var("http_proxy").unwrap().replace("http://", "")
    } else {
        address.into()
    };
    let time = median_time(CONNECTIONS, || {
        let stream = TcpStream::connect(&address).unwrap();
        // No TIME_WAIT, which would slow later rounds.
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
        let request = format!("GET {target} HTTP/1.1\r\nHost: site.test\r\n\r\n");
        assert_eq!(Wire::new(stream).ask(request).status(), 200);
    });
    println!("{time:.0?}");
}

fn main() {
    if let [_, address, target] = &std::env::args().collect::<Vec<_>>()[..] {
        return client(address, target);
    }
    let [site, service] = [(); 2].map(|()| Site::with_pages("http", |_| ok("")));
    let home = Home::new(&format!("run.capture_ports = [{}]", site.address.port()));
    let (own_path, url) = (std::env::current_exe().unwrap(), site.url("/"));
    let [captured, other] = [&site, &service].map(|it| it.address.to_string());
    for (what, flags, arguments) in [
        ("to the gate as a proxy, no capture", &["run", "--no-capture"][..], ["proxy", &url]),
        ("to the gate as a proxy", &["run"], ["proxy", &url]),
        ("captured", &["run"], [&captured, "/"]),
        ("to another service, no capture", &["run", "--no-capture"], [&other, "/"]),
        ("to another service", &["run"], [&other, "/"]),
    ] {
        let time = Ran::of(home.command(flags).arg(&own_path).args(arguments)).success().out;
        println!("{:>8}  a request on a new connection, {what}", time.trim());
    }
    for args in [&["run", "--no-capture", "true"][..], &["run", "true"]] {
        println!(
            "{:>8.1?}  {}",
            median_time(100, || drop(home.run(args).success())),
            args.join(" ")
        );
    }
}
