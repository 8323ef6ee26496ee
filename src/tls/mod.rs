//! The gate's CA toward clients, and its trust toward sites.

mod authority;
mod cert_cache;
mod client_files;
mod intermediates;
mod legacy;
mod origins;
mod roots;

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::aws_lc_rs::kx_group::{SECP256R1, SECP384R1, X25519, X25519MLKEM768};

pub use authority::{Authority, fingerprint};
pub use cert_cache::CertCache;
pub use client_files::ClientFiles;
pub use intermediates::{MAX_MISSING, MissingIssuer};
pub use origins::OriginTls;
pub use roots::read_certificates;

pub fn sha256_hex(bytes: &[u8]) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    crate::util::text::hex(digest.as_ref())
}

/// rustls's defaults, but with key exchanges in a browser's order. rustls puts P-384 before X25519,
/// which costs both the gate and the site several times as much.
fn provider() -> Arc<CryptoProvider> {
    let kx_groups = vec![X25519MLKEM768, X25519, SECP256R1, SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..default_provider() })
}
