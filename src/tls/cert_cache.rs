//! A certificate for each host that a client tunnels to.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use rcgen::{DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::{Ticketer, sign};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::ResolvesServerCertUsingSni;
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use tokio_rustls::TlsAcceptor;

use super::{Authority, authority};
use crate::target::Host;

const VALID_DAYS: u32 = 90;
const KEPT_FOR: Duration = Duration::from_hours(24);
const MAX_KEPT: u64 = 20_000;
/// X.509's limit on a common name. Clients read the alternative name anyway.
const MAX_COMMON_NAME: usize = 64;

pub struct CertCache {
    pub authority: Authority,
    /// One key for every leaf. It is never saved.
    key: KeyPair,
    signer: Arc<dyn SigningKey>,
    base: ServerConfig,
    acceptors: Cache<Host, TlsAcceptor>,
}

impl CertCache {
    pub fn new(authority: Authority) -> Result<Self> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let signer = sign::any_ecdsa_type(&PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        let no_certificate = Arc::new(ResolvesServerCertUsingSni::new());
        let mut base = ServerConfig::builder_with_provider(super::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(no_certificate);
        base.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        base.ticketer = Ticketer::new()?;
        base.send_tls13_tickets = 1;
        let acceptors = Cache::builder()
            .max_capacity(MAX_KEPT)
            .time_to_live(KEPT_FOR)
            .eviction_policy(EvictionPolicy::lru())
            .build();
        Ok(Self { authority, key, signer, base, acceptors })
    }

    pub fn acceptor(&self, host: &Host) -> Result<TlsAcceptor, Arc<anyhow::Error>> {
        self.acceptors.try_get_with_by_ref(host, || self.issue(host.unbracketed()))
    }

    fn issue(&self, name: &str) -> Result<TlsAcceptor> {
        let mut params = authority::params(vec![name.into()], VALID_DAYS)?;
        let common_name = &name[..name.len().min(MAX_COMMON_NAME)];
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let leaf = self.authority.sign(&params, &self.key)?;
        // The CA is sent too, since Chromium looks for a trusted key only in what it receives.
        let chain = std::iter::once(&leaf).chain(&self.authority.chain).cloned().collect();
        let mut config = self.base.clone();
        config.cert_resolver =
            Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, self.signer.clone())));
        Ok(Arc::new(config).into())
    }
}
