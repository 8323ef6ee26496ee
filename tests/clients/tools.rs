//! Runs the clients that `tests/clients/run` installed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::{env, fs};

use serde_json::Value;

use crate::support::*;

/// Some clients make requests of their own, which must get no further than the gate.
pub const ONLY_THE_TEST_SITE: &str = "
site = [
    { hosts = ['*'], deny = 'not part of the test' },
    { hosts = ['site.test'] },
    { hosts = ['other.test'], pass_through = true },
]";

/// A host of the test's own, which `isolate` has given a name. As on the web, it has ports 80 and 443,
/// and the gate may dial it but not localhost.
pub struct Web {
    pub name: String,
    pub address: String,
}

impl Web {
    pub fn new() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let number = NEXT.fetch_add(1, Relaxed);
        Self { name: format!("{number}.new.test"), address: format!("127.0.1.{number}") }
    }

    /// Any other host is denied.
    pub fn settings(&self) -> String {
        let Self { name, address } = self;
        format!(
            "network = {{ allow_private = ['127.0.1.0/24'], resolve = {{ '{name}' = '{address}' }} }}
            site = [{{ hosts = ['*'], deny = 'not part of the test' }}, {{ hosts = ['{name}'] }}]\n"
        )
    }

    pub fn site(
        &self,
        scheme: &'static str,
        answer: impl Fn(&Seen) -> Vec<u8> + Send + Sync + 'static,
    ) -> Site {
        let port = if scheme == "https" { 443 } else { 80 };
        let mut site = Site::answering_at(&format!("{}:{port}", self.address), scheme, answer);
        site.name = self.name.clone();
        site
    }

    /// Answers anything but robots.txt with `page` and its path.
    pub fn with_robots(&self, scheme: &'static str, robots: &'static str) -> Site {
        self.site(scheme, move |seen| match seen.path() {
            "/robots.txt" => ok(robots),
            path => html(format!("page {path}")),
        })
    }
}

/// Ends a client that hangs.
const TIME_LIMIT: [&str; 3] = ["timeout", "--kill-after=10", "100"];

/// A path in the folder that `run` fills.
pub fn installed(path: &str) -> PathBuf {
    let caches = env::var_os("XDG_CACHE_HOME")
        .filter(|it| !it.is_empty())
        .map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
    let path = caches.join("crawlgate-clients").join(path);
    assert!(path.exists(), "{} is missing: tests/clients/run installs it", path.display());
    path
}

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/clients").join(path)
}

/// `crawlgate run`, up to the command.
pub fn run(home: &Home, flags: &[&str]) -> Command {
    let mut command = home.command(&[&["run"], flags, &["--"], &TIME_LIMIT].concat());
    command.env("PYTHONDONTWRITEBYTECODE", "1").env("PYTHONUTF8", "1");
    command
}

/// `crawlgate run FLAGS -- scrapy`.
pub fn run_scrapy(home: &Home, flags: &[&str]) -> Command {
    let mut command = run(home, flags);
    command.arg(installed("python/bin/scrapy"));
    command
}

/// `crawlgate run FLAGS` of a script, such as `node/axios.js`. It may end in ` on node20` or ` on shell`,
/// which is Chromium's headless shell.
pub fn run_script(home: &Home, flags: &[&str], script: &str) -> Command {
    let (script, variant) = script.split_once(" on ").unwrap_or((script, ""));
    let (mut command, path) = (run(home, flags), source(script));
    let browser =
        if variant == "shell" { "chromium/chromium-headless-shell" } else { "chromium/chromium" };
    command.env("BROWSER", Path::new("/usr/lib").join(browser));
    let node = installed(if variant == "node20" { "node20/bin/node" } else { "conda/bin/node" });
    match script.split_once('/').unwrap() {
        ("shell", _) => command.arg("sh").arg(path),
        ("python", _) => command.arg(installed("python/bin/python")).arg(path),
        (program @ ("java" | "php" | "perl"), _) => command.arg(program).arg(path),
        ("go", _) => command.arg(installed("go-fetch")),
        ("node", name) => command.arg(node).arg(node_project(home).join(name)),
        _ => panic!("nothing runs {script}"),
    };
    command
}

/// A Node script by itself, with no proxy.
pub fn node(home: &Home, name: &str) -> Command {
    let mut command = Command::new(TIME_LIMIT[0]);
    command
        .args(&TIME_LIMIT[1..])
        .arg(installed("conda/bin/node"))
        .arg(node_project(home).join(name));
    command
}

/// Node looks for packages beside a script, and the checkout has none.
fn node_project(home: &Home) -> PathBuf {
    let project = home.path("node");
    if !project.exists() {
        fs::create_dir(&project).unwrap();
        for file in source("node").read_dir().unwrap().map(Result::unwrap) {
            fs::copy(file.path(), project.join(file.file_name())).unwrap();
        }
        std::os::unix::fs::symlink(installed("node/node_modules"), project.join("node_modules"))
            .unwrap();
    }
    project
}

/// The journal's records of what was sent to the site, once it has them all.
pub fn sent_to(home: &Home, site: &Site) -> Vec<Value> {
    let is_sent = |record: &Value| {
        record["sent_at"].is_string()
            && record["url"].as_str().is_some_and(|url| url.starts_with(&site.url("/")))
    };
    eventually("the journal", || {
        let mut records = home.run(&["log", "--json"]).success().json_lines();
        records.retain(is_sent);
        (records.len() >= site.pages().len()).then_some(records)
    })
}

pub fn sorted_paths(seen: &[Seen]) -> Vec<&str> {
    let mut paths: Vec<_> = seen.iter().map(Seen::path).collect();
    paths.sort();
    paths
}

pub fn html(body: impl AsRef<[u8]>) -> Vec<u8> {
    respond("200 OK\r\nContent-Type: text/html; charset=utf-8", body)
}
