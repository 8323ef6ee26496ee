//! Runs the clients that `tests/clients/run` installed.

use std::path::{Path, PathBuf};
use std::process::Command;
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

/// Ends a client that hangs.
const TIME_LIMIT: [&str; 3] = ["timeout", "--kill-after=10", "300"];

/// A path in the folder that `run` fills.
fn installed(path: &str) -> PathBuf {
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
fn run(home: &Home, flags: &[&str]) -> Command {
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

/// `crawlgate run FLAGS` of a script, such as `node/axios.js`.
pub fn run_script(home: &Home, flags: &[&str], script: &str) -> Command {
    let (mut command, path) = (run(home, flags), source(script));
    match script.split_once('/').unwrap() {
        ("shell", _) => command.arg("sh").arg(path),
        ("python", _) => command.arg(installed("python/bin/python")).arg(path),
        ("java", _) => command.arg("java").arg(path),
        ("go", _) => command
            .arg(installed("conda/bin/go"))
            .arg("run")
            .arg(path)
            .env("GOCACHE", installed("go"))
            .envs([("GOTOOLCHAIN", "local"), ("GOPROXY", "off"), ("CGO_ENABLED", "0")]),
        ("node", name) => {
            command.arg(installed("conda/bin/node")).arg(node_project(home).join(name))
        }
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
