//! The gate's CA toward clients, and its trust toward sites.

mod authority;
mod cert_cache;
mod client_files;
mod intermediates;
mod legacy;
mod origins;
mod roots;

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
