//! A journal that cannot be written.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::running::Run;
use crate::support::*;

/// A file in the folder's place stops root too.
fn block_journal(home: &Home) {
    fs::remove_dir_all(home.path("state/journal")).unwrap();
    home.write("state/journal", "");
}

fn unblock_journal(home: &Home) {
    fs::remove_file(home.path("state/journal")).unwrap();
}

#[test]
fn run_fails_and_the_idle_gate_stays_until_it_can_write() {
    let (home, site) = (Home::new(""), Site::with_robots("http", ""));
    let mut run = Run::start(&home, &[]);
    block_journal(&home);
    assert_eq!(run.client.get(&site.url("/a")).status(), 200);
    run.wait_to_hear("cannot write its journal");
    let ran = run.finish();
    assert!(ran.code == Some(2) && ran.err.contains("1 record only in memory"), "{ran:?}");
    assert_eq!(home.run(&["run", "sh", "-c", "exit 42"]).code, Some(42));
    assert!(home.run(&["status"]).success().err.contains("cannot write its journal"));
    for command in ["log", "report"] {
        assert!(home.run(&[command]).err.contains("1 record only in memory"), "{command}");
    }

    fs::copy(home.path("gate.toml"), home.path("other.toml")).unwrap();
    let gate = home.gate_process();
    let needs_gate = ["sitemap", &site.url("/")];
    for args in [&["run", "--config", "other.toml", "true"][..], &["serve"], &needs_gate] {
        let ran = home.run(args);
        assert!(ran.code == Some(2) && ran.err.contains("cannot write its journal"), "{ran:?}");
    }
    assert_eq!(home.gate_process(), gate);

    unblock_journal(&home);
    home.run(&["run", "true"]).success();
    assert!(home.run(&["log"]).out.contains(&site.url("/a")));
}

#[test]
fn the_next_gate_takes_in_what_a_stopped_one_could_not_write() {
    let (home, site) = (Home::new(""), Site::with_robots("http", "User-agent: *\nDisallow: /x"));
    let run = Run::start(&home, &[]);
    block_journal(&home);
    assert_eq!(["/a", "/x"].map(|path| run.client.get(&site.url(path)).status()), [200, 403]);
    run.end();
    kill_process(Pid::from_raw(home.gate_process().unwrap()).unwrap(), Signal::TERM).unwrap();
    let names_a_folder = || home.run(&["status"]).err.contains("crawlgate-journal-");
    eventually("the saved records", || names_a_folder().then_some(()));

    assert!(home.run(&["log"]).err.contains("crawlgate-journal-"));

    unblock_journal(&home);
    Ran::of(home.command(&["run", "true"]).env_remove("TMPDIR")).success();
    assert_eq!(home.records(2)[1]["url"], site.url("/x"));
    assert!(!names_a_folder());
}

#[test]
fn a_gate_that_is_told_to_stop_prints_each_unwritten_record_once_and_fails() {
    const REQUESTS: usize = 60;
    let (home, site) = (Home::new(""), Site::with_robots("http", ""));
    // Room for the CA's files and the database, and for about two thirds of the records.
    let gate = Gate::spawn(&home, home.shell(r#"ulimit -f 2400; exec "$0" serve"#));
    for number in 0..REQUESTS {
        gate.get(&site.url(&format!("/{number}/{}", "a".repeat(30_000))));
    }
    assert_eq!(gate.stop().code(), Some(2));
    let log = fs::read_to_string(home.path("serve.log")).unwrap();
    let printed = log.lines().filter(|line| line.starts_with(r#"{"time":"#)).count();
    let written = home.run(&["log", "--json"]).json_lines().len();
    assert!(printed > 0 && written > 0 && printed + written == REQUESTS, "{printed} + {written}");
    let _next = home.serve();
    home.records(REQUESTS);
}

#[test]
fn a_run_at_a_teams_gate_fails_too() {
    let (gate, teammate) = (Gate::start("site = [{ hosts = ['*'], deny = 'no' }]"), Home::new(""));
    let run = Run::start(&teammate, &["--gate", &gate.join_url(&[])]);
    block_journal(&gate.home);
    assert_eq!(run.client.get("http://site.test:80/").status(), 403);
    let ran = run.finish();
    assert!(ran.code == Some(2) && ran.err.contains("cannot write its journal"), "{ran:?}");
}
