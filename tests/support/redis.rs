//! A real Redis, or the program that TEST_REDIS_SERVER names, such as valkey-server.

use std::io::BufRead;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{Wire, eventually};

pub struct Redis {
    pub port: u16,
    arguments: Vec<String>,
    /// For the next `restart`.
    pub variables: Vec<(&'static str, String)>,
    pub folder: tempfile::TempDir,
    pub process: Option<Child>,
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Redis {
    /// Each of `settings` is a line of its file. `--sentinel` makes it one.
    pub fn start(settings: &[&str]) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let (flags, lines): (Vec<&str>, Vec<&str>) =
            settings.iter().partition(|line| line.starts_with("--"));
        let file = format!("port {port}\nbind 127.0.0.1\nsave ''\n{}\n", lines.join("\n"));
        std::fs::write(folder.path().join("redis.conf"), file).unwrap();
        let arguments = ["./redis.conf"].into_iter().chain(flags).map(String::from).collect();
        let mut redis = Self { port, arguments, variables: Vec::new(), folder, process: None };
        redis.restart();
        redis
    }

    /// It comes back empty.
    pub fn restart(&mut self) {
        self.kill();
        let program = std::env::var("TEST_REDIS_SERVER").unwrap_or("redis-server".into());
        let started = Command::new(&program)
            .args(&self.arguments)
            .envs(self.variables.clone())
            .current_dir(self.folder.path())
            .stdout(Stdio::null())
            .spawn();
        self.process =
            Some(started.unwrap_or_else(|error| panic!("cannot start {program}: {error}")));
        eventually("Redis to listen", || TcpStream::connect(("127.0.0.1", self.port)).ok());
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and(process.wait()).unwrap();
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().unwrap()), signal).unwrap();
    }

    /// A number from INFO.
    pub fn figure(&self, name: &str) -> u64 {
        let info = self.ask("INFO");
        info.lines().find_map(|it| it.strip_prefix(name)?.strip_prefix(':')?.parse().ok()).unwrap()
    }

    pub fn settings(&self) -> String {
        format!("cluster.url = 'redis://127.0.0.1:{}'\n", self.port)
    }

    /// The raw answer to an inline command.
    pub fn ask(&self, command: &str) -> String {
        let mut wire = Wire::new(TcpStream::connect(("127.0.0.1", self.port)).unwrap());
        wire.send(format!("{command}\r\nPING end\r\n"));
        wire.0
            .lines()
            .map_while(Result::ok)
            .take_while(|line| line != "end")
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// A primary, its replica, and a Sentinel that knows them as `gates`.
    pub fn with_sentinel() -> [Self; 3] {
        let primary = Self::start(&["repl-diskless-sync-delay 0"]);
        let replica = Self::start(&[&format!("replicaof 127.0.0.1 {}", primary.port)]);
        eventually("replication", || {
            replica.ask("INFO replication").contains("master_link_status:up").then_some(())
        });
        let sentinel = Self::start(&[
            "--sentinel",
            &format!("sentinel monitor gates 127.0.0.1 {} 1", primary.port),
            "sentinel down-after-milliseconds gates 1000",
        ]);
        eventually("Sentinel", || {
            sentinel
                .ask("SENTINEL replicas gates")
                .contains("master-link-status\n$2\nok")
                .then_some(())
        });
        [primary, replica, sentinel]
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}
