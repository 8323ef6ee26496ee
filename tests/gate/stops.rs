//! What commands do when their gate stops, dies or hangs.

use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::running::Run;
use crate::support::*;

#[test]
fn sigterm_lets_a_runs_download_finish() {
    let site = Site::start("127.0.0.1:0", None, |seen, wire| {
        wire.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\na");
        if seen.path() == "/slow" {
            // Longer than the stragglers of a run that has ended are given.
            sleep(Duration::from_secs(5));
        }
        wire.send("b");
        true
    });
    let home = Home::new("");
    let run = Run::start(&home, &[]);
    let mut download = run.client.start("GET", &site.url("/slow")).unwrap();
    download.read_head().unwrap();
    kill_process(Pid::from_raw(home.gate_process().unwrap()).unwrap(), Signal::TERM).unwrap();
    assert_eq!(download.read_exactly(2).unwrap(), b"ab");
    assert!(run.end().contains("the gate has stopped"));
}

#[test]
fn a_run_whose_gate_died_fails() {
    let (gate, teammate) = (Gate::start(""), Home::new(""));
    let runs =
        [Run::start(&gate.home, &[]), Run::start(&teammate, &["--gate", &gate.join_url(&[])])];
    drop(gate);
    for ran in runs.map(Run::finish) {
        assert!(ran.code == Some(2) && ran.err.contains("the gate"), "{ran:?}");
    }
}

#[test]
fn every_command_names_a_gate_that_does_not_answer() {
    let gate = Gate::start("");
    let site = Site::with_pages("http", |_| {
        sleep(PATIENCE);
        ok("")
    });
    let start = |line: &str| {
        let mut command = gate.home.command(&line.split(' ').collect::<Vec<_>>());
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut run = Run::start(&gate.home, &[]);
    let mut commands: Vec<Child> = vec![start(&format!("sitemap {}", site.url("/")))];
    eventually("a fetch of the sitemap", || site.pages().pop());
    gate.signal(Signal::STOP);

    let lines = [
        "run true",
        "status",
        "check http://site.test/",
        "env",
        "ca",
        "serve",
        "cache",
        "resume site.test",
    ];
    commands.extend(lines.map(start));
    let complaint = format!("(process {}) does not answer", gate.process.id());
    for mut command in commands {
        eventually("the command to give up", || command.try_wait().unwrap());
        let ended = command.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&ended.stderr);
        assert!(ended.status.code() == Some(2) && said.contains(&complaint), "{ended:?}");
    }
    run.wait_to_hear(&complaint);
    let ran = run.finish();
    assert!(ran.code == Some(2) && ran.err.contains(&complaint), "{ran:?}");
}

#[test]
fn a_check_may_take_longer_than_a_gate_may_be_silent() {
    let site = Site::answering("http", |_| {
        sleep(Duration::from_secs(7));
        ok("")
    });
    Home::new("robots.timeout = '60s'").run(&["check", &site.url("/")]).success();
}
