//! The files from which clients learn to trust the CA.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::*;
use rustls::pki_types::CertificateDer;

use super::authority::public_key_hash;
use super::roots::{SYSTEM, read_certificates};
use crate::store::write_atomically;

pub struct ClientFiles {
    /// The CA alone.
    pub ca: PathBuf,
    /// The CA and the system's roots, since most clients replace their roots with the file given.
    pub bundle: PathBuf,
    pub java_store: PathBuf,
    pub wgetrc: PathBuf,
    /// Alone in its folder, as is the next.
    pub php_ini: PathBuf,
    pub python_hook: PathBuf,
    pub node_hook: PathBuf,
}

impl ClientFiles {
    pub fn in_folder(folder: &Path) -> Self {
        let path = |name| folder.join("clients").join(name);
        Self {
            ca: path("ca.pem"),
            bundle: path("bundle.pem"),
            java_store: path("bundle.jks"),
            wgetrc: path("wgetrc"),
            php_ini: path("php/crawlgate.ini"),
            python_hook: path("python/sitecustomize.py"),
            node_hook: path("chromium.cjs"),
        }
    }

    pub fn write(&self, ca: &[CertificateDer<'static>], extra_roots: &[PathBuf]) -> Result<()> {
        let mut all = ca.to_vec();
        for path in extra_roots {
            all.extend(read_certificates(path)?);
        }
        all.extend(SYSTEM.iter().filter(|root| !ca.contains(root)).cloned());
        let bundle = self.bundle.display();
        // wget reads this in place of the system's file, and then reads the user's own.
        let system = std::fs::read("/etc/wgetrc").unwrap_or_default();
        let wgetrc = [system, format!("\nca_certificate = {bundle}\n").into()].concat();
        let php_ini =
            "curl.cainfo = ${CRAWLGATE_CA_BUNDLE}\nopenssl.cafile = ${CRAWLGATE_CA_BUNDLE}\n";
        for (path, content) in [
            (&self.bundle, Self::pem(&all).into_bytes()),
            (&self.java_store, java_key_store(&all)),
            (&self.wgetrc, wgetrc),
            (&self.php_ini, php_ini.into()),
            (&self.python_hook, include_bytes!("../../templates/clients/sitecustomize.py").into()),
            (&self.node_hook, include_bytes!("../../templates/clients/chromium.cjs").into()),
            (&self.ca, Self::pem(ca).into_bytes()),
        ] {
            let made = path.parent().map_or(Ok(()), std::fs::create_dir_all);
            made.and_then(|()| write_atomically(path, &content, 0o644))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    pub fn public_key_hash(&self) -> Result<String> {
        public_key_hash(&read_certificates(&self.ca)?[0])
    }

    pub fn pem(certificates: &[CertificateDer]) -> String {
        let block = |certificate: &CertificateDer| {
            let line = |chunk| BASE64_STANDARD.encode(chunk) + "\n";
            let lines: String = certificate.chunks(48).map(line).collect();
            format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
        };
        certificates.iter().map(block).collect()
    }
}

/// A JKS file of trusted certificates, with Java's customary password.
fn java_key_store(certificates: &[CertificateDer]) -> Vec<u8> {
    const MAGIC: u32 = 0xFEED_FEED;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    const CREATED_AT: u64 = 0;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (number, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("root-{number}")));
        store.extend(CREATED_AT.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend_from_slice(certificate);
    }
    // The format's checksum covers the password in UTF-16, a fixed phrase, and the entries.
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let checksum =
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, &b"Mighty Aphrodite"[..], &store].concat());
    [&store, checksum.as_ref()].concat()
}
