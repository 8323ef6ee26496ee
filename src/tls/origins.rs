//! Verifies sites. There is no way to turn that off, only to trust more.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use tokio_rustls::TlsConnector;

use super::intermediates::Intermediates;
use super::legacy;
use super::roots::{SYSTEM, read_certificates};
use crate::config::Settings;
use crate::target::Host;

const SESSIONS_KEPT: usize = 16_384;

pub struct OriginTls {
    http1: TlsConnector,
    http2: TlsConnector,
    pub intermediates: Arc<Intermediates>,
}

impl OriginTls {
    pub fn new(settings: Arc<Settings>) -> Result<Self> {
        let intermediates = Arc::<Intermediates>::default();
        let mut config = ClientConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier::new(
                settings,
                intermediates.clone(),
            )?))
            .with_no_client_auth();
        config.resumption = Resumption::in_memory_sessions(SESSIONS_KEPT);
        let offering = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self {
            http1: offering(&[b"http/1.1"]),
            http2: offering(&[b"h2", b"http/1.1"]),
            intermediates,
        })
    }

    pub fn connector(&self, offer_http2: bool) -> &TlsConnector {
        if offer_http2 { &self.http2 } else { &self.http1 }
    }
}

#[derive(Debug)]
struct Anchors {
    roots: RootCertStore,
    /// What the operator named. These are also trusted as a site's own certificate.
    named: Vec<CertificateDer<'static>>,
}

impl Anchors {
    fn new(system: &[CertificateDer<'static>], files: &[PathBuf]) -> Result<Self> {
        let named =
            files.iter().map(|path| read_certificates(path)).collect::<Result<Vec<_>>>()?.concat();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(system.iter().chain(&named).cloned());
        Ok(Self { roots, named })
    }
}

/// rustls's own checks, against the anchors that apply to the site.
#[derive(Debug)]
struct Verifier {
    settings: Arc<Settings>,
    for_all: Anchors,
    by_trust_file: HashMap<PathBuf, Anchors>,
    intermediates: Arc<Intermediates>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(settings: Arc<Settings>, intermediates: Arc<Intermediates>) -> Result<Self> {
        let mut by_trust_file = HashMap::new();
        for site in settings.sites.iter().map(|site| site.get_ref()) {
            if let Some(path) = site.trust.as_ref().filter(|&it| !by_trust_file.contains_key(it)) {
                let anchors = Anchors::new(&[], std::slice::from_ref(path))
                    .with_context(|| format!("`trust` in the [[site]] for {}", site.hosts[0]))?;
                by_trust_file.insert(path.clone(), anchors);
            }
        }
        let algorithms = default_provider().signature_verification_algorithms;
        let for_all =
            Anchors::new(&SYSTEM, &settings.tls.extra_roots).context("tls.extra_roots")?;
        Ok(Self { settings, for_all, by_trust_file, intermediates, algorithms })
    }

    /// `own` is the site's `trust`.
    fn verify_chain(
        &self,
        leaf: &CertificateDer,
        sent: &[CertificateDer],
        own: Option<&Anchors>,
        now: UnixTime,
    ) -> Result<(), Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        let verify = |chain: &[CertificateDer]| {
            let against = |it: &Anchors| {
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    &it.roots,
                    chain,
                    now,
                    self.algorithms.all,
                )
            };
            against(&self.for_all).or_else(|error| own.map_or(Err(error), against))
        };
        let Err(error) = verify(sent) else { return Ok(()) };
        // An intermediate that has expired, or cannot be read, is as good as missing.
        let is_usable = |it: &&CertificateDer| {
            ParsedCertificate::try_from(*it).is_ok() && legacy::check_dates(it, now).is_ok()
        };
        let mut chain: Vec<_> = sent.iter().filter(is_usable).cloned().collect();
        let missing = self.intermediates.complete(leaf, &mut chain);
        match (verify(&chain), missing) {
            (Ok(()), _) => Ok(()),
            (Err(Error::InvalidCertificate(CertificateError::UnknownIssuer)), Some(missing)) => {
                Err(CertificateError::Other(OtherError(Arc::new(missing))).into())
            }
            _ => Err(error),
        }
    }

    fn for_site(&self, name: &ServerName<'_>) -> Option<&Anchors> {
        let host: Host = name.to_str().parse().ok()?;
        self.by_trust_file.get(self.settings.site_as_written(host.as_str())?.trust.as_ref()?)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let own = self.for_site(name);
        let is_pinned = own.into_iter().chain([&self.for_all]).any(|it| it.named.contains(leaf));
        // A self-signed certificate often calls itself a CA, or is of version 1, and webpki refuses both.
        match is_pinned {
            true => legacy::check_dates(leaf, now)?,
            false => self.verify_chain(leaf, chain, own, now)?,
        }
        // Not under a CA, whose name constraints do not cover a common name.
        if !(is_pinned && legacy::has_common_name(leaf, name)) {
            let parsed =
                ParsedCertificate::try_from(leaf).map_err(|_| CertificateError::NotValidForName)?;
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match ParsedCertificate::try_from(leaf) {
            Ok(_) => verify_tls12_signature(message, leaf, signed, &self.algorithms),
            Err(_) => legacy::verify_signature(message, leaf, signed, &self.algorithms),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match ParsedCertificate::try_from(leaf) {
            Ok(_) => verify_tls13_signature(message, leaf, signed, &self.algorithms),
            Err(_) => legacy::verify_signature(message, leaf, signed, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
