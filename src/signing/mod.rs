//! Web Bot Auth: HTTP message signatures (RFC 9421) that let a site tell who is crawling. It does no I/O.

mod directory;
mod key;
mod request;

use serde::{Deserialize, Serialize};

pub use directory::{DIRECTORY_PATH, Directory};
pub use key::Key;
pub use request::{has_bot_signature, is_signature_field};

/// The two forms conflict, so a site gets one or the other.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    #[default]
    Cloudflare,
    Ietf,
    Off,
}

#[derive(Debug)]
pub struct Signer {
    /// The https origin at which the directory is published.
    pub agent: String,
    /// The first signs requests. The others are only published.
    pub keys: Vec<Key>,
}

impl Signer {
    pub fn key_id(&self) -> &str {
        &self.keys[0].id
    }
}
