//! The files in deploy/ fit the gate as it is now. deploy/check gives them to their own tools.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Gate, Home, Ran};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("crawlgate_"))
        .collect()
}

fn settings_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| if path.is_dir() { settings_files(&path) } else { vec![path] })
        .filter(|path| path.extension().is_some_and(|it| it == "toml"))
        .collect()
}

/// Runs make-secrets, and puts what it made where a pod has it, seen from `settings/`.
fn mount_secrets(home: &Home) {
    let script = home.write("make-secrets", read("deploy/kubernetes/make-secrets"));
    let programs = Path::new(env!("CARGO_BIN_EXE_crawlgate")).parent().unwrap();
    let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    Ran::of(bash.arg(script).env_clear().env("PATH", path).env("HOME", home.path(""))).success();
    fs::create_dir(home.path("ca")).unwrap();
    for (made, mounted) in [("secrets/ca.pem", "ca/tls.crt"), ("secrets/ca-key.pem", "ca/tls.key")]
    {
        fs::copy(home.path(made), home.path(mounted)).unwrap();
    }
}

/// `config --check`, with the address that the image listens on.
fn check_as_in_the_image(home: &Home, variables: &[(&str, &str)]) -> Ran {
    let dockerfile = read("Dockerfile");
    let listen = dockerfile.split_whitespace().find_map(|it| it.strip_prefix("CRAWLGATE_LISTEN="));
    let mut command = home.command(&["config", "--check"]);
    command.env_remove("CRAWLGATE_CONFIG").env("CRAWLGATE_LISTEN", listen.unwrap());
    Ran::of(command.envs(variables.iter().copied()))
}

#[test]
fn the_alerts_and_the_dashboard_name_only_metrics_that_exist() {
    let gate = Gate::start("site = [{ hosts = ['site.test'], deny = 'closed' }]");
    // Requests have no sample until there has been one.
    gate.get("http://site.test/");
    gate.home.records(1);
    let metrics = gate.admin("GET /metrics", "").text();
    let samples = metrics.lines().filter(|line| !line.starts_with('#'));
    let served: BTreeSet<_> = samples.flat_map(metric_names).collect();
    for file in ["alerts.yaml", "dashboard.json"] {
        let text = read(&format!("deploy/monitoring/{file}"));
        let named = metric_names(&text);
        assert!(!named.is_empty(), "{file} names no metric");
        let missing: Vec<_> = named.difference(&served).collect();
        assert!(missing.is_empty(), "{file} names {missing:?}");
    }
}

#[test]
fn every_settings_file_loads() {
    let home = Home::new("");
    mount_secrets(&home);
    fs::create_dir(home.path("settings")).unwrap();
    let files = settings_files(&in_repository("deploy"));
    assert!(files.len() >= 3, "{files:?}");
    for file in files {
        let copy = home.write("settings/gate.toml", fs::read(&file).unwrap());
        let config = ("CRAWLGATE_CONFIG", copy.to_str().unwrap());
        let ran = if file.starts_with(in_repository("deploy/systemd")) {
            Ran::of(home.command(&["config", "--check"]).envs([config]))
        } else {
            check_as_in_the_image(&home, &[config, ("ADMIN_TOKEN", "a"), ("CRAWLER_PASSWORD", "b")])
        };
        assert_eq!(ran.code, Some(0), "{}: {}", file.display(), ran.err);
    }
}

#[test]
fn the_image_needs_the_documented_variables_and_no_more() {
    let (home, page) = (Home::new(""), read("docs/deploy.md"));
    assert!(check_as_in_the_image(&home, &[]).err.contains("open proxy"));
    let flags = page.split(" -e ").skip(1);
    let variables: Vec<_> =
        flags.filter_map(|rest| rest.split_whitespace().next()?.split_once('=')).collect();
    check_as_in_the_image(&home, &variables).success();
}

#[test]
fn the_image_is_given_every_file_that_the_program_includes() {
    let mut grep = Command::new("grep");
    grep.args(["-rhoE", r#"include_(str|bytes)!\("\.\./\.\./[^"]+"#]).arg(in_repository("src"));
    let (dockerfile, unignored) = (read("Dockerfile"), read(".dockerignore"));
    for line in Ran::of(&mut grep).success().out.lines() {
        let path = line.rsplit("../").next().unwrap();
        let covers = |given: &str| Path::new(path).starts_with(given);
        let mut copied =
            dockerfile.lines().filter_map(|it| it.strip_prefix("COPY ")?.split(' ').next());
        assert!(copied.any(covers), "{path} is not in the Dockerfile");
        let mut unignored = unignored.lines().filter_map(|it| it.strip_prefix('!'));
        assert!(unignored.any(covers), "{path} is not in .dockerignore");
    }
}
