//! Certificates to trust, from the system and from files.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub static SYSTEM: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs().certs;
    if found.is_empty() {
        tracing::warn!(
            "this system has no root certificates, so no https site can be verified: install ca-certificates"
        );
    }
    found
});

pub fn read_pem(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let name = path.display();
    let found = CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .with_context(|| format!("{name} is not valid PEM"))?;
    ensure!(!found.is_empty(), "{name} holds no PEM certificate (-----BEGIN CERTIFICATE-----)");
    Ok(found)
}
