//! The public keys, as sites fetch them.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::Signer;
use super::key::Coverage;

pub const DIRECTORY_PATH: &str = "/.well-known/http-message-signatures-directory";
const MEDIA_TYPE: &str = "application/http-message-signatures-directory+json";
const TAG: &str = "http-message-signatures-directory";

/// A response, signed with each key that it lists.
pub struct Directory {
    pub headers: [(&'static str, String); 4],
    pub body: String,
}

impl Directory {
    /// Of the keys of every signer that names `agent`.
    pub fn new<'a>(
        agent: &str,
        signers: impl Iterator<Item = &'a Signer>,
        now: Timestamp,
        valid_for: Duration,
    ) -> Self {
        let mut ids = BTreeSet::new();
        let keys = signers.filter(|it| it.agent == agent).flat_map(|it| &it.keys);
        let keys: Vec<_> = keys.filter(|it| ids.insert(&it.id)).collect();
        let components = &[(r#""@authority";req"#, agent.trim_start_matches("https://"))];
        let created = now.as_second();
        let expires = created.saturating_add_unsigned(valid_for.as_secs());
        let signed = keys.iter().zip(1..).map(|(key, number)| {
            key.sign(Coverage {
                label: &format!("sig{number}"),
                components,
                tag: TAG,
                created,
                expires,
            })
        });
        let (inputs, signatures): (Vec<_>, Vec<_>) = signed.map(Into::into).unzip();
        let jwks = keys.iter().map(
            |it| json!({"kty": "OKP", "crv": "Ed25519", "kid": it.id, "x": it.x, "use": "sig"}),
        );
        Self {
            headers: [
                ("Content-Type", MEDIA_TYPE.into()),
                ("Cache-Control", "max-age=3600".into()),
                ("Signature-Input", inputs.join(", ")),
                ("Signature", signatures.join(", ")),
            ],
            body: json!({"keys": jwks.collect::<Vec<_>>()}).to_string(),
        }
    }
}
