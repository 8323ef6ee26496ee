//! The intermediate certificates that sites leave out, as fetched from their issuers.
//!
//! None is trusted for being here. Each only helps to find a path to a trusted root.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::Expiry;
use moka::sync::Cache;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::der_parser::asn1_rs::Any;
use x509_parser::oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509Certificate};

/// How many certificates one chain may lack.
pub const MAX_MISSING: usize = 3;
const MAX_BYTES_KEPT: u64 = 8 << 20;
const MAX_IN_ONE_FILE: usize = 8;
const KEPT_FOR: Duration = Duration::from_hours(24);
const RETRY_AFTER: Duration = Duration::from_mins(1);

type Certificates = Arc<[CertificateDer<'static>]>;

/// By URL. A failed fetch leaves an empty list.
#[derive(Debug)]
pub struct Intermediates(Cache<String, Certificates>);

/// The verifier's error when a fetch from this URL may complete the chain.
#[derive(Debug, thiserror::Error)]
#[error("its chain lacks a certificate")]
pub struct MissingIssuer(pub String);

struct Lifetimes;

impl Expiry<String, Certificates> for Lifetimes {
    fn expire_after_create(
        &self,
        _: &String,
        found: &Certificates,
        _: Instant,
    ) -> Option<Duration> {
        Some(if found.is_empty() { RETRY_AFTER } else { KEPT_FOR })
    }
}

impl Default for Intermediates {
    fn default() -> Self {
        let weigh = |url: &String, found: &Certificates| {
            (url.len() + found.iter().map(|it| it.len()).sum::<usize>()) as u32
        };
        Self(
            Cache::builder()
                .max_capacity(MAX_BYTES_KEPT)
                .weigher(weigh)
                .expire_after(Lifetimes)
                .build(),
        )
    }
}

impl Intermediates {
    pub fn has(&self, url: &str) -> bool {
        self.0.contains_key(url)
    }

    /// `file` is DER, PEM or PKCS #7. Anything else counts as a failed fetch.
    pub fn add(&self, url: String, file: &[u8]) {
        let from_pem = CertificateDer::pem_slice_iter(file).flatten();
        let from_der = [file].into_iter().chain(in_pkcs7(file)).map(|it| it.to_vec().into());
        let found = from_pem.chain(from_der).filter(|it| X509Certificate::from_der(it).is_ok());
        self.0.insert(url, found.take(MAX_IN_ONE_FILE).collect());
    }

    /// Adds to `chain` the issuers that have been fetched, going up from `leaf`. Returns the first that has not.
    pub(super) fn complete<'a>(
        &self,
        leaf: &CertificateDer<'a>,
        chain: &mut Vec<CertificateDer<'a>>,
    ) -> Option<MissingIssuer> {
        let mut current = leaf.clone();
        let mut fetches = 0;
        // Certificates can name each other in a ring.
        for _ in 0..chain.len() + MAX_MISSING {
            let (_, parsed) = X509Certificate::from_der(&current).ok()?;
            let is_issuer = |it: &&CertificateDer| {
                X509Certificate::from_der(it).is_ok_and(|(_, it)| it.subject() == parsed.issuer())
            };
            if !chain.iter().any(|it| is_issuer(&it)) && fetches < MAX_MISSING {
                let url = issuer_url(&parsed)?;
                let Some(fetched) = self.0.get(url) else { return Some(MissingIssuer(url.into())) };
                chain.extend(fetched.iter().cloned());
                fetches += 1;
            }
            current = chain.iter().find(is_issuer)?.clone();
        }
        None
    }
}

/// Only http, as browsers have it: https could need the very certificate that is missing.
fn issuer_url<'a>(certificate: &X509Certificate<'a>) -> Option<&'a str> {
    let places = certificate.extensions().iter().flat_map(|it| match it.parsed_extension() {
        ParsedExtension::AuthorityInfoAccess(access) => &access.accessdescs[..],
        _ => &[],
    });
    places.filter(|it| it.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS).find_map(|it| {
        match it.access_location {
            GeneralName::URI(url) if url.starts_with("http://") => Some(url),
            _ => None,
        }
    })
}

/// The DER values that follow one another inside a constructed one.
pub(super) fn fields(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Any::from_der(value).map_or(&[][..], |(_, it)| it.data);
    std::iter::from_fn(move || {
        let (after, _) = Any::from_der(rest).ok()?;
        rest.split_off(..rest.len() - after.len())
    })
}

/// The certificates are the fourth field of the SignedData, in the second of the ContentInfo (RFC 5652).
fn in_pkcs7(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    [1, 0, 3]
        .into_iter()
        .try_fold(file, |value, at| fields(value).nth(at))
        .into_iter()
        .flat_map(fields)
}
