//! Uploads that a site answers before their end.

use std::net::TcpListener;
use std::sync::Arc;

use rustls::{ServerConnection, StreamOwned};

use crate::support::*;

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn an_early_413_reaches_curl_over_http2() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://site.test:{}/", listener.local_addr().unwrap().port());
    let tls = Arc::new(TestCa::shared().server());
    std::thread::spawn(move || {
        for stream in listener.incoming().take(4) {
            let server = ServerConnection::new(tls.clone()).unwrap();
            let mut wire = Wire::new(StreamOwned::new(server, stream.unwrap()));
            let status = if wire.read_head().unwrap().word(0) == "GET" { 404 } else { 413 };
            wire.send(respond(&format!("{status} No\r\nConnection: close"), "too large"));
            _ = std::io::copy(&mut wire.0, &mut std::io::sink());
        }
    });
    let home = Home::new("");
    home.write("upload", vec![b'x'; 32 << 20]);
    let format = " %{http_code} %{http_version}";
    for _ in 0..3 {
        let curl = ["run", "curl", "-s", "-w", format, "--data-binary", "@upload", &url];
        assert_eq!(home.run(&curl).out, "too large 413 2");
    }
}
