//! What goes wrong only over HTTP/2, which curl uses for https.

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

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn curl_is_told_which_raw_byte_to_encode() {
    let (home, site) = (Home::new(""), Site::with_robots("https", ""));
    for (query, encoded, cause) in [
        ("a\"b", "a%22b", "as %22"),
        ("<b>", "%3Cb%3E", "as %3C"),
        (r"\317\360", "%CF%F0", "not UTF-8"),
    ] {
        let (page, format) = (site.url("/"), " %{http_code} %{http_version}\n");
        let raw = format!("{page}?$(printf '{query}')");
        let script =
            format!(r#"curl -s -w '{format}' {page} "{raw}"; curl -s -w '{format}' {page}"#);
        let out = home.run(&["run", "sh", "-c", &script]).out;
        let endings: Vec<_> = out.lines().filter(|it| it.contains("00 ")).collect();
        assert!(out.contains(cause) && out.contains(" 400 1.1"), "{out}");
        assert!(endings[0].ends_with("200 2") && out.ends_with("200 2\n"), "{out}");
        assert!(home.run(&["log", "--json"]).out.contains(&site.url(&format!("/?{encoded}"))));
    }
}
