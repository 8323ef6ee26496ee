//! Web Bot Auth, before Cloudflare's own verifier.

use std::os::unix::fs::PermissionsExt;

use web_bot_auth::WebBotAuthVerifier;
use web_bot_auth::components::{CoveredComponent, HTTPFieldParameters};
use web_bot_auth::keyring::KeyRing;
use web_bot_auth::message_signatures::{MessageVerifier, SignedMessage};

use crate::support::*;

const SIGNS: &str =
    "identity = { signing_key = 'bot.pem', signature_agent = 'https://acme.test' }\n";
const DIRECTORY: &str = "GET /.well-known/http-message-signatures-directory";

/// A message, and the authority that it was for.
struct Signed<'a>(&'a Message, &'a str);

impl SignedMessage for Signed<'_> {
    fn lookup_component(&self, component: &CoveredComponent) -> Vec<String> {
        let CoveredComponent::HTTP(field) = component else { return vec![self.1.into()] };
        let value = self.0.header(&field.name).and_then(|value| match &field.parameters.0[..] {
            [HTTPFieldParameters::Key(key)] => value.strip_prefix(&format!("{key}=")),
            _ => Some(value),
        });
        value.map(String::from).into_iter().collect()
    }
}

fn keys_in(directory: &Message) -> KeyRing {
    let mut keys = KeyRing::default();
    assert!(
        keys.import_jwks(serde_json::from_slice(&directory.body).unwrap())
            .iter()
            .all(Option::is_none)
    );
    keys
}

fn verifies(request: &Message, authority: &str, keys: &KeyRing) -> bool {
    WebBotAuthVerifier::parse(&Signed(request, authority))
        .is_ok_and(|it| it.verify(keys, None).is_ok())
}

/// The gate, and the id of each key.
fn start<const N: usize>(settings: &str, keys: [&str; N]) -> (Gate, [String; N]) {
    let home = Home::new(settings);
    let ids = keys.map(|file| home.run(&["key", "new", file]).success().out.trim().into());
    (home.serve(), ids)
}

#[test]
fn every_https_request_is_signed_in_its_sites_form() {
    let sites = "site = [{ hosts = ['other.test'], signature = 'ietf' }, { hosts = ['xn--bcher-kva.test'], signature = 'off' }]";
    let (gate, [id]) = start(&[SIGNS, sites].concat(), ["bot.pem"]);
    let keys = keys_in(&gate.admin(DIRECTORY, ""));
    for (scheme, host, agent) in [
        ("https", "site.test", Some(r#""https://acme.test""#)),
        ("https", "other.test", Some(r#"sig1="https://acme.test""#)),
        ("https", "xn--bcher-kva.test", None),
        ("http", "site.test", None),
    ] {
        let site = Site::with_robots(scheme, "");
        gate.get(&site.url_at(host, "/a"));
        assert_eq!(site.paths(), ["/robots.txt", "/a"]);
        for Seen { request, .. } in site.log() {
            assert_eq!(request.header("signature-agent"), agent);
            assert_eq!(verifies(&request, request.header("host").unwrap(), &keys), agent.is_some());
            assert!(!verifies(&request, "evil.test", &keys));
        }
    }
    let signed: Vec<_> = gate.home.records(4).iter().map(|it| it["signed"] == *id).collect();
    assert_eq!(signed, [true, true, false, false]);
    let audit = gate.home.run(&["audit", &Site::with_robots("https", "").url("")]).out;
    assert!(
        audit.contains(&format!(
            "We sign our requests as https://acme.test, in the cloudflare form, with the key {id}"
        )),
        "{audit}"
    );
}

#[test]
fn a_request_that_waited_is_signed_as_it_leaves_with_the_key_of_that_time() {
    let (gate, [old, new]) =
        start(&[SIGNS, "pacing.default_delay = '100s'"].concat(), ["bot.pem", "new.pem"]);
    let site = Site::with_robots("https", "");
    gate.get(&site.url("/a"));
    let mut waiting = gate.client().start("GET", &site.url("/b")).unwrap();
    gate.wait_for_queue(1);
    gate.reconfigure(&SIGNS.replace("'bot.pem'", "['new.pem', 'bot.pem']"));
    assert_eq!(waiting.read().unwrap().status(), 200);
    let keys = keys_in(&gate.admin(DIRECTORY, ""));
    for (Seen { request, .. }, id) in site.pages().iter().zip([old, new]) {
        assert!(request.header("signature-input").unwrap().contains(&id));
        assert!(verifies(request, request.header("host").unwrap(), &keys));
    }
}

#[test]
fn the_directory_needs_no_token_and_is_signed_by_each_key_for_its_agent_alone() {
    let more = "admin.token = 'secret'\ncrawler = [{ name = 'a', signing_key = 'a.pem' }, { name = 'b', signing_key = 'b.pem', signature_agent = 'https://b.test' }]";
    let (gate, [team, a, b]) = start(&[SIGNS, more].concat(), ["bot.pem", "a.pem", "b.pem"]);
    assert_eq!(gate.admin(DIRECTORY, "Host: evil.test\r\n").status(), 404);
    for (authority, ids) in [("acme.test", vec![&team, &a]), ("b.test", vec![&b])] {
        let directory = gate.admin(DIRECTORY, &format!("Host: {authority}\r\n"));
        assert_eq!(
            directory.header("content-type"),
            Some("application/http-message-signatures-directory+json")
        );
        assert_eq!(directory.text().matches("OKP").count(), ids.len());
        for id in ids {
            let verifies = |authority| {
                let verifier = MessageVerifier::parse(&Signed(&directory, authority), |(_, it)| {
                    format!("{:?}", it.params).contains(id)
                });
                verifier.unwrap().verify(&keys_in(&directory), None).is_ok()
            };
            assert!(verifies(authority) && !verifies("evil.test"));
        }
    }
}

#[test]
fn a_clients_own_signature_is_left_alone_and_no_bots_signature_splits_the_cache() {
    let (gate, _) = start(SIGNS, ["bot.pem"]);
    let site = Site::with_pages("https", |_| {
        respond("200 OK\r\nCache-Control: max-age=600\r\nVary: Signature", "page")
    });
    let signing = |nonce, tag| {
        let input = format!(r#"Signature-Input: own=("@authority");nonce="{nonce}";tag="{tag}""#);
        gate.client().with(&input).with(&format!("Signature: own=:{nonce}:"))
    };
    for client in [
        signing("AAAA", "web-bot-auth"),
        signing("BBBB", "web-bot-auth"),
        gate.client(),
        signing("CCCC", "login"),
    ] {
        client.get(&site.url("/a"));
    }
    let pages = site.pages();
    let seen: Vec<_> = pages
        .iter()
        .map(|it| (it.request.header("signature"), it.request.header("signature-agent")))
        .collect();
    assert_eq!(seen, [(Some("own=:AAAA:"), None), (Some("own=:CCCC:"), None)]);
}

#[test]
fn a_key_is_private_is_never_replaced_and_is_never_shown() {
    let (gate, _) = start(SIGNS, ["bot.pem"]);
    let (home, path) = (&gate.home, gate.home.path("bot.pem"));
    let pem = std::fs::read_to_string(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(home.run(&["key", "new", "bot.pem"]).err.contains("exists"));
    home.run(&["run", "-v", "true"]).success();
    let secret = pem.lines().nth(1).unwrap();
    assert!(!(home.run(&["config"]).success().out + &gate.log()).contains(secret));

    for (file, cause) in [
        (pem.replace("PRIVATE", "PUBLIC"), "a public key"),
        (pem.repeat(2), "more than one key"),
        (secret.into(), "not an Ed25519"),
    ] {
        home.write("bot.pem", file);
        let error = home.run(&["config"]).err;
        assert!(error.contains(cause) && !error.contains(secret), "{error}");
    }
    for pasted in [&pem, secret] {
        home.configure(&SIGNS.replace("'bot.pem'", &format!("{pasted:?}")));
        let error = home.run(&["config"]).err;
        assert!(error.contains("not the key itself") && !error.contains(secret), "{error}");
    }
}
