//! The CA that signs the certificates which clients see.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData, SigningKey,
};
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::ParsedCertificate;
use x509_parser::prelude::{FromDer, Validity, X509Certificate};

use super::intermediates::fields;
use super::roots::{read_certificates, read_pem};
use super::sha256_hex;
use crate::config::Tls;
use crate::store::write_atomically;

const DAY: Duration = Duration::from_hours(24);
const CA_DAYS: u32 = 3650;

pub struct Authority {
    /// The CA first, then any that it is signed by.
    pub chain: Vec<CertificateDer<'static>>,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// The team's own CA if the settings name one. Otherwise the one in `folder`, made if need be.
    pub fn open(settings: &Tls, folder: &Path) -> Result<Self> {
        if let (Some(certificate), Some(key)) = (&settings.ca_cert, &settings.ca_key) {
            return Self::read(certificate, key).context("tls.ca_cert and tls.ca_key");
        }
        let certificate = folder.join("ca.pem");
        let key = folder.join("ca-key.pem");
        if !certificate.exists() {
            create(&certificate, &key)
                .with_context(|| format!("cannot make a CA in {}", folder.display()))?;
        }
        Self::read(&certificate, &key)
    }

    fn read(certificate: &Path, key_file: &Path) -> Result<Self> {
        let chain = read_certificates(certificate)?;
        let key = PrivateKeyDer::from_pem_slice(read_pem(key_file)?.as_bytes()).ok();
        let key = key.and_then(|it| KeyPair::try_from(&it).ok()).with_context(|| {
            format!(
                "{} is not an unencrypted PEM key of RSA, P-256, P-384, P-521 or Ed25519",
                key_file.display()
            )
        })?;
        let public_key = ParsedCertificate::try_from(&chain[0])?.subject_public_key_info();
        let is_pair = *public_key == key.subject_public_key_info();
        ensure!(is_pair, "{} is not the key of {}", key_file.display(), certificate.display());
        let authority = Self { issuer: Issuer::from_ca_cert_der(&chain[0], key)?, chain };
        authority.check().with_context(|| {
            format!("no client would accept what {} signs", certificate.display())
        })?;
        Ok(authority)
    }

    /// Signs a trial certificate and verifies it, so that a fault shows now and not at each client.
    fn check(&self) -> Result<()> {
        let (_, ca) = X509Certificate::from_der(&self.chain[0])?;
        let Validity { not_before, not_after } = ca.validity();
        ensure!(ca.validity().is_valid(), "it is valid only from {not_before} to {not_after}");
        ensure!(ca.is_ca(), "it is not a CA: it lacks basicConstraints=CA:TRUE");
        ensure!(
            ca.key_usage()?.is_none_or(|it| it.value.key_cert_sign()),
            "its keyUsage lacks keyCertSign"
        );
        ensure!(
            ca.extended_key_usage()?.is_none_or(|it| it.value.server_auth || it.value.any),
            "its extendedKeyUsage lacks serverAuth"
        );
        let leaf = self.sign(&params(vec!["trial.test".into()], 1)?, &KeyPair::generate()?)?;
        let mut roots = RootCertStore::empty();
        roots.add(self.chain[0].clone())?;
        // It may well be limited to names other than the trial's.
        roots.roots[0].name_constraints = None;
        let algorithms = default_provider().signature_verification_algorithms.all;
        Ok(verify_server_cert_signed_by_trust_anchor(
            &(&leaf).try_into()?,
            &roots,
            &[],
            UnixTime::now(),
            algorithms,
        )?)
    }

    /// rcgen keeps one value of each kind in a name, so an issuer such as `DC=com,DC=acme` comes
    /// out wrong. Then the CA's own bytes are put in its place, and it is signed again.
    pub(super) fn sign(
        &self,
        params: &CertificateParams,
        key: &KeyPair,
    ) -> Result<CertificateDer<'static>> {
        /// Its place in the signed part, after the version, the serial number and the algorithm.
        const ISSUER: usize = 3;
        let leaf = params.signed_by(key, &self.issuer)?;
        let (_, ca) = X509Certificate::from_der(&self.chain[0])?;
        let parts: Vec<_> = fields(leaf.der()).collect();
        let mut signed_fields: Vec<_> = fields(parts[0]).collect();
        if signed_fields[ISSUER] == ca.subject().as_raw() {
            return Ok(leaf.der().clone());
        }
        signed_fields[ISSUER] = ca.subject().as_raw();
        let sequence = |fields: &[&[u8]]| {
            yasna::construct_der(|out| {
                out.write_sequence(|out| fields.iter().for_each(|it| out.next().write_der(it)))
            })
        };
        let signed_part = sequence(&signed_fields);
        let signature = self.issuer.key().sign(&signed_part)?;
        let signature =
            yasna::construct_der(|out| out.write_bitvec_bytes(&signature, signature.len() * 8));
        Ok(sequence(&[&signed_part, parts[1], &signature]).into())
    }
}

/// The SHA-256 of a certificate, in hex.
pub fn fingerprint(certificate: &CertificateDer) -> String {
    sha256_hex(certificate)
}

/// What Chromium's `--ignore-certificate-errors-spki-list` takes.
pub fn public_key_hash(certificate: &CertificateDer) -> Result<String> {
    let public_key = ParsedCertificate::try_from(certificate)?.subject_public_key_info();
    Ok(BASE64_STANDARD.encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &public_key)))
}

/// Valid from yesterday, for clients whose clocks are behind. The serial number is random,
/// because rcgen would derive it from the key, which all leaf certificates share.
pub(super) fn params(names: Vec<String>, days: u32) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(names)?;
    let mut serial = [0; 16];
    aws_lc_rs::rand::fill(&mut serial).map_err(|_| rcgen::Error::RingUnspecified)?;
    params.serial_number = Some(serial.to_vec().into());
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    params.use_authority_key_identifier_extension = true;
    params.distinguished_name.push(DnType::OrganizationName, "crawlgate");
    Ok(params)
}

fn create(certificate: &Path, key_file: &Path) -> Result<()> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let mut params = params(Vec::new(), CA_DAYS)?;
    // A name of its own, so that a client can trust several gates.
    let name = format!("crawlgate CA {}", &sha256_hex(key.public_key_raw())[..8]);
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    // The key first: a certificate on disk means that the CA is whole.
    write_atomically(key_file, key.serialize_pem().as_bytes(), 0o600)?;
    Ok(write_atomically(certificate, params.self_signed(&key)?.pem().as_bytes(), 0o644)?)
}
