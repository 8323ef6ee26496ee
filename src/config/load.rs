//! Puts the file, the variables and the flags together, in that order.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use etcetera::BaseStrategy;
use serde::{Deserialize, Serialize};

use super::validate::{self, Location, Problem};
use super::{Cluster, Crawler, Listen, Purposes, Run, Settings, environment, signing};
use crate::util::text::{nearest, printable, shell_word};

/// Where a setting is wrong, and the likely fix. It never quotes the line, which may hold a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub(super) fn at(location: impl Display, message: impl Display) -> Self {
        Self(printable(&format!("{location}: {message}")).into_owned())
    }
}

/// The inputs of the settings, kept for reloads.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Source {
    pub file: Option<PathBuf>,
    pub variables: environment::Variables,
    pub listen: Option<Listen>,
    pub state_dir: Option<PathBuf>,
    pub allow_private: bool,
    /// What relative paths in the variables start from. Empty for the current directory.
    #[serde(skip)]
    pub working_dir: PathBuf,
}

impl Source {
    /// This process's variables, and the file named or else the platform's, if that exists.
    pub fn discover(file: Option<PathBuf>) -> Result<Self, ConfigError> {
        let usual = || Some(platform().ok()?.config_dir().join("crawlgate/config.toml"));
        let file = file.or_else(|| usual().filter(|path| path.exists()));
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Ok(Self {
            file: file.map(|path| absolute(&path, Path::new(""))),
            variables: environment::select(variables)?,
            ..Self::default()
        })
    }

    /// Whether both make the same policy. Where a gate listens and keeps its state is not policy.
    pub fn same_policy(&self, other: &Self) -> bool {
        let real_path = |source: &Self| source.file.as_ref().map(|path| path.canonicalize().ok());
        real_path(self) == real_path(other) && self.policy_variables().eq(other.policy_variables())
    }

    pub fn is_default(&self) -> bool {
        self.same_policy(&Self::default())
    }

    /// What another command needs in order to find the gate that has this source and `state_dir`.
    pub fn flags(&self, state_dir: &Path) -> String {
        let flag = |name, path: &Path| format!(" --{name} {}", shell_word(&path.to_string_lossy()));
        // Naming the file without the same variables would ask for other settings.
        let file = self.file.as_ref().filter(|_| self.policy_variables().next().is_none());
        let by_file = Self { file: file.cloned(), ..Self::default() }.state_dir();
        let state =
            (by_file.ok().as_deref() != Some(state_dir)).then(|| flag("state-dir", state_dir));
        file.map(|it| flag("config", it)).into_iter().chain(state).collect()
    }

    fn policy_variables(&self) -> impl Iterator<Item = (&String, &String)> {
        let others = ["CRAWLGATE_LISTEN", "CRAWLGATE_STATE_DIR", "CRAWLGATE_ADMIN_"];
        self.variables.iter().filter(move |(name, _)| !others.iter().any(|it| name.starts_with(it)))
    }

    pub fn load(&self) -> Result<Settings, ConfigError> {
        self.load_text(&self.text()?)
    }

    pub(crate) fn load_text(&self, text: &str) -> Result<Settings, ConfigError> {
        let mut settings = self.layered(text)?;
        let locate = |problem| self.locate(text, problem);
        read_secrets(&mut settings).map_err(locate)?;
        signing::read_keys(&mut settings).map_err(locate)?;
        validate::check_and_index(&mut settings).map_err(locate)?;
        Ok(settings)
    }

    /// For commands that only read what a gate wrote, and so need none of its secrets.
    pub fn state_dir(&self) -> Result<PathBuf, ConfigError> {
        self.state_dir.clone().map_or_else(|| Ok(self.layered(&self.text()?)?.state_dir), Ok)
    }

    /// The purposes of `[identity]` and of the named crawler. This reads no secrets.
    pub fn purposes(&self, crawler: Option<&str>) -> Result<Purposes, ConfigError> {
        let settings = self.layered(&self.text()?)?;
        let named = settings.crawlers().filter(|it| Some(it.name.as_str()) == crawler);
        let own = named.flat_map(|it| it.purposes.iter().flatten());
        Ok(own.chain(&settings.identity.purposes).copied().collect())
    }

    /// The `[run]` table. This reads no secrets.
    pub fn run(&self) -> Result<Run, ConfigError> {
        Ok(self.layered(&self.text()?)?.run)
    }

    fn text(&self) -> Result<String, ConfigError> {
        let text = self.file.as_deref().map_or(Ok(String::new()), read_text);
        text.map_err(|error| ConfigError::at("cannot read the settings", error))
    }

    fn layered(&self, text: &str) -> Result<Settings, ConfigError> {
        let mut settings: Settings = toml::from_str(text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let offset = span.start;
            let is_about = |key| offset_of(text, key) == Some(offset);
            let message =
                odd_space(text, span).unwrap_or_else(|| with_likely_fix(error.message(), is_about));
            self.locate(text, Problem(Location::Offset(offset), message))
        })?;
        let folder = self.file.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        anchor_paths(&mut settings, folder);
        environment::apply(&self.variables, &mut settings)?;
        settings.listen = self.listen.unwrap_or(settings.listen);
        settings.allow_all_private = self.allow_private;
        if let Some(state_dir) = &self.state_dir {
            settings.state_dir.clone_from(state_dir);
        } else if settings.state_dir.as_os_str().is_empty() {
            let platform = platform()?;
            settings.state_dir =
                platform.state_dir().unwrap_or(platform.data_dir()).join("crawlgate");
        }
        settings.named_files = anchor_paths(&mut settings, &self.working_dir);
        Ok(settings)
    }

    fn locate(&self, text: &str, Problem(location, message): Problem) -> ConfigError {
        let offset = match location {
            Location::Offset(offset) => Some(offset),
            Location::Key("listen") if self.listen.is_some() => {
                return ConfigError::at("--listen", message);
            }
            Location::Key(key) => {
                let variable = format!("CRAWLGATE_{}", key.replace('.', "_").to_uppercase());
                if self.variables.contains_key(&variable) {
                    return ConfigError::at(variable, message);
                }
                offset_of(text, key)
            }
        };
        let file = self.file.as_deref().unwrap_or(Path::new("settings")).display();
        let before = offset.and_then(|offset| text.get(..offset));
        let line = before.map(|it| format!(", line {}", it.split('\n').count()));
        ConfigError::at(format!("{file}{}", line.unwrap_or_default()), message)
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => write!(f, "{}", file.display())?,
            None => f.write_str("the default settings")?,
        }
        self.policy_variables().try_for_each(|(name, value)| {
            let is_secret =
                name.ends_with("_URL") || name.ends_with("_PASSWORD") || signing::is_key(value);
            write!(f, " with {name}={}", if is_secret { "***" } else { value })
        })
    }
}

fn platform() -> Result<impl BaseStrategy, ConfigError> {
    etcetera::choose_base_strategy().map_err(|_| {
        ConfigError::at("no home directory", "name a state directory with --state-dir")
    })
}

pub(super) fn read_text(path: &Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn absolute(path: &Path, folder: &Path) -> PathBuf {
    let in_home =
        path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let path = in_home.unwrap_or_else(|| folder.join(path));
    std::path::absolute(&path).unwrap_or(path)
}

/// Makes every path absolute, and returns those of files.
fn anchor_paths(settings: &mut Settings, folder: &Path) -> Vec<PathBuf> {
    if !settings.state_dir.as_os_str().is_empty() {
        settings.state_dir = absolute(&settings.state_dir, folder);
    }
    let Settings { tls, cluster, admin, identity, .. } = settings;
    let of_crawlers = settings.crawlers.iter_mut().map(|it| it.get_mut()).flat_map(
        |Crawler { password_file, signing_key, .. }| {
            signing_key.iter_mut().flat_map(|it| it.paths()).chain(password_file)
        },
    );
    let files = (tls.extra_roots.iter_mut().chain(&mut tls.ca_cert).chain(&mut tls.ca_key))
        .chain(&mut admin.token_file)
        .chain(&mut cluster.url_file)
        .chain(&mut cluster.sentinel_password_file)
        .chain(&mut cluster.trust)
        .chain(settings.sites.iter_mut().flat_map(|site| &mut site.get_mut().trust))
        .chain(identity.signing_key.iter_mut().flat_map(|it| it.paths()))
        .chain(of_crawlers)
        .chain(settings.upstreams.iter_mut().flat_map(|it| &mut it.get_mut().urls_file));
    let anchor = |path: &mut PathBuf| {
        *path = absolute(path, folder);
        path.clone()
    };
    files.map(anchor).collect()
}

fn read_secrets(settings: &mut Settings) -> Result<(), Problem> {
    let Cluster { url, url_file, url_env, .. } = &mut settings.cluster;
    let problem = |message| Problem(Location::Key("cluster"), message);
    read_password("url", url, url_file, url_env).map_err(problem)?;
    let Cluster {
        sentinel_password, sentinel_password_file: file, sentinel_password_env: env, ..
    } = &mut settings.cluster;
    read_password("sentinel_password", sentinel_password, file, env).map_err(problem)?;
    let admin = &mut settings.admin;
    read_password("token", &mut admin.token, &admin.token_file, &admin.token_env)
        .map_err(|it| Problem(Location::Key("admin"), it))?;
    for entry in &mut settings.crawlers {
        let problem = Problem::of(entry);
        let Crawler { password, password_file, password_env, .. } = entry.get_mut();
        read_password("password", password, password_file, password_env).map_err(problem)?;
    }
    for entry in &mut settings.upstreams {
        let problem = Problem::of(entry);
        let upstream = entry.get_mut();
        let text =
            secret("urls", !upstream.urls.is_empty(), &upstream.urls_file, &upstream.urls_env);
        for (line, number) in text.map_err(&problem)?.unwrap_or_default().lines().zip(1..) {
            for url in line.split_whitespace().take_while(|word| !word.starts_with('#')) {
                let wrong = |error| problem(format!("line {number} of its list of URLs: {error}"));
                upstream.urls.push(url.parse().map_err(wrong)?);
            }
        }
    }
    Ok(())
}

fn read_password<T: FromStr<Err = &'static str>>(
    key: &str,
    password: &mut Option<T>,
    file: &Option<PathBuf>,
    variable: &Option<String>,
) -> Result<(), String> {
    if let Some(text) = secret(key, password.is_some(), file, variable)? {
        *password = Some(text.trim_end_matches(['\r', '\n']).parse()?);
    }
    Ok(())
}

/// The text of a secret that is kept outside the settings file.
fn secret(
    key: &str,
    inline: bool,
    file: &Option<PathBuf>,
    variable: &Option<String>,
) -> Result<Option<String>, String> {
    match (inline, file, variable) {
        (_, None, None) => Ok(None),
        (false, Some(path), None) => {
            read_text(path).map(Some).map_err(|error| format!("{key}_file: {error}"))
        }
        (false, None, Some(name)) => std::env::var(name)
            .map(Some)
            .map_err(|_| format!("{key}_env names {name}, which is not set")),
        _ => Err(format!("give only one of {key}, {key}_file and {key}_env")),
    }
}

fn offset_of(text: &str, dotted_key: &str) -> Option<usize> {
    let document = toml::de::DeTable::parse(text).ok()?;
    let mut keys = dotted_key.split('.');
    let first = document.get_ref().get(keys.next()?)?;
    Some(keys.try_fold(first, |value, key| value.get_ref().get(key))?.span().start)
}

/// Text pasted from a page often has no-break spaces, which look right and are not TOML.
fn odd_space(text: &str, span: std::ops::Range<usize>) -> Option<String> {
    let line = text.lines().nth(text.get(..span.start)?.matches('\n').count())?;
    let before_text = line.split(['"', '\'', '#']).next()?;
    let refused_text = text.get(span).filter(|it| it.starts_with(['"', '\''])).unwrap_or_default();
    let is_odd = |it: &char| it.is_whitespace() && !it.is_ascii() || *it == '\u{200b}';
    let space = before_text.chars().chain(refused_text.chars()).find(is_odd)?;
    Some(format!("U+{:04X} is not a plain space: type the line's spaces again", u32::from(space)))
}

/// Where a key is known, by the reference's own lines. As in "under [pacing]".
fn tables_with(key: &str) -> Vec<String> {
    let mut place = String::from("at the top, before any table");
    let mut places = Vec::new();
    for line in
        include_str!("../../config/full.toml").lines().map(|it| it.trim_start_matches("#> "))
    {
        if line.starts_with('[') {
            place = format!("under {line}");
        } else if line.split_once(" = ").is_some_and(|(name, _)| name == key)
            && !places.contains(&place)
        {
            places.push(place.clone());
        }
    }
    places
}

/// Adds a likely fix to a message from serde or toml. `is_about` says whether it concerns a given key.
fn with_likely_fix(message: &str, is_about: impl Fn(&'static str) -> bool) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let unknown = [("unknown field", "key"), ("unknown variant", "value")];
    if let Some((_, kind)) = unknown.iter().find(|(start, _)| message.starts_with(start))
        && let Some(word) = quoted.next()
    {
        let known: Vec<_> = quoted.collect();
        let tables = if *kind == "key" { tables_with(word) } else { Vec::new() };
        let guess = match nearest(word, known.iter().copied()) {
            Some(near) if tables.is_empty() || near.ends_with(&format!("_{word}")) => {
                format!(": did you mean `{near}`?")
            }
            _ if !tables.is_empty() => format!(": it belongs {}.", tables.join(" or ")),
            _ => ".".into(),
        };
        return format!("unknown {kind} `{word}`{guess} Known here: {}", known.join(", "));
    }
    let fix = if message.ends_with("map, expected a sequence") {
        "an entry of this kind starts with double brackets, like [[site]]"
    } else if message.contains("boolean") && is_about("network.allow_private") {
        return "expected a list, not true or false. allow_private takes ranges, like [\"127.0.0.0/8\"]".into();
    } else if message.ends_with("expected a sequence") {
        return "expected a list: put the value in brackets, like [\"a\", \"b\"]".into();
    } else if message.ends_with("expected a boolean") {
        "write true or false, without quotes"
    } else if message.ends_with("expected a nonzero u32") {
        return "expected a whole number from 1 up, without quotes".into();
    } else if message.ends_with("expected f64") {
        return "expected a number, without quotes".into();
    } else if message.ends_with("expected a string") {
        "write text in quotes"
    } else {
        return message.into();
    };
    format!("{message}: {fix}")
}
