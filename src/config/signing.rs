//! The settings for Web Bot Auth, and the keys that they name.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Settings;
use super::load::read_text;
use super::validate::{Location, Problem};
use super::values::serde_as_text;
use crate::signing::{DIRECTORY_PATH, Key, Signer};
use crate::target::{Scheme, Target};

#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(untagged, expecting = "expected a file's name in quotes, or a list of them")]
pub enum KeyFiles {
    One(PathBuf),
    Several(Vec<PathBuf>),
}

/// An https origin.
#[derive(Debug, Clone)]
pub struct SignatureAgent(pub String);
serde_as_text!(SignatureAgent);

impl FromStr for SignatureAgent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = Target::parse(text.trim()).ok().filter(|it| it.origin.scheme() == Scheme::Https);
        let url = url.ok_or(
            "write the https origin that publishes your keys, like \"https://acme.example\"",
        )?;
        match url.path_and_query().as_str() {
            "/" | DIRECTORY_PATH => Ok(Self(url.origin.to_string())),
            _ => Err(format!(
                "sites look for the keys at {DIRECTORY_PATH}, so write the origin alone: \"{}\"",
                url.origin
            )),
        }
    }
}

impl std::fmt::Display for SignatureAgent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl KeyFiles {
    pub(super) fn paths(&mut self) -> &mut [PathBuf] {
        match self {
            Self::One(path) => std::slice::from_mut(path),
            Self::Several(paths) => paths,
        }
    }
}

/// Whether text is a private key: as PEM, as its base64 alone, as PEM in base64, or as a JWK.
pub(super) fn is_key(text: &str) -> bool {
    ["PRIVATE KEY", "MC4CAQAw", "MFECAQEw", "LS0tLS1CRUdJ", "\"d\""]
        .iter()
        .any(|it| text.contains(it))
}

fn signer(
    files: Option<KeyFiles>,
    agent: Option<&SignatureAgent>,
) -> Result<Option<Arc<Signer>>, String> {
    let (mut files, agent) = match (files, agent) {
        (None, None) => return Ok(None),
        (Some(files), Some(agent)) => (files, agent.0.clone()),
        (Some(_), None) => {
            return Err(
                "signing_key needs signature_agent too: the https origin that publishes the key"
                    .into(),
            );
        }
        (None, Some(_)) => {
            return Err(
                "signature_agent needs signing_key too: make one with `crawlgate key new`".into()
            );
        }
    };
    let read = |path: &PathBuf| {
        // The message for a missing file would quote it.
        if is_key(&path.to_string_lossy()) {
            return Err("signing_key takes a file's name, and not the key itself".into());
        }
        let text = read_text(path).map_err(|error| format!("signing_key: {error}"))?;
        Key::from_pem(&text).map_err(|why| format!("signing_key: {}: {why}", path.display()))
    };
    let keys: Vec<_> = files.paths().iter().map(read).collect::<Result<_, _>>()?;
    if keys.is_empty() {
        return Err("signing_key needs at least one file".into());
    }
    Ok(Some(Signer { agent, keys }.into()))
}

/// A crawler takes from `[identity]` whichever of the two settings it lacks.
pub(super) fn read_keys(settings: &mut Settings) -> Result<(), Problem> {
    let identity = &mut settings.identity;
    let at = if identity.signing_key.is_some() {
        "identity.signing_key"
    } else {
        "identity.signature_agent"
    };
    let has_crawlers_own = settings.crawlers.iter().any(|it| it.get_ref().signing_key.is_some());
    // An agent alone is fine if it is there for the crawlers that have keys.
    let agent = identity
        .signature_agent
        .as_ref()
        .filter(|_| identity.signing_key.is_some() || !has_crawlers_own);
    identity.signer =
        signer(identity.signing_key.clone(), agent).map_err(|it| Problem(Location::Key(at), it))?;
    for entry in &mut settings.crawlers {
        let problem = Problem::of(entry);
        let crawler = entry.get_mut();
        crawler.signer = match (&crawler.signing_key, &crawler.signature_agent) {
            (None, None) => identity.signer.clone(),
            (files, agent) => signer(
                files.clone().or(identity.signing_key.clone()),
                agent.as_ref().or(identity.signature_agent.as_ref()),
            )
            .map_err(problem)?,
        };
    }
    Ok(())
}

impl Settings {
    /// That of `[identity]` comes first.
    pub fn signers(&self) -> impl Iterator<Item = &Signer> {
        self.identity
            .signer
            .iter()
            .chain(self.crawlers().filter_map(|it| it.signer.as_ref()))
            .map(|it| &**it)
    }
}
