//! Spans and debug events.

use serde_json::Value;

use crate::pacing::HOURLY;
use crate::running::Run;
use crate::support::*;

#[test]
fn a_stuck_request_says_why_under_the_id_of_its_record_and_with_no_secret() {
    let (home, site) = (Home::new(""), Site::with_robots("https", HOURLY));
    let mut command = home.command(&["serve", "--log-format", "json"]);
    command.env("RUST_LOG", "trace");
    let gate = Gate::spawn(&home, command);
    gate.get(&site.url("/a"));
    let waiter = gate.client().start("GET", &site.url("/b?token=hunter2")).unwrap();
    let log = gate.wait_for_log("queued for a slot");
    let line = log.lines().find(|it| it.contains("queued for a slot")).unwrap();
    let event: Value = serde_json::from_str(line).unwrap();
    assert_eq!(event["span"]["url"], site.url("/b?token=***"));
    assert_eq!(
        (&event["spans"][0]["name"], &event["delay"]),
        (&"connection".into(), &"3600s".into())
    );

    drop(waiter);
    assert_eq!(home.records(2)[1]["id"], event["span"]["id"]);
    assert!(
        home.run(&["log", event["span"]["id"].as_str().unwrap()])
            .success()
            .out
            .contains("abandoned")
    );
    assert!(!gate.log().contains("hunter2"));
}

#[test]
fn a_verbose_run_turns_debug_events_on_for_as_long_as_it_lasts() {
    let (gate, site) = (Gate::start(""), Site::with_robots("http", ""));
    gate.get(&site.url("/before"));
    let run = Run::start(&gate.home, &["-v"]);
    run.client.get(&site.url("/during"));
    assert!(run.end().contains("is logged to the stderr of process"));
    assert!(!gate.wait_for_log("/during").contains("/before"));
    // A flag after the command's name is the command's own.
    assert_eq!(gate.home.run(&["run", "echo", "-v"]).out, "-v\n");
    gate.get(&site.url("/after"));
    let home = gate.home.clone();
    gate.stop();
    assert!(!std::fs::read_to_string(home.path("serve.log")).unwrap().contains("/after"));
}
