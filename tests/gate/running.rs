//! `crawlgate run`, and the gate that it starts.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::pacing::HOURLY;
use crate::support::*;

/// A run whose command prints its proxy and waits, so that the test can be the scraper.
pub struct Run {
    child: Child,
    pub client: Client,
}

impl Run {
    pub fn start(home: &Home, flags: &[&str]) -> Self {
        Self::of(home, home.command(&[&["run"], flags].concat()))
    }

    pub fn of(home: &Home, mut command: Command) -> Self {
        command.args([
            "--",
            "sh",
            "-c",
            "trap 'exit 7' TERM; echo $https_proxy; read line; exit 0",
        ]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let url = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .expect("the run did not start")
            .unwrap();
        let proxy = url.rsplit(['/', '@']).next().unwrap().parse().unwrap();
        Self {
            child,
            client: Client {
                proxy,
                ca: home.path("state/ca.pem"),
                to_proxy: String::new(),
                to_site: String::new(),
            },
        }
    }

    /// What it said on stderr.
    pub fn end(self) -> String {
        self.finish().err
    }

    pub fn finish(self) -> Ran {
        let output = self.child.wait_with_output().unwrap();
        let err = String::from_utf8(output.stderr).unwrap();
        Ran { code: output.status.code(), out: String::new(), err }
    }

    /// Waits until it says this, and drops what it has said so far.
    #[track_caller]
    pub fn wait_to_hear(&mut self, text: &str) {
        let stderr = self.child.stderr.as_mut().unwrap();
        rustix::io::ioctl_fionbio(&stderr, true).unwrap();
        let mut said = Vec::new();
        eventually(text, || {
            _ = stderr.read_to_end(&mut said);
            String::from_utf8_lossy(&said).contains(text).then_some(())
        });
        rustix::io::ioctl_fionbio(&stderr, false).unwrap();
    }
}

#[test]
fn runs_share_one_gate_and_each_has_its_own_port_flags_and_summary() {
    let home = Home::new("pacing.max_wait = '0s'\nnetwork.allow_private = []");
    let site = Site::with_robots("https", &format!("{HOURLY}\nDisallow: /x"));
    let start = |flags| {
        std::thread::spawn({
            let home = home.clone();
            move || Run::start(&home, flags)
        })
    };
    let starting = [
        start(&["--allow-private", "--crawler", "one"][..]),
        start(&["--allow-private"]),
        start(&[]),
    ];
    let [one, two, guarded] = starting.map(|thread| thread.join().unwrap());

    assert_eq!(["/a", "/x"].map(|path| one.client.get(&site.url(path)).status()), [200, 403]);
    assert_eq!(two.client.get(&site.url("/b")).outcome(), "429 wait_exceeded");
    assert_eq!(guarded.client.get(&site.url("/b")).outcome(), "403 private_address");
    let port = one.client.proxy;
    assert!(one.end().contains("1 request allowed, 1 refused (1 robots_disallow)"));
    assert!(std::net::TcpStream::connect(port).is_err());
    assert!(two.end().contains("0 requests allowed, 1 refused (1 wait_exceeded)"));
    guarded.end();
    assert_eq!(home.records(4)[0]["crawler"], "one");
}

#[test]
fn run_passes_on_exit_codes_and_signals_and_notices_silence() {
    let home = Home::new("");
    let ran = home.run(&["run", "--", "sh", "-c", "exit 42"]);
    assert!(ran.code == Some(42) && ran.err.contains("nothing came through the gate"), "{ran:?}");
    assert_eq!(home.run(&["run", "--", "sh", "-c", "kill -9 $$"]).code, Some(137));
    assert_eq!(home.run(&["run", "--", "no-such-command"]).code, Some(127));
    let mut run = Run::start(&home, &[]);
    let _keep_it_reading = run.child.stdin.take();
    kill_process(Pid::from_child(&run.child), Signal::TERM).unwrap();
    assert_eq!(run.child.wait().unwrap().code(), Some(7));
}

#[test]
fn no_proxy_cannot_lead_around_the_gate() {
    let home = Home::new("");
    let ran = Ran::of(
        home.command(&["run", "sh", "-c", "echo [$no_proxy$NO_PROXY]"]).env("NO_PROXY", "*"),
    )
    .success();
    assert!(ran.out == "[]\n" && ran.err.contains("NO_PROXY is cleared"));
}

#[test]
fn an_idle_gate_gives_way_and_a_busy_one_names_both_settings() {
    let home = Home::new("");
    std::fs::copy(home.path("gate.toml"), home.path("other.toml")).unwrap();
    let with_other = || home.run(&["run", "--config", "other.toml", "true"]);
    let busy = Run::start(&home, &[]);
    let (first, refused) = (home.gate_process(), with_other());
    assert!(
        refused.code == Some(2)
            && refused.err.contains("gate.toml")
            && refused.err.contains("other.toml"),
        "{refused:?}"
    );
    assert!(home.run(&["serve"]).err.contains("in use by `crawlgate run`"));
    busy.end();

    eventually("the first gate to give way", || (with_other().code == Some(0)).then_some(()));
    assert_ne!(home.gate_process(), first);
    let gate = home.serve();
    home.run(&["run", "true"]).success();
    assert_eq!(home.gate_process(), Some(gate.process.id() as i32));
}

#[test]
fn a_gate_that_cannot_start_says_why() {
    let ran = Home::new("tls.extra_roots = ['missing.pem']").run(&["run", "true"]);
    assert!(ran.code == Some(2) && ran.err.contains("missing.pem"), "{ran:?}");
}

#[test]
fn the_command_inherits_descriptors_and_the_gate_does_not() {
    let home = Home::new("");
    let line = r#"exec 3>out 9>lock; flock 9; "$0" run -- sh -c 'echo kept >&3'"#;
    Ran::of(&mut home.shell(line)).success();
    assert_eq!(std::fs::read_to_string(home.path("out")).unwrap(), "kept\n");
    assert!(home.gate_process().is_some());
    std::fs::File::open(home.path("lock")).unwrap().try_lock().unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn the_gate_leaves_the_starters_directory_and_still_finds_relative_paths() {
    let (home, site) = (Home::new("tls.extra_roots = []"), Site::with_robots("https", ""));
    let mut command = home.command(&["run"]);
    command.env("CRAWLGATE_TLS_EXTRA_ROOTS", "test-ca.pem");
    let run = Run::of(&home, command);
    assert_eq!(run.client.get(&site.url("/")).status(), 200);
    let directory = std::fs::read_link(format!("/proc/{}/cwd", home.gate_process().unwrap()));
    assert_eq!(directory.unwrap().as_os_str(), "/");
    run.end();
}

#[test]
fn a_teammate_joins_with_one_line_and_only_with_the_right_ca_and_password() {
    let gate = Gate::start("[[crawler]]\nname = 'prices'\npassword = 'p@ss:w/rd#'");
    let url = &gate.join_url(&["--crawler", "prices"]);
    let (teammate, site) = (Home::new(""), Site::with_robots("https", ""));

    let run = Run::start(&teammate, &["--gate", url]);
    let ca = teammate
        .path(".cache/crawlgate")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path()
        .join("clients/ca.pem");
    assert_eq!(
        Client { ca, ..run.client.clone() }
            .as_crawler("prices:p@ss:w/rd#")
            .get(&site.url("/"))
            .status(),
        200
    );
    assert!(run.end().contains("1 request allowed"));
    assert!(
        teammate
            .run(&["env", "--gate", url])
            .success()
            .out
            .contains("http://prices:p%40ss%3Aw%2Frd%23@127.0.0.1")
    );
    assert!(!teammate.path("state").exists());

    for (wrong, why) in [
        (url.replace("sha256=", "sha256=00"), "is not trusted"),
        (url.split('#').next().unwrap().into(), "must end in #sha256="),
        (url.replace("prices:", "prices:x"), "password is wrong"),
    ] {
        let ran = teammate.run(&["run", "--gate", &wrong, "true"]);
        assert!(ran.code == Some(2) && ran.err.contains(why), "{ran:?}");
    }
}

#[test]
fn a_run_passes_a_host_through_unless_the_settings_deny_it() {
    let home = Home::new("site = [{ hosts = ['other.test'], deny = 'asked to stop' }]");
    let (run, site) = (
        Run::start(&home, &["--pass-through", "*.test"]),
        Site::with_robots("http", "User-agent: *\nDisallow: /"),
    );
    let outcomes =
        ["site.test", "other.test"].map(|host| run.client.get(&site.url_at(host, "/a")).outcome());
    assert_eq!(outcomes, ["200", "403 site_denied"]);
    run.finish().success();
}

#[test]
fn localhost_goes_direct_unless_the_gate_may_crawl_it() {
    let home = Home::new("network.allow_private = []");
    let no_proxy =
        |flags: &[&str]| home.run(&[&["run"], flags, &["sh", "-c", "echo $no_proxy"]].concat()).out;
    assert_eq!(
        [no_proxy(&[]), no_proxy(&["--allow-private"])],
        ["localhost,127.0.0.1,::1\n", "\n"]
    );
}

#[test]
fn a_stall_is_named_while_it_happens() {
    let home = Home::new("");
    let [slow, quick] = ["Crawl-delay: 600", ""].map(|it| Site::with_robots("http", it));
    let mut run = Run::start(&home, &[]);
    run.client.get(&quick.url_at("other.test", "/"));
    run.client.get(&slow.url("/"));
    let held = [(); 4].map(|()| run.client.start("GET", &slow.url("/a")).unwrap());
    run.wait_to_hear("4 of the scraper's 4 requests at once are waiting for site.test (4)");
    drop(held);
    run.finish().success();
    assert_eq!(slow.pages().len(), 1);
}

#[test]
fn a_clients_own_proxy_is_held_to_the_address_guard() {
    let home = Home::new("network.allow_private = []");
    let run = Run::start(&home, &[]);
    let mut wire = run.client.connect();
    // The preamble of a captured connection that was going to 127.0.0.1:8080.
    wire.send([&[0xC6][..], &[0; 10], &[255, 255, 127, 0, 0, 1], &8080u16.to_be_bytes()].concat());
    assert_eq!(wire.ask("GET http://site.test/ HTTP/1.1\r\n\r\n").outcome(), "403 private_address");
    run.finish().success();
}

#[test]
fn nohup_and_a_shells_loop_work_as_they_do_without_run() {
    use std::os::unix::process::ExitStatusExt;
    let home = Home::new("");
    let line = r#"nohup "$0" run sh -c 'kill -HUP $PPID $$; echo survived'"#;
    assert_eq!(Ran::of(&mut home.shell(line)).success().out, "survived\n");
    // Under a parent that ignores SIGINT, the command cannot die of it.
    let interrupted = |mut command: Command| {
        command.args(["sh", "-c", "kill -INT $$"]).status().unwrap().signal()
    };
    assert_eq!(interrupted(home.command(&["run"])), interrupted(Command::new("env")));
}
