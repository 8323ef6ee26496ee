//! Debian's Squid and microsocks as `[[upstream]]`s.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::LazyLock;

use rcgen::{CertifiedKey, KeyPair};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::*;

const USER: &str = "team";
const PASSWORD: &str = "s3cret@:/";
const PASSWORD_IN_URL: &str = "s3cret%40%3A%2F";
/// From `openssl passwd -apr1 -salt crawl`.
const PASSWORD_HASH: &str = "$apr1$crawl$lJr6eQ.h6sdjwoJ2aQX7f/";

/// A proxy's process, which logs each connection that it makes.
struct Proxy {
    address: SocketAddr,
    process: Child,
    folder: TempDir,
}

impl Proxy {
    fn start(command: impl FnOnce(SocketAddr, &Path) -> Command) -> Self {
        // Neither can pick a port and say which. Gates and sites cannot take one at this address.
        let address = TcpListener::bind("127.0.0.2:0").unwrap().local_addr().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let log =
            File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
        let mut command = command(address, folder.path());
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let process = process.unwrap_or_else(|error| {
            panic!("{:?}: {error}. tests/clients/run installs it", command.get_program())
        });
        let mut proxy = Self { address, process, folder };
        eventually("the proxy to listen", || {
            assert!(proxy.process.try_wait().unwrap().is_none(), "it ended: {}", proxy.log());
            TcpStream::connect(address).ok()
        });
        proxy
    }

    /// It denies other.test, and /blocked where it can see the path.
    fn squid() -> Self {
        Self::start(|address, folder| {
            let settings = format!(
                "http_port {address}
                visible_hostname squid.test
                hosts_file {folder}/hosts
                dns_nameservers 127.0.0.1
                pinger_enable off
                pid_filename none
                netdb_filename none
                cache_log /dev/null
                logformat short %rm %ru %un
                access_log stdio:{folder}/log short
                cache deny all
                shutdown_lifetime 0 seconds
                auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/passwords
                acl known proxy_auth REQUIRED
                acl blocked_host dstdomain -n other.test
                acl blocked_path urlpath_regex ^/blocked
                http_access deny !known
                http_access deny blocked_host
                http_access deny blocked_path
                http_access allow all\n",
                folder = folder.display()
            );
            // Started as root, Squid changes to a user of its own.
            let permit = |path: &Path, mode| {
                fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
            };
            permit(folder, 0o755);
            permit(&folder.join("log"), 0o666);
            for (name, content) in [
                ("squid.conf", settings),
                ("hosts", "127.0.0.1 site.test other.test\n".into()),
                ("passwords", format!("{USER}:{PASSWORD_HASH}\n")),
            ] {
                fs::write(folder.join(name), content).unwrap();
                permit(&folder.join(name), 0o644);
            }
            // The name keeps its shared memory apart from any other Squid's.
            let mut command = Command::new("/usr/sbin/squid");
            command.args(["-N", "-d0", "-n", &format!("crawlgate{}", address.port()), "-f"]);
            command.arg(folder.join("squid.conf"));
            command
        })
    }

    fn socks() -> Self {
        Self::start(|address, _| {
            let mut command = Command::new("microsocks");
            command.args(["-i", &address.ip().to_string(), "-p", &address.port().to_string()]);
            command.args(["-u", USER, "-P", PASSWORD]);
            command
        })
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// A gate that sends every host this way.
    fn gate(&self, kind: &str, password: &str) -> Gate {
        let home = Home::new(&format!(
            "robots.hold = '0s'
            tls.extra_roots = ['test-ca.pem', 'localhost.pem']
            site = [{{ hosts = ['*'], upstream = 'out' }}]
            upstream = [{{ name = 'out', urls = ['{kind}://{USER}:{password}@{}'] }}]",
            self.address
        ));
        home.write("localhost.pem", LOCALHOST.cert.pem());
        home.serve()
    }

    /// Nothing went direct, if the log has a line like this for each of the site's connections.
    fn assert_made_every_connection(&self, site: &Site, line: &str) {
        let connections: HashSet<_> = site.log().iter().map(|seen| seen.connection).collect();
        eventually(&format!("{} of `{line}` in the proxy's log", connections.len()), || {
            (self.log().matches(line).count() >= connections.len()).then_some(())
        });
    }

    #[track_caller]
    fn assert_blamed(&self, refusal: &Message, outcome: &str, words: &str) {
        let text = refusal.text();
        assert_eq!(refusal.outcome(), outcome, "{text}");
        for part in ["the upstream proxy", &self.address.to_string(), words] {
            assert!(text.contains(part), "no `{part}` in: {text}");
        }
        assert!(!text.contains("s3cret"), "{text}");
    }
}

impl Drop for Proxy {
    /// Asked politely, Squid ends its helpers and frees its shared memory.
    fn drop(&mut self) {
        if self.process.try_wait().is_ok_and(|status| status.is_none()) {
            _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
            _ = self.process.wait();
        }
    }
}

/// microsocks asks the system's resolver, which knows no other name without DNS.
static LOCALHOST: LazyLock<CertifiedKey<KeyPair>> =
    LazyLock::new(|| rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());

/// An http site and an https one.
fn sites(host: &str) -> [Site; 2] {
    let (address, tls) = match host {
        "localhost" => (
            "localhost:0",
            TestCa::server_with(LOCALHOST.cert.der().clone(), &LOCALHOST.signing_key),
        ),
        _ => ("127.0.0.1:0", TestCa::shared().server()),
    };
    [None, Some(tls)].map(|tls| {
        Site::start(address, tls, |seen, wire| {
            wire.send(match seen.path() {
                "/robots.txt" => ok("User-agent: *\nDisallow: /cart/"),
                path => ok(format!("page {path}")),
            });
            true
        })
    })
}

fn crawl(gate: &Gate, site: &Site, host: &str) {
    let get = |path| gate.get(&site.url_at(host, path));
    assert_eq!(get("/a").text(), "page /a");
    assert_eq!(get("/cart/1").outcome(), "403 robots_disallow");
    assert_eq!(get("/b").text(), "page /b");
    assert_eq!(site.paths(), ["/robots.txt", "/a", "/b"]);
    assert!(site.log().iter().all(|seen| seen.request.header("proxy-authorization").is_none()));
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn squid_carries_pages_and_robots_txt() {
    let (squid, [http, https]) = (Proxy::squid(), sites("site.test"));
    let gate = squid.gate("http", PASSWORD_IN_URL);
    crawl(&gate, &http, "site.test");
    for seen in http.log() {
        assert!(seen.request.header("via").is_some_and(|it| it.contains("squid.test")), "{seen:?}");
    }
    crawl(&gate, &https, "site.test");
    // Squid logs a tunnel when it closes.
    drop(gate);
    let line = format!("CONNECT site.test:{} {USER}\n", https.address.port());
    squid.assert_made_every_connection(&https, &line);
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn squids_own_denial_is_not_taken_for_the_sites() {
    let (squid, sites) = (Proxy::squid(), sites("site.test"));
    let gate = squid.gate("http", PASSWORD_IN_URL);
    // From the site, a 403 for robots.txt would allow everything.
    for site in &sites {
        let refusal = gate.get(&site.url_at("other.test", "/a"));
        squid.assert_blamed(&refusal, "403 robots_unreachable", "answered 403");
        assert!(site.log().is_empty());
    }
    let [http, _] = sites;
    squid.assert_blamed(&gate.get(&http.url("/blocked")), "502 upstream_failed", "answered 403");
    assert_eq!(gate.get(&http.url("/a")).text(), "page /a");
    assert_eq!(http.paths(), ["/robots.txt", "/a"]);
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn socks5_is_given_an_address_and_socks5h_a_name() {
    for (kind, host, given) in
        [("socks5", "site.test", "127.0.0.1"), ("socks5h", "localhost", "localhost")]
    {
        let socks = Proxy::socks();
        let gate = socks.gate(kind, PASSWORD_IN_URL);
        for site in sites(host) {
            crawl(&gate, &site, host);
            let line = format!("connected to {given}:{}\n", site.address.port());
            socks.assert_made_every_connection(&site, &line);
        }
    }
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn a_wrong_password_is_blamed_on_the_upstream_and_nothing_goes_direct() {
    let (squid, socks) = (Proxy::squid(), Proxy::socks());
    for (proxy, kind, host, words) in [
        (&squid, "http", "site.test", "does not accept the credentials"),
        (&socks, "socks5", "site.test", "Password auth failure"),
        (&socks, "socks5h", "localhost", "Password auth failure"),
    ] {
        let gate = proxy.gate(kind, "s3cret-but-wrong");
        for site in sites(host) {
            let refusal = gate.get(&site.url_at(host, "/a"));
            proxy.assert_blamed(&refusal, "403 robots_unreachable", words);
            assert!(site.log().is_empty());
        }
        assert!(!gate.log().contains("s3cret"));
    }
}
