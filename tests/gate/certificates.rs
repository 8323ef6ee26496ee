//! Certificates as sites and teams really have them.

use std::process::Command;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CustomExtension, DnType, IsCa, KeyPair,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::Acceptor;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{NamedGroup, ServerConfig};

use crate::support::*;

type Issuer = CertifiedIssuer<'static, KeyPair>;

/// `issuer_url`, or several with spaces between, goes into the Authority Information Access extension.
fn params(name: &str, issuer_url: Option<&str>) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    if name != "site.test" {
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    }
    if let Some(url) = issuer_url {
        let ca_issuers = [6, 8, 43, 6, 1, 5, 5, 7, 48, 2];
        let tagged = |tag, value: &[u8]| [&[tag, value.len() as u8], value].concat();
        let place =
            |url: &str| tagged(0x30, &[&ca_issuers[..], &tagged(0x86, url.as_bytes())].concat());
        let content = tagged(0x30, &url.split(' ').flat_map(place).collect::<Vec<_>>());
        params
            .custom_extensions
            .push(CustomExtension::from_oid_content(&[1, 3, 6, 1, 5, 5, 7, 1, 1], content));
    }
    params
}

fn issuer(name: &str, issuer_url: Option<&str>, parent: Option<&Issuer>) -> Issuer {
    let (params, key) = (params(name, issuer_url), KeyPair::generate().unwrap());
    match parent {
        Some(parent) => Issuer::signed_by(params, key, parent).unwrap(),
        None => Issuer::self_signed(params, key).unwrap(),
    }
}

fn https_site(tls: ServerConfig) -> Site {
    Site::start("127.0.0.1:0", Some(tls), |_, wire| {
        wire.send(ok(""));
        true
    })
}

/// It sends its leaf alone.
fn site_under(issuer: &Issuer, issuer_url: &str) -> Site {
    let key = KeyPair::generate().unwrap();
    let leaf = params("site.test", Some(issuer_url)).signed_by(&key, issuer).unwrap();
    https_site(TestCa::server_with(leaf.der().clone(), &key))
}

fn openssl(home: &Home, line: &str) {
    Ran::of(Command::new("openssl").args(line.split(' ')).current_dir(home.path(""))).success();
}

#[test]
fn a_missing_intermediate_is_fetched_once_guarded_and_verified() {
    let home = Home::new("tls.extra_roots = ['root.pem']\nnetwork.allow_private = ['127.0.0.1']");
    let files = home.clone();
    let store = Site::answering("http", move |seen| {
        ok(std::fs::read(files.path(&seen.path()[1..])).unwrap_or_default())
    });
    let url = |file: &str| store.url_at("other.test", &format!("/{file}"));
    let root = issuer("root", None, None);
    let upper = issuer("upper", None, Some(&root));
    let lower = issuer("lower", Some(&url("upper.p7c")), Some(&upper));
    let rogue = issuer("rogue", Some(&url("rogue.pem")), None);
    for (file, certificate) in [("root.pem", &root), ("upper.pem", &upper), ("rogue.pem", &rogue)] {
        home.write(file, certificate.pem());
    }
    home.write("lower.der", lower.der());
    openssl(&home, "crl2pkcs7 -nocrl -certfile upper.pem -outform DER -out upper.p7c");
    let gate = home.serve();

    for _ in 0..2 {
        assert_eq!(gate.get(&site_under(&lower, &url("lower.der")).url("/")).status(), 200);
    }
    assert_eq!(store.paths(), ["/lower.der", "/upper.p7c"]);
    assert_eq!(gate.get(&site_under(&upper, &url("upper.pem")).url("/")).status(), 200);
    let broken = Site::answering("http", |_| respond("404 Not Found", ""));
    let both = format!("{} {}", broken.url("/"), url("upper.pem"));
    assert_eq!(gate.get(&site_under(&upper, &both).url("/")).status(), 200);

    let private = Site::answering_at("127.0.0.2:0", "http", |_| ok(""));
    for (issuer, url, cause) in [
        (&rogue, url("rogue.pem"), "its issuer is unknown"),
        (&upper, url("lower.der"), "what is there is not that certificate"),
        (&upper, private.url_at("127.0.0.2", "/"), "is a loopback address"),
    ] {
        let site = site_under(issuer, &url);
        assert!(gate.get(&site.url("/")).text().contains(cause), "{url}");
        assert!(site.log().is_empty() && private.log().is_empty());
    }
}

#[test]
fn trust_takes_a_version_1_certificate_and_one_with_only_a_common_name() {
    let versions = [&rustls::version::TLS12, &rustls::version::TLS13];
    for (make, version) in
        ["x509 -req -in site.csr -signkey site.key", "req -x509 -key site.key -subj /CN=site.test"]
            .into_iter()
            .flat_map(|it| versions.map(|version| (it, version)))
    {
        let home =
            Home::new("site = [{ hosts = ['site.test', 'other.test'], trust = 'site.pem' }]");
        openssl(
            &home,
            "req -new -newkey rsa:2048 -nodes -keyout site.key -subj /CN=site.test -out site.csr",
        );
        openssl(&home, &format!("{make} -out site.pem"));
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let serve = |key: &str| {
            let key = provider
                .key_provider
                .load_private_key(PrivateKeyDer::from_pem_file(home.path(key)).unwrap());
            let chain = vec![CertificateDer::from_pem_file(home.path("site.pem")).unwrap()];
            let tls = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&[version]);
            let resolver = SingleCertAndKey::from(CertifiedKey::new(chain, key.unwrap()));
            https_site(tls.unwrap().with_no_client_auth().with_cert_resolver(Arc::new(resolver)))
        };
        openssl(&home, "genrsa -out thief.key 2048");
        let (gate, site, thief) = (home.serve(), serve("site.key"), serve("thief.key"));
        let statuses = [site.url("/"), site.url_at("other.test", "/"), thief.url("/")]
            .map(|url| gate.get(&url).status());
        assert_eq!(statuses, [200, 403, 403], "{make}");
    }
}

#[test]
fn a_teams_ca_may_repeat_a_name_part_and_must_be_able_to_sign() {
    let home = Home::new("tls = { ca_cert = 'team.pem', ca_key = 'team.key' }");
    openssl(&home, "ecparam -genkey -name prime256v1 -out team.key");
    let make = "req -x509 -key team.key -subj /DC=com/DC=acme/CN=Team -out team.pem";
    openssl(&home, &format!("{make} -addext keyUsage=digitalSignature"));
    assert!(home.run(&["serve"]).err.contains("its keyUsage lacks keyCertSign"));
    openssl(&home, &format!("{make} -addext extendedKeyUsage=clientAuth"));
    assert!(home.run(&["serve"]).err.contains("its extendedKeyUsage lacks serverAuth"));

    openssl(&home, make);
    let (gate, site) = (home.serve(), Site::with_robots("https", ""));
    let client = Client { ca: home.path("team.pem"), ..gate.client() };
    assert_eq!(client.get(&site.url("/")).status(), 200);
}

#[test]
fn a_gate_in_a_shell_that_has_had_env_does_not_trust_that_gates_bundle() {
    let (first, site) = (Gate::start(""), Site::with_robots("https", ""));
    let variables = first.home.run(&["env"]).success().out;
    let home = Home::new("tls.extra_roots = []");
    let outcome = |before: &str| {
        let gate =
            Gate::spawn(&home, home.shell(&format!("{before}\n{variables}\nexec \"$0\" serve")));
        gate.get(&site.url("/")).outcome()
    };
    assert_eq!(outcome(""), "403 robots_unreachable");
    // The user's own file is kept.
    let mut env = first.home.command(&["env"]);
    let own = Ran::of(env.env("SSL_CERT_FILE", home.path("test-ca.pem"))).success().out;
    assert_eq!(outcome(&own), "200");
}

#[test]
fn what_rustls_will_not_do_is_named_with_no_word_of_trust() {
    let gate = Gate::start(&pinned(&["shop-.new.test"]));
    let old = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = old.local_addr().unwrap().port();
    std::thread::spawn(move || {
        // A server with no cipher in common sends this alert.
        let mut wire = Wire::new(old.accept().unwrap().0);
        wire.read_exactly(5).unwrap();
        wire.send([21, 3, 3, 0, 2, 2, 40]).is_closed()
    });
    for (host, cause) in
        [("site.test", "only old versions or ciphers"), ("shop-.new.test", "hyphen")]
    {
        let mut answer = gate
            .client()
            .connect()
            .ask(format!("GET https://{host}:{port}/ HTTP/1.1\r\n\r\n"))
            .text();
        answer += &gate.log();
        assert!(answer.contains(cause) && !answer.contains("trust"), "{answer}");
    }
    let refusal = gate.client().connect().ask("CONNECT shop-.new.test:443 HTTP/1.1\r\n\r\n");
    assert!(refusal.text().contains("hyphen"));
}

#[test]
fn a_site_with_no_post_quantum_exchange_is_offered_x25519_first() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://site.test:{}/", listener.local_addr().unwrap().port());
    let gate = Gate::start("robots.hold = '0s'");
    let _waiting = gate.client().start("GET", &url).unwrap();
    let (mut stream, mut acceptor) = (listener.accept().unwrap().0, Acceptor::default());
    let hello = eventually("a ClientHello", || {
        acceptor.read_tls(&mut stream).unwrap();
        acceptor.accept().map_err(|it| it.0).unwrap()
    });
    let groups = [NamedGroup::X25519MLKEM768, NamedGroup::X25519];
    assert_eq!(hello.client_hello().named_groups().unwrap()[..2], groups);
}
