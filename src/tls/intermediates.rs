//! The intermediate certificates that sites leave out, as fetched from their issuers.
//!
//! None is trusted for being here. Each only helps to find a path to a trusted root.

use std::time::Duration;

use moka::sync::Cache;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::der_parser::asn1_rs::Any;
use x509_parser::oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509Certificate};

/// How many certificates one chain may lack.
pub const MAX_MISSING: usize = 3;
/// As in webpki.
const MAX_CHAIN: usize = 6;
const MAX_BYTES_KEPT: u64 = 8 << 20;
const MAX_URLS: usize = 3;
const MAX_IN_ONE_FILE: usize = 8;
const KEPT_FOR: Duration = Duration::from_hours(24);

/// By URL.
#[derive(Debug)]
pub struct Intermediates(Cache<String, Vec<CertificateDer<'static>>>);

/// The verifier's error when a fetch may complete the chain.
#[derive(Debug, Clone, thiserror::Error)]
#[error("its chain lacks a certificate")]
pub struct MissingIssuer {
    pub url: String,
    /// Further addresses, for when that one fails.
    pub mirrors: Vec<String>,
    child: CertificateDer<'static>,
}

impl Default for Intermediates {
    fn default() -> Self {
        let weigh = |url: &String, found: &Vec<CertificateDer>| {
            (url.len() + found.iter().map(|it| it.len()).sum::<usize>()) as u32
        };
        Self(
            Cache::builder()
                .max_capacity(MAX_BYTES_KEPT)
                .weigher(weigh)
                .time_to_live(KEPT_FOR)
                .build(),
        )
    }
}

fn parse<'a>(certificate: &'a CertificateDer) -> Option<X509Certificate<'a>> {
    Some(X509Certificate::from_der(certificate).ok()?.1)
}

impl MissingIssuer {
    /// The signature is checked, so that one wrong answer cannot stand in for the right one.
    fn is(&self, candidate: &CertificateDer) -> bool {
        parse(&self.child).zip(parse(candidate)).is_some_and(|(child, candidate)| {
            child.issuer() == candidate.subject()
                && child.verify_signature(Some(candidate.public_key())).is_ok()
        })
    }
}

impl Intermediates {
    pub fn find(&self, missing: &MissingIssuer) -> Option<CertificateDer<'static>> {
        self.0.get(&missing.url)?.into_iter().find(|it| missing.is(it))
    }

    /// `file` is DER, PEM or PKCS #7. False if it does not hold the missing certificate.
    pub fn add(&self, missing: &MissingIssuer, file: &[u8]) -> bool {
        let from_pem = CertificateDer::pem_slice_iter(file).flatten();
        let from_der = [file].into_iter().chain(in_pkcs7(file)).map(|it| it.to_vec().into());
        let found = from_pem.chain(from_der).filter(|it| parse(it).is_some());
        let found: Vec<_> = found.take(MAX_IN_ONE_FILE).collect();
        let is_there = found.iter().any(|it| missing.is(it));
        if is_there {
            self.0.insert(missing.url.clone(), found);
        }
        is_there
    }

    /// Adds to `chain` the issuers that have been fetched, going up from `leaf`. Returns the first that has not.
    pub(super) fn complete<'a>(
        &self,
        leaf: &CertificateDer<'a>,
        chain: &mut Vec<CertificateDer<'a>>,
    ) -> Option<MissingIssuer> {
        let mut current = leaf.clone();
        for _ in 0..MAX_CHAIN {
            let parsed = parse(&current).filter(|it| it.subject() != it.issuer())?;
            let is_issuer =
                |it: &&CertificateDer| parse(it).is_some_and(|it| it.subject() == parsed.issuer());
            current = match chain.iter().find(is_issuer) {
                Some(sent) => sent.clone(),
                None => {
                    let mut urls = issuer_urls(&parsed).take(MAX_URLS).map(String::from);
                    let missing = MissingIssuer {
                        url: urls.next()?,
                        mirrors: urls.collect(),
                        child: current.clone().into_owned(),
                    };
                    let Some(fetched) = self.find(&missing) else { return Some(missing) };
                    chain.push(fetched.clone());
                    fetched
                }
            };
        }
        None
    }
}

/// Only http, as browsers have it: https could need the very certificate that is missing.
fn issuer_urls<'a>(certificate: &X509Certificate<'a>) -> impl Iterator<Item = &'a str> {
    let places = certificate.extensions().iter().flat_map(|it| match it.parsed_extension() {
        ParsedExtension::AuthorityInfoAccess(access) => &access.accessdescs[..],
        _ => &[],
    });
    places.filter(|it| it.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS).filter_map(|it| {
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
