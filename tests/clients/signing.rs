//! Signatures before PyPI's `http-message-signatures`, with a key from OpenSSL.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;
use crate::tools::*;

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn python_verifies_both_forms_and_the_directory_and_no_tampered_one() {
    let home = Home::new(
        "identity = { signing_key = ['new.pem', 'old.pem'], signature_agent = 'https://acme.test' }
        site = [{ hosts = ['other.test'], signature = 'ietf' }]",
    );
    home.run(&["key", "new", "old.pem"]).success();
    Ran::of(
        Command::new("openssl")
            .args(["genpkey", "-algorithm", "ed25519", "-out"])
            .arg(home.path("new.pem")),
    )
    .success();
    let site = Site::with_robots("https", "");
    home.run(&["run", "curl", "-s", &site.url("/a"), &site.url_at("other.test", "/a")]).success();

    let as_seen = |seen: &Seen| {
        let fields = seen.request.head[1..].iter().filter_map(|it| it.split_once(": "));
        let url = format!("https://{}{}", seen.request.header("host").unwrap(), seen.path());
        json!({"url": url, "headers": Value::from_iter(fields)})
    };
    let requests = Value::from_iter(site.log().iter().map(as_seen)).to_string();
    let directory = home.run(&["key", "directory", "--json"]).success().out;
    let verify = |requests: &str| {
        let mut python = Command::new(installed("python/bin/python"));
        Ran::with_input(
            python.arg(source("python/verify.py")),
            format!("[{directory},{requests}]").as_bytes(),
        )
        .success()
        .out
    };
    assert_eq!(verify(&requests), "2\ninvalid\n1\n1\n1\n1\n");
    for (genuine, forged) in [("acme.test", "evil.test"), (".test:", ".example:")] {
        assert_eq!(verify(&requests.replace(genuine, forged)).matches("invalid").count(), 5);
    }
}
