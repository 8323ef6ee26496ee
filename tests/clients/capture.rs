//! Connections that know nothing of the gate.

use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use crate::support::*;
use crate::tools::*;

const ROBOTS: &str = "User-agent: *\nDisallow: /cart/";

fn shell(home: &Home, flags: &[&str], line: &str) -> Ran {
    Ran::of(run(home, flags).args(["bash", "-c", line]))
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn both_ways_of_redirecting_work_and_other_sockets_are_left_alone() {
    // Docker's default profile refuses pidfd_getfd.
    let as_in_docker =
        "strace -fo /dev/null -e trace=pidfd_getfd -e inject=pidfd_getfd:error=EPERM";
    for (wrapper, keeps_options) in [("", 1), (as_in_docker, 0)] {
        let web = Web::new();
        let (gate, site) = (Gate::start(&web.settings()), web.with_robots("http", ROBOTS));
        let redis =
            Redis::start(&[&format!("bind 127.0.0.1 {}", web.address), "protected-mode no"]);
        let [python, script] = [installed("python/bin/python"), source("python/sockets.py")]
            .map(|it| it.display().to_string());
        let line = format!(r#"{wrapper} "$0" run {python} {script} {} {}"#, web.name, redis.port);
        let ran = Ran::of(&mut gate.home.shell(&line)).success();
        let expected = format!("options kept {keeps_options}\ntcp 403\n").repeat(2)
            + &"quic ENETUNREACH\n".repeat(3)
            + "dns ok\nfast open ENOTSUP\nredis +PONG\nhelper 8080\n";
        assert_eq!(ran.out, expected);
        assert!(
            ran.err.contains(&format!("gate: {}:{} (python3.13). If", web.address, redis.port)),
            "{}",
            ran.err
        );
        assert_eq!(site.paths(), ["/robots.txt"]);
    }
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn a_child_with_an_empty_environment_is_judged_on_http_and_counted_on_https() {
    let web = Web::new();
    let home = Home::new(&web.settings());
    let [plain, secure] = ["http", "https"].map(|scheme| web.with_robots(scheme, ROBOTS));
    let ran =
        shell(&home, &[], &format!("env -i curl -s {} {}", plain.url("/a"), plain.url("/cart/1")));
    assert!(ran.out.starts_with("page /a") && ran.out.contains("--pass-through"), "{ran:?}");
    assert_eq!(plain.paths(), ["/robots.txt", "/a"]);

    let node = format!("{} -e 'fetch(process.argv[1])'", installed("node20/bin/node").display());
    for client in ["curl", "wget -t1", &node] {
        let said = shell(&home, &[], &format!("env -i {client} {}", secure.url("/a"))).err;
        assert!(
            said.contains(&format!("1 TLS handshake failed, first for {}", web.name)),
            "{said}"
        );
        assert!(said.contains("trust the gate's CA") && !said.contains("direct"), "{said}");
    }
    assert!(secure.log().is_empty());
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn a_child_that_outlives_the_run_keeps_its_other_connections_and_cannot_reach_a_site() {
    for end in ["exit", "kill -9 $(cat run.pid)"] {
        let web = Web::new();
        let (home, site) = (Home::new(&web.settings()), web.with_robots("http", ROBOTS));
        let service = Site::with_robots("http", "");
        let child = format!(
            "for _ in $(seq 600); do [ -e go ] && break; sleep 0.1; done; env -i curl -s {} {} >out; mv out done",
            site.url("/cart/1"),
            service.url("/a")
        );
        home.write("command.sh", format!("({child}) >/dev/null 2>&1 &\n{end}"));
        Ran::of(&mut home.shell(r#"echo $$ >run.pid; exec "$0" run sh command.sh"#));
        home.write("go", "");
        assert_eq!(
            eventually("the child", || std::fs::read_to_string(home.path("done")).ok()),
            "page /a"
        );
        assert!(site.log().is_empty());
    }
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn run_says_what_capture_cannot_do_and_it_can_be_turned_off() {
    let web = Web::new();
    let (home, site) = (Home::new(&web.settings()), web.with_robots("http", ROBOTS));
    assert!(shell(&home, &[], "su --version").err.contains("su is setuid"));

    let direct = format!("env -i curl -s {}", site.url("/cart/1"));
    let nested = Ran::of(&mut home.shell(&format!(r#""$0" run "$0" run {direct}"#)));
    assert!(nested.err.lines().next().unwrap().contains("cannot be captured here"), "{nested:?}");
    assert!(site.pages().is_empty(), "the outer run still captures");

    assert_eq!(shell(&home, &["--pass-through", "*.new.test"], &direct).out, "page /cart/1");
    let ran = shell(&home, &["--no-capture"], &format!("su --version >/dev/null; {direct}"));
    assert!(
        ran.out == "page /cart/1"
            && ran.err.contains("not captured")
            && !ran.err.contains("setuid"),
        "{ran:?}"
    );
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn the_users_own_files_still_count() {
    let web = Web::new();
    let (home, site) = (Home::new(&web.settings()), web.with_robots("https", ROBOTS));
    home.write(".wgetrc", "user_agent = OwnBot");
    home.write("sitecustomize.py", "print('own hook')");
    let line = format!(
        "wget -qO- {}; {} -c 'import certifi; print(certifi.where())'",
        site.url("/a"),
        installed("python/bin/python").display()
    );
    let ran = Ran::of(run(&home, &[]).args(["sh", "-c", &line]).env("PYTHONPATH", home.path("")))
        .success();
    assert!(
        ran.out.starts_with("page /aown hook\n") && ran.out.ends_with("bundle.pem\n"),
        "{ran:?}"
    );
    assert_eq!(site.pages()[0].request.header("user-agent"), Some("OwnBot"));
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn yt_dlp_downloads_what_is_allowed() {
    let web = Web::new();
    let site = web.site("https", |seen| match seen.path() {
        "/robots.txt" => ok(ROBOTS),
        _ => respond("200 OK\r\nContent-Type: video/mp4", "a film"),
    });
    let home = Home::new(&web.settings());
    let urls = ["/a.mp4", "/cart/b.mp4"].map(|path| site.url(path));
    let ran = Ran::of(
        run(&home, &[]).arg(installed("python/bin/yt-dlp")).args(["-o", "%(id)s"]).args(urls),
    );
    assert_eq!(std::fs::read_to_string(home.path("a")).ok().as_deref(), Some("a film"), "{ran:?}");
    assert!(site.pages().iter().all(|seen| seen.path() == "/a.mp4"));
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill().and(self.0.wait());
    }
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn a_proxy_in_the_scrapers_code_is_used_after_each_request_has_been_judged() {
    for (scheme, script) in [
        ("http", "python/own_proxy.py"),
        ("socks5h", "python/own_proxy.py"),
        ("socks5", "python/own_proxy.py"),
        ("http", "node/playwright-proxy.js"),
    ] {
        let (web, exit) = (Web::new(), Web::new());
        let address = format!("{}:8080", exit.address);
        // The http proxy is another gate, which wants a password and passes everything through.
        let http = (scheme == "http").then(|| {
            Gate::start(&format!(
                "listen = '{address}'\nnetwork.resolve.'{}' = '{}'\ncrawler = [{{ name = 'user', password = 'pw' }}]
                site = [{{ hosts = ['*'], pass_through = true }}]",
                web.name, web.address
            ))
        });
        let _socks = http.is_none().then(|| {
            let flags = ["-i", &exit.address, "-p", "8080", "-u", "user", "-P", "pw"];
            Server(Command::new("microsocks").args(flags).stderr(Stdio::null()).spawn().unwrap())
        });
        eventually("the proxy", || TcpStream::connect(&address).ok());
        // The gate itself cannot resolve the site, so whatever arrives has come through the proxy.
        let home = Home::new(&web.settings().replace("resolve = { '", "resolve = { 'not."));
        let sites = ["http", "https"].map(|scheme| web.with_robots(scheme, ROBOTS));
        let urls = sites.iter().flat_map(|site| ["/a", "/cart/1"].map(|path| site.url(path)));
        let ran = Ran::of(
            run_script(&home, &[], script).arg(format!("{scheme}://user:pw@{address}")).args(urls),
        );
        assert_eq!(
            [ran.out.matches("page /a").count(), ran.out.matches("Disallow: /cart/").count()],
            [2, 2],
            "{ran:?}"
        );
        assert!(!ran.err.contains("auth_required"), "{}", ran.err);
        for seen in sites.iter().flat_map(Site::log) {
            assert!(
                !seen.path().starts_with("/cart")
                    && seen.request.header("proxy-authorization").is_none()
            );
        }
    }
}

#[test]
#[ignore = "needs real clients: tests/clients/run"]
fn progress_shows_on_a_terminal_only_while_the_command_is_silent() {
    for (chatter, is_shown) in [(":", true), ("echo working", false)] {
        let web = Web::new();
        let (home, site) = (Home::new(&web.settings()), web.with_robots("http", ROBOTS));
        home.write(
            "command.sh",
            format!(
                "curl -so /dev/null {}; for _ in $(seq 40); do {chatter}; sleep 0.1; done",
                site.url("/a")
            ),
        );
        let screen = Ran::of(&mut home.shell(r#"script -qc "$0 run sh command.sh" /dev/null"#))
            .success()
            .out;
        assert_eq!(screen.contains("0 waiting, 1 request allowed"), is_shown, "{screen:?}");
        assert_eq!(screen.contains("\x1b[r"), is_shown, "the terminal gets its last row back");
    }
}
