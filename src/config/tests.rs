use std::path::Path;
use std::time::Duration;

use super::*;

fn source(variables: &[(&str, &str)]) -> Result<Source, ConfigError> {
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    Ok(Source {
        file: Some("/team/gate.toml".into()),
        variables: environment::select(variables)?,
        state_dir: Some("/state".into()),
        ..Source::default()
    })
}

fn load(text: &str) -> Result<Settings, ConfigError> {
    source(&[])?.load_text(text)
}

#[test]
fn a_mistake_gets_its_file_line_and_fix() {
    for (text, line, fix) in [
        ("\n[pacing]\ndefault_dealy = '1s'", 3, "did you mean `default_delay`?"),
        ("[pacing]\ndaily_limit = 5", 2, "it belongs under [[crawler]] or under [[site]]."),
        (
            "[[site]]\nhosts = ['a.test']\nrequire_review = true",
            3,
            "it belongs at the top, before any table.",
        ),
        ("[pacing]\ndelay = '1s'", 2, "did you mean `default_delay`?"),
        ("[pacing]\nmax_wait = 30", 2, "write \"30s\""),
        ("[pacing]\nmax_wait = '-3s'", 2, "is not a duration"),
        ("[pacing]\nmax_in_flight = 0", 2, "from 1 up"),
        ("[pacing]\nmax_wait\u{a0}= '3s'", 2, "U+00A0 is not a plain space"),
        ("[pacing]\n\u{a0} max_wait = '3s'", 2, "U+00A0 is not a plain space"),
        ("[pacing]\nmax_wait = '3\u{a0}s'", 2, "U+00A0 is not a plain space"),
        ("[pacing]\nmax_wait\u{200b} = '3s'", 2, "U+200B is not a plain space"),
        ("[pacing]\nmax_wait = 30 # a\u{a0}b", 2, "write \"30s\""),
        ("user_agent = 'a'", 1, "it belongs under [identity]"),
        ("mode = 'Report'", 1, "did you mean `report`?"),
        ("[robots]\n\nttl = '2d'", 3, "\"24h\" at most"),
        ("[clients]\nallow = '10.0.0.0/8'", 2, "in brackets"),
        ("[site]\nhosts = ['a.test']", 1, "double brackets"),
        ("[[site]]\nhosts = [\n'a.test',\n'https://B.test/x']", 4, "\"b.test\""),
        ("[[site]]\nhosts = ['a.test']\n[[site]]\nhosts = ['A.test.']", 3, "earlier [[site]]"),
        ("[[site]]\nhosts = ['a.test']\nhours = '01:00-06:00'", 3, "time zone"),
        ("[[site]]\nhosts = ['a.test']\npass_through = true\ndelay = '1s'", 1, "no effect"),
        (
            "[[site]]\nhosts = ['a']\npermission = { paths = ['/'], by = 'x', reason = 'y' }",
            3,
            "`until`",
        ),
        ("[[crawler]]\nname = 'a'\nupstream = 'de'", 1, "no [[upstream]] is named `de`"),
        ("[[crawler]]\nname = 'a'\npassword_env = 'NO_SUCH_VARIABLE'", 1, "is not set"),
        ("[network]\nallow_private = true", 2, "allow_private takes ranges"),
        ("network.allow_private = []\nclients.allow = true", 2, "put the value in brackets"),
        ("\nlisten = '0.0.0.0:3128'", 2, "open proxy"),
        ("listen = '[::]:3128'\nclients.allow = ['0.0.0.0/1', '128.0.0.0/1']", 1, "open proxy"),
    ] {
        let message = load(text).unwrap_err().to_string();
        assert!(message.starts_with(&format!("/team/gate.toml, line {line}: ")), "{message}");
        assert!(message.contains(fix), "{message}");
    }
}

#[test]
fn secrets_are_in_no_message_and_no_printout() {
    for text in [
        "[[upstream]]\nname = 'a'\nurls = ['ftp://u:hunter2@p']",
        "[[upstream]]\nname = 'a'\nurls = 'http://u:hunter2@p'",
    ] {
        assert!(!load(text).unwrap_err().to_string().contains("hunter2"));
    }
    let text = "[[upstream]]\nname = 'a'\nurls = ['http://u:hunter2@p']\n[[crawler]]\nname = 'a'\npassword = 'hunter2'";
    let settings = load(text).unwrap();
    assert!(!format!("{}{settings:?}", toml::to_string(&settings).unwrap()).contains("hunter2"));
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let mut source = source(&[
        ("CRAWLGATE_LISTEN", "127.0.0.1:2"),
        ("CRAWLGATE_PACING_MAX_WAIT", "7s"),
        ("CRAWLGATE_PACING_MAX_IN_FLIGHT", "9"),
        ("CRAWLGATE_CLIENTS_ALLOW", "10.0.0.0/8, 127.0.0.1"),
        ("CRAWLGATE_SERVICE_HOST", "not a setting"),
    ])
    .unwrap();
    source.listen = Some("127.0.0.1:3".parse().unwrap());
    let text = "listen = '127.0.0.1:1'\npacing = { max_wait = '1s', backoff = '2s' }";
    let settings = source.load_text(text).unwrap();
    assert_eq!(settings.listen.0.port(), 3);
    assert_eq!(settings.pacing.max_wait.0, Duration::from_secs(7));
    assert_eq!(settings.pacing.max_in_flight.get(), 9);
    assert_eq!(settings.pacing.backoff.0, Duration::from_secs(2));
    assert_eq!(settings.clients.allow.unwrap().len(), 2);
}

#[test]
fn a_wrong_variable_is_named() {
    let misspelt = source(&[("CRAWLGATE_PACING_MAXWAIT", "1s")]).unwrap_err().to_string();
    assert!(misspelt.contains("did you mean CRAWLGATE_PACING_MAX_WAIT?"), "{misspelt}");
    let too_long = source(&[("CRAWLGATE_ROBOTS_TTL", "3d")]).unwrap().load_text("").unwrap_err();
    assert!(too_long.to_string().starts_with("CRAWLGATE_ROBOTS_TTL: "));
}

#[test]
fn paths_are_relative_to_the_file() {
    let settings = load("tls.extra_roots = ['roots/a.pem']").unwrap();
    assert_eq!(settings.tls.extra_roots, [Path::new("/team/roots/a.pem")]);
}

#[test]
fn the_most_specific_pattern_decides() {
    let patterns = ["*", "*.Shop.test", "*.eu.shop.test", "de.eu.shop.test.", "Bücher.test"];
    let entries = patterns.map(|it| format!("[[site]]\nhosts = ['{it}']\ndeny = '{it}'\n"));
    let settings = load(&entries.concat()).unwrap();
    let hosts =
        ["shop.test", "a.b.shop.test", "fr.eu.shop.test", "de.eu.shop.test", "xn--bcher-kva.test"];
    assert_eq!(hosts.map(|host| settings.site(host).unwrap().deny.as_deref().unwrap()), patterns);
}

#[test]
fn a_permission_holds_through_its_last_day() {
    let text = "[[site]]\nhosts = ['a']\npermission = { paths = ['/'], by = 'x', reason = 'y', until = 2027-06-30 }";
    let settings = load(text).unwrap();
    let holds = |at: &str| settings.site("a").unwrap().permission_at(at.parse().unwrap()).is_some();
    assert!(holds("2027-06-30T23:59Z") && !holds("2027-07-01T00:00Z"));
}

#[test]
fn the_reference_names_every_key_that_is_accepted() {
    let reference = include_str!("../../config/full.toml");
    let mut tables = vec![String::new()];
    while let Some(table) = tables.pop() {
        let error = toml::from_str::<Settings>(&format!("{table}\nunknown = 1")).unwrap_err();
        // serde lists the keys that it knows in backticks, after the one that it does not.
        let keys: Vec<_> = error.message().split('`').skip(3).step_by(2).collect();
        assert!(!keys.is_empty(), "{error}");
        let section = reference.split_once(&format!("{table}\n")).unwrap().1;
        let section = section.split("\n\n[").next().unwrap();
        for key in keys {
            let headings = [format!("[[{key}]]"), format!("\n[{key}]")];
            match headings.into_iter().find(|it| table.is_empty() && reference.contains(it)) {
                Some(heading) => tables.push(heading),
                None => assert!(section.contains(key), "{key} is not under {table}"),
            }
        }
    }
}
