//! Certificates that webpki will not read or match, and that people still make for their own sites:
//! those of X.509 version 1, and those with their name only in the common name.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, Error};
use x509_parser::prelude::{FromDer, X509Certificate};

fn parse<'a>(certificate: &'a CertificateDer) -> Result<X509Certificate<'a>, Error> {
    Ok(X509Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?.1)
}

pub fn check_dates(certificate: &CertificateDer, now: UnixTime) -> Result<(), Error> {
    let (validity, now) = (parse(certificate)?.validity().clone(), now.as_secs() as i64);
    if now < validity.not_before.timestamp() {
        Err(CertificateError::NotValidYet.into())
    } else if now > validity.not_after.timestamp() {
        Err(CertificateError::Expired.into())
    } else {
        Ok(())
    }
}

/// The common name counts only if there are no alternative names, as in curl.
pub fn has_common_name(certificate: &CertificateDer, name: &ServerName) -> bool {
    let Ok(parsed) = parse(certificate) else { return false };
    let name = name.to_str();
    let fits = |common: &str| match common.strip_prefix("*.") {
        Some(parent) => name.split_once('.').is_some_and(|(_, it)| it.eq_ignore_ascii_case(parent)),
        None => common.eq_ignore_ascii_case(&name),
    };
    matches!(parsed.subject_alternative_name(), Ok(None))
        && parsed.subject().iter_common_name().filter_map(|it| it.as_str().ok()).any(fits)
}

/// Checks the handshake's signature by the certificate's key alone. TLS 1.2 does not say which
/// curve a scheme means, so each is tried.
pub fn verify_signature(
    message: &[u8],
    certificate: &CertificateDer,
    signed: &DigitallySignedStruct,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<HandshakeSignatureValid, Error> {
    let key = SubjectPublicKeyInfoDer::from(parse(certificate)?.tbs_certificate.subject_pki.raw);
    let key =
        webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
    let of_scheme = algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
    let is_valid = of_scheme
        .flat_map(|(_, all)| *all)
        .any(|&it| key.verify_signature(it, message, signed.signature()).is_ok());
    is_valid.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
}
