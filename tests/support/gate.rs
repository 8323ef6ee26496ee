//! The real binary, in a home directory of its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use toml::Table;

use super::site::{NAMES, pinned};
use super::{Client, Redis, TestCa, Wire, eventually};

/// What tests start from. The name server is a closed port, so that no look-up leaves loopback.
const BASE: &str = r#"
listen = "127.0.0.1:0"
state_dir = "state"
admin.listen = "127.0.0.1:0"
pacing.default_delay = "0s"
tls.extra_roots = ["test-ca.pem"]
network = { allow_private = ["127.0.0.0/8", "::1"], nameservers = ["127.0.0.1:9"] }
"#;

/// A folder with a settings file and a state directory.
#[derive(Clone)]
pub struct Home(Arc<Folder>);

/// With TEST_EVERY_GATE_IN_A_FLEET set, it has a Redis too, so that every test runs on that store.
struct Folder(tempfile::TempDir, Option<Redis>);

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        Self::with_input(command, b"")
    }

    pub fn with_input(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code(), out, err }
    }

    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.out, self.err);
        self
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn merge(base: &mut Table, over: Table) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(over)) => merge(base, over),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

impl Home {
    /// `settings` is TOML, laid over the base.
    pub fn new(settings: &str) -> Self {
        let home = Self(Arc::new(Folder(
            tempfile::tempdir().unwrap(),
            std::env::var_os("TEST_EVERY_GATE_IN_A_FLEET").map(|_| Redis::start(&[])),
        )));
        home.write("test-ca.pem", TestCa::shared().pem());
        home.configure(settings);
        home
    }

    pub fn configure(&self, settings: &str) {
        let mut all: Table = BASE.parse().unwrap();
        let fleet = self.0.1.as_ref().map(Redis::settings).unwrap_or_default();
        for over in [&pinned(&NAMES), &fleet, settings] {
            merge(&mut all, over.parse().unwrap());
        }
        fs::rename(self.write("draft.toml", all.to_string()), self.path("gate.toml")).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    /// Starts from a state directory as an earlier version left it.
    pub fn copy_state_of_format(&self, format: u32) {
        let from = format!("{}/tests/formats/{format}", env!("CARGO_MANIFEST_DIR"));
        Ran::of(Command::new("cp").args(["-R", &from]).arg(self.path("state"))).success();
    }

    /// `crawlgate` with these settings, and nothing of the machine's environment but PATH.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(super::program());
        command
            .args(args)
            .current_dir(self.path(""))
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
            .env("HOME", self.path(""))
            .env("CRAWLGATE_CONFIG", self.path("gate.toml"))
            .env("TMPDIR", self.path(""))
            .env("TZ", "UTC");
        command
    }

    /// A shell's line in the same surroundings. `$0` is `crawlgate`.
    pub fn shell(&self, line: &str) -> Command {
        let (crawlgate, mut shell) = (self.command(&[]), Command::new("sh"));
        let variables = crawlgate.get_envs().filter_map(|(name, value)| Some((name, value?)));
        shell.args(["-c", line]).arg(crawlgate.get_program());
        shell.current_dir(self.path("")).env_clear().envs(variables);
        shell
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.command(args))
    }

    /// The journal, once it has `count` records. More is a failure too.
    #[track_caller]
    pub fn records(&self, count: usize) -> Vec<Value> {
        let read = || {
            Some(self.run(&["log", "--json"]).success().json_lines())
                .filter(|found| found.len() >= count)
        };
        let records = eventually("the journal", read);
        assert_eq!(records.len(), count, "{records:#?}");
        records
    }

    /// The process id of the gate that answers in the state directory.
    pub fn gate_process(&self) -> Option<i32> {
        self.0.gate_process()
    }

    pub fn serve(&self) -> Gate {
        Gate::spawn(self, self.command(&["serve"]))
    }
}

impl Folder {
    fn gate_process(&self) -> Option<i32> {
        let mut wire = Wire::new(UnixStream::connect(self.0.path().join("state/gate.sock")).ok()?);
        let mut line = String::new();
        wire.send("\"Status\"\n").0.read_line(&mut line).ok()?;
        Some(serde_json::from_str::<Value>(&line).ok()?["Ok"]["process"].as_i64()? as i32)
    }
}

impl Drop for Folder {
    /// Ends a gate that one of this home's commands started on demand.
    fn drop(&mut self) {
        if let Some(process) = self.gate_process().and_then(Pid::from_raw) {
            _ = kill_process(process, Signal::KILL);
        }
    }
}

/// `crawlgate serve`.
pub struct Gate {
    pub home: Home,
    pub address: SocketAddr,
    pub process: Child,
    /// What it printed on starting.
    pub greeting: String,
}

impl Gate {
    pub fn start(settings: &str) -> Self {
        Home::new(settings).serve()
    }

    pub fn spawn(home: &Home, mut command: Command) -> Self {
        let log = File::create(home.path("serve.log")).unwrap();
        let mut process = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut greeting = String::new();
        while !greeting.contains("crawlgate env") {
            let failed = || {
                panic!(
                    "the gate did not start: {}",
                    fs::read_to_string(home.path("serve.log")).unwrap()
                )
            };
            greeting += &(lines.next().unwrap_or_else(failed) + "\n");
        }
        let address =
            greeting.lines().next().unwrap().split_once("http://").unwrap().1.parse().unwrap();
        Self { home: home.clone(), address, process, greeting }
    }

    pub fn client(&self) -> Client {
        Client {
            proxy: self.address,
            ca: self.home.path("state/ca.pem"),
            to_proxy: String::new(),
            to_site: String::new(),
        }
    }

    pub fn get(&self, url: &str) -> super::Message {
        self.client().get(url)
    }

    /// The URL in the line that a teammate is given.
    pub fn join_url(&self, flags: &[&str]) -> String {
        let line = self.home.run(&[&["ca", "--join", "127.0.0.1"], flags].concat()).success().out;
        line.split('\'').nth(1).unwrap().into()
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.greeting
            .lines()
            .find_map(|line| line.split_once("admin page is at http://"))
            .unwrap()
            .1
            .parse()
            .unwrap()
    }

    /// Asks the admin listener. `line` is like `GET /`, and each of `fields` has its line end.
    pub fn admin(&self, line: &str, fields: &str) -> super::Message {
        let host = if fields.contains("Host:") { "" } else { "Host: localhost\r\n" };
        Client { proxy: self.admin_address(), ..self.client() }
            .connect()
            .ask(format!("{line} HTTP/1.1\r\n{host}{fields}\r\n"))
    }

    pub fn has_metric(&self, line: &str) -> bool {
        self.admin("GET /metrics", "").text().contains(&format!("crawlgate_{line}\n"))
    }

    /// Waits until this many requests are queued for a slot.
    pub fn wait_for_queue(&self, depth: usize) {
        let line = format!("queue_depth {depth}");
        eventually(&line, || self.has_metric(&line).then_some(()));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.home.path("serve.log")).unwrap()
    }

    pub fn wait_for_log(&self, text: &str) -> String {
        eventually(text, || Some(self.log()).filter(|log| log.contains(text)))
    }

    /// Changes the settings file, and waits for the gate to notice.
    pub fn reconfigure(&self, settings: &str) {
        let reloads = || self.log().matches("reloaded").count();
        let before = reloads();
        self.home.configure(settings);
        eventually("a reload", || (reloads() > before).then_some(()));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn stop(mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.process.wait().unwrap()
    }
}

impl Drop for Gate {
    /// As `kill -9`.
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
