//! An Ed25519 key, and one signature with it.

use std::fmt::{self, Write};

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;

/// Cloudflare's size.
const NONCE_BYTES: usize = 64;

pub struct Key {
    pair: Ed25519KeyPair,
    /// The public key, as a JWK has it.
    pub(super) x: String,
    /// Its RFC 7638 thumbprint.
    pub id: String,
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)
    }
}

/// What one signature covers, and for how long.
pub(super) struct Coverage<'a> {
    pub label: &'a str,
    /// Each component's identifier, and its value.
    pub components: &'a [(&'a str, &'a str)],
    pub tag: &'a str,
    /// In seconds since the epoch.
    pub created: i64,
    pub expires: i64,
}

impl Key {
    /// A new key, as PKCS#8 of version 1, which other tools can read too.
    pub fn generate_pem() -> Result<String, aws_lc_rs::error::Unspecified> {
        let der = BASE64_STANDARD.encode(Ed25519KeyPair::generate()?.to_pkcs8v1()?);
        Ok(format!("-----BEGIN PRIVATE KEY-----\n{der}\n-----END PRIVATE KEY-----\n"))
    }

    /// An error never quotes the text.
    pub fn from_pem(text: &str) -> Result<Self, &'static str> {
        let lines: Vec<_> = text.lines().map(str::trim).collect();
        if text.matches("PRIVATE KEY-----").count() > 2 {
            return Err(
                "it holds more than one key: give each a file of its own, and list the files",
            );
        }
        let der = PrivatePkcs8KeyDer::from_pem_slice(lines.join("\n").as_bytes()).map_err(|_| match () {
            () if text.contains("ENCRYPTED") => "it is encrypted: remove its passphrase with `openssl pkey`",
            () if text.contains("OPENSSH") => "it is an OpenSSH key, and PKCS#8 is needed: make one with `crawlgate key new`",
            () if text.contains("PUBLIC KEY") => "it is a public key, and the private one is needed",
            () => "it is not an Ed25519 private key in PKCS#8 PEM: make one with `crawlgate key new`",
        })?;
        let pair = Ed25519KeyPair::from_pkcs8(der.secret_pkcs8_der())
            .map_err(|_| "it is not an Ed25519 key: make one with `crawlgate key new`")?;
        let x = BASE64_URL_SAFE_NO_PAD.encode(pair.public_key());
        let members = format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{x}"}}"#);
        Ok(Self { pair, x, id: BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, members.as_bytes())) })
    }

    /// The members of `Signature-Input` and of `Signature` (RFC 9421 2.5 and 4).
    pub(super) fn sign(
        &self,
        Coverage { label, components, tag, created, expires }: Coverage,
    ) -> [String; 2] {
        let mut nonce = [0; NONCE_BYTES];
        aws_lc_rs::rand::fill(&mut nonce).expect("TLS needs randomness too");
        let (mut input, mut base) = (String::with_capacity(320), String::with_capacity(512));
        input.extend([label, "=("]);
        for (at, (name, value)) in components.iter().enumerate() {
            input.extend([if at > 0 { " " } else { "" }, name]);
            base.extend([name, ": ", value, "\n"]);
        }
        _ = write!(
            input,
            r#");created={created};keyid="{}";alg="ed25519";expires={expires};nonce=""#,
            self.id
        );
        BASE64_STANDARD.encode_string(nonce, &mut input);
        input.extend([r#"";tag=""#, tag, "\""]);
        base.extend([r#""@signature-params": "#, &input[label.len() + 1..]]);
        let signature = BASE64_STANDARD.encode(self.pair.sign(base.as_bytes()));
        [input, [label, "=:", &signature, ":"].concat()]
    }
}
