//! Starts the origin and the proxies. A proxy has the first core, and all else shares the second.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use crate::rows::{Extra, MANY_HOSTS, NEW_HOSTS, Row, host, robots_txt};
use crate::support::{
    Home, Ran, TestCa, Wire, eventually, free_port, name_server, program, trusting,
};

const PAGE_BYTES: usize = 200 << 10;
const PURPOSES: &str = "identity.purposes = ['ai-train']";

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Proxy {
    Crawlgate,
    /// crawlgate without the row's feature.
    Plain,
    Squid,
    TrafficServer,
    Hyper,
    /// Bare hyper that passes messages on as crawlgate does.
    FaithfulHyper,
}

pub struct Server {
    pub port: u16,
    process: Child,
    home: Home,
}

pub struct Bench {
    pub http_port: u16,
    pub https_port: u16,
    admin_port: u16,
    /// Its home also has the CA that the proxies sign with.
    nginx: Server,
}

/// Squid and nginx give up root, so their folder must be open to all.
fn open_home() -> Home {
    let home = Home::new("");
    fs::set_permissions(home.path(""), fs::Permissions::from_mode(0o777)).unwrap();
    home
}

fn pinned(core: &str, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", core]).arg(program);
    command
}

impl Server {
    fn start(command: &mut Command, port: u16, home: Home) -> Self {
        let log = File::create(home.path("output")).unwrap();
        let mut process = command
            .current_dir(home.path(""))
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        eventually("a server to listen", || {
            assert!(
                process.try_wait().unwrap().is_none(),
                "{command:?}: {}",
                fs::read_to_string(home.path("output")).unwrap()
            );
            TcpStream::connect(("127.0.0.1", port)).ok()
        });
        Self { port, process, home }
    }

    /// With its children's, since Squid makes certificates in them.
    pub fn cpu_time(&self) -> Duration {
        let id = self.process.id();
        let children = Ran::of(Command::new("pgrep").args(["-P", &id.to_string()])).out;
        let children = children.lines().map(|it| it.parse().unwrap());
        children.chain([id]).map(crate::support::cpu_time).sum()
    }

    pub fn peak_mib(&self) -> u64 {
        crate::support::memory_kib(self.process.id(), "VmHWM") >> 10
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Not SIGKILL, which would leave Squid's shared memory behind.
        _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.process),
            rustix::process::Signal::TERM,
        );
        _ = self.process.wait();
    }
}

impl Bench {
    pub fn start(page: &Path) -> Self {
        Ran::of(Command::new("taskset").args(["-cp", "1", &std::process::id().to_string()]))
            .success();
        let (home, http_port, https_port) = (open_home(), free_port(), free_port());
        let (certificate, key) = TestCa::shared().issue();
        home.run(&["ca"]).success();
        for (name, content) in [
            ("site.pem", certificate.pem()),
            ("site-key.pem", key.serialize_pem()),
            ("ca.pem", fs::read_to_string(home.path("state/ca.pem")).unwrap()),
            ("ca-key.pem", fs::read_to_string(home.path("state/ca-key.pem")).unwrap()),
            ("robots.txt", robots_txt()),
            ("small", "x".repeat(1 << 10)),
            ("large", "x".repeat(100 << 10)),
            (
                "hosts",
                (0..MANY_HOSTS).map(|number| format!("127.0.0.1 {}\n", host(number))).collect(),
            ),
            (
                "nginx.conf",
                include_str!("nginx.conf")
                    .replace("HTTPS_PORT", &https_port.to_string())
                    .replace("HTTP_PORT", &http_port.to_string()),
            ),
        ] {
            home.write(name, content);
        }
        let html = fs::read(page).unwrap_or_else(|error| panic!("{}: {error}", page.display()));
        let plain = home.write("page-", &html[..html.len().min(PAGE_BYTES)]);
        for (coding, program) in [("gzip", "gzip"), ("br", "brotli")] {
            let encoded = Command::new(program).args(["-c", "-5"]).arg(&plain).output();
            home.write(&format!("page-{coding}"), encoded.expect(program).stdout);
        }
        let mut nginx = pinned("1", "nginx");
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(home.path(""));
        Self {
            http_port,
            https_port,
            admin_port: free_port(),
            nginx: Server::start(&mut nginx, http_port, home),
        }
    }

    fn shared(&self, name: &str) -> String {
        self.nginx.home.path(name).display().to_string()
    }

    pub fn client_tls(&self) -> rustls::ClientConfig {
        trusting(&["ca.pem", "test-ca.pem"].map(|name| self.nginx.home.path(name)))
    }

    pub fn look_at_admin_pages(&self) {
        for path in ["/", "/hosts", "/refusals"] {
            let mut wire = Wire::new(TcpStream::connect(("127.0.0.1", self.admin_port)).unwrap());
            assert_eq!(
                wire.ask(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n")).status(),
                200
            );
        }
    }

    pub fn proxy(&self, proxy: Proxy, row: &Row) -> Server {
        let (home, port) = (open_home(), free_port());
        let mut command = match proxy {
            Proxy::Crawlgate => self.crawlgate(&program(), &home, port, row, row.extra),
            Proxy::Plain => self.crawlgate(&program(), &home, port, row, Extra::Nothing),
            Proxy::Squid => self.squid(&home, port, row),
            Proxy::TrafficServer => self.traffic_server(&home, port),
            Proxy::Hyper | Proxy::FaithfulHyper => {
                let mut command = pinned("0", std::env::current_exe().unwrap());
                let ports = [port, self.http_port, self.https_port].map(|port| port.to_string());
                command.arg("--bare").args(ports).env("SHARED", self.shared(""));
                command.args((proxy == Proxy::FaithfulHyper).then_some("--faithful"));
                command
            }
        };
        let server = Server::start(&mut command, port, home);
        if proxy == Proxy::TrafficServer {
            // It listens before it has read its hosts file.
            std::thread::sleep(Duration::from_secs(3));
        }
        server
    }

    pub fn other_build(&self, program: &Path, row: &Row) -> Server {
        let (home, port) = (open_home(), free_port());
        Server::start(&mut self.crawlgate(program, &home, port, row, row.extra), port, home)
    }

    fn crawlgate(
        &self,
        program: &Path,
        home: &Home,
        port: u16,
        row: &Row,
        extra: Extra,
    ) -> Command {
        let pin = |number| format!("network.resolve.'{}' = '127.0.0.1'\n", host(number));
        let names = match row.hosts {
            NEW_HOSTS => name_server(std::iter::repeat((1, 255))),
            _ => (0..MANY_HOSTS).map(pin).collect(),
        };
        let signing = || {
            home.run(&["key", "new", "bot.pem"]).success();
            "identity.signing_key = 'bot.pem'\nidentity.signature_agent = 'https://acme.test'\n"
        };
        let cores = if extra == Extra::TwoCores { "0,1" } else { "0" };
        let extra = match extra {
            Extra::Nothing | Extra::TwoCores => String::new(),
            Extra::Signing => signing().into(),
            Extra::Purposes => PURPOSES.into(),
            Extra::PurposesAndSigning => [signing(), PURPOSES].concat(),
            Extra::PrivateCache => {
                "crawler = [{ name = 'nightly', from = ['127.0.0.1'], cache = 'private' }]".into()
            }
            Extra::NoCache => "cache.enabled = false".into(),
            Extra::AdminOpen => format!("admin.listen = '127.0.0.1:{}'", self.admin_port),
            Extra::Password => "crawler = [{ name = 'bench', password = 'secret' }]".into(),
            // nginx takes a whole URL as any proxy would.
            Extra::Upstream => format!(
                "site = [{{ hosts = ['*'], upstream = 'out' }}]\nupstream = [{{ name = 'out', urls = ['http://u:p@127.0.0.1:{}'] }}]",
                self.http_port
            ),
            Extra::ManySites => (0..10_000)
                .map(|it| format!("[[site]]\nhosts = ['{0}', '*.{0}']\ndelay = '0s'\n", host(it)))
                .collect(),
        };
        let (certificate, key) = (self.shared("ca.pem"), self.shared("ca-key.pem"));
        home.configure(&format!(
            "listen = '127.0.0.1:{port}'\npacing.max_in_flight = 1000\ntls = {{ ca_cert = '{certificate}', ca_key = '{key}' }}\n{names}{extra}"
        ));
        let mut command = pinned(cores, program);
        command.args(["serve", "--config", "gate.toml"]);
        command
    }

    fn squid(&self, home: &Home, port: u16, row: &Row) -> Command {
        // Squid asks a name server on port 53 only, so it gets the names from a file.
        let names = (0..row.hosts).map(|number| format!("127.0.0.1 {}\n", row.host(number)));
        home.write("hosts", names.collect::<String>());
        let settings = include_str!("squid.conf")
            .replace("PORT", &port.to_string())
            .replace("SHARED/", &self.shared(""));
        let mut command = pinned("0", "squid");
        command.args(["-N", "-n", &format!("bench{port}"), "-f"]);
        command.arg(
            home.write(
                "squid.conf",
                settings.replace("HOME/", &home.path("").display().to_string()),
            ),
        );
        command
    }

    fn traffic_server(&self, home: &Home, port: u16) -> Command {
        Ran::of(Command::new("cp").args(["-rL", "/etc/trafficserver"]).arg(home.path("etc")))
            .success();
        let folder = home.path("").display().to_string();
        home.write("etc/storage.config", format!("{folder} 256M\n"));
        let mut command = pinned("0", "traffic_server");
        command.env("PROXY_CONFIG_CONFIG_DIR", home.path("etc"));
        for (key, value) in [
            ("HTTP_SERVER_PORTS", format!("{port}:ip-in=127.0.0.1").as_str()),
            ("HTTP_WAIT_FOR_CACHE", "1"),
            ("URL_REMAP_REMAP_REQUIRED", "0"),
            ("REVERSE_PROXY_ENABLED", "0"),
            ("EXEC_THREAD_AUTOCONFIG", "0"),
            ("EXEC_THREAD_LIMIT", "1"),
            ("EXEC_THREAD_AFFINITY", "0"),
            ("ACCEPT_THREADS", "0"),
            ("ADMIN_USER_ID", "#-1"),
            ("CRASH_LOG_HELPER", ""),
            ("HOSTDB_HOST_FILE_PATH", &self.shared("hosts")),
            ("DNS_NAMESERVERS", "127.0.0.1"),
            ("DNS_RESOLV_CONF", "NULL"),
            ("LOG_LOGFILE_DIR", &folder),
            ("LOCAL_STATE_DIR", &folder),
        ] {
            command.env(format!("PROXY_CONFIG_{key}"), value);
        }
        command
    }
}
