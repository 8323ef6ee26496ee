//! Byte streams toward a site.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustls::CertificateError;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::error::Result;
use super::{ErrorKind, UpstreamError};
use crate::target::Host;
use crate::tls::MissingIssuer;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub type Stream = Box<dyn Io>;

/// How long one address has before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
/// rustls reads 4 KiB at a time, which is four system calls for one full record.
const TLS_READ_BUFFER: usize = 32 << 10;

pub async fn connect(addresses: Vec<SocketAddr>) -> Result<(TcpStream, SocketAddr)> {
    let attempt = |address| async move {
        let failed = |error| {
            let other = || UpstreamError::other(format!("cannot connect to {address}: {error}"));
            UpstreamError::if_out_of_descriptors().unwrap_or_else(other)
        };
        let stream = TcpStream::connect(address).await.map_err(failed)?;
        stream.set_nodelay(true).map(|()| (stream, address)).map_err(failed)
    };
    let mut untried = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut first_failure = None;
    loop {
        attempts.extend(untried.next().map(attempt));
        tokio::select! {
            ended = attempts.next() => match ended {
                Some(Ok(connected)) => return Ok(connected),
                Some(Err(failure)) => first_failure = first_failure.or(Some(failure)),
                None => return Err(first_failure.unwrap_or(UpstreamError::new(ErrorKind::UnknownName, "no address"))),
            },
            () = tokio::time::sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

pub struct TlsInfo {
    /// Whether the peer chose HTTP/2.
    pub http2: bool,
    /// Set if the peer closes with no `close_notify`.
    pub ended_abruptly: Arc<AtomicBool>,
}

/// Browsers accept a label that starts or ends with a hyphen, and rustls does not.
pub fn check_tls_name(host: &Host) -> Result<()> {
    ServerName::try_from(host.unbracketed()).map(drop).map_err(|_| {
        let message = format!(
            "the gate cannot use TLS with {host}: a part of the name starts or ends with a hyphen"
        );
        UpstreamError::new(ErrorKind::Tls, message)
    })
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// A certificate that may complete the chain which a handshake failed on.
pub fn missing_issuer(error: &io::Error) -> Option<&MissingIssuer> {
    let rustls::Error::InvalidCertificate(CertificateError::Other(other)) = tls_error(error)?
    else {
        return None;
    };
    other.0.downcast_ref()
}

pub fn explain(host: &Host, error: &io::Error) -> UpstreamError {
    use rustls::AlertDescription::{HandshakeFailure, InsufficientSecurity, ProtocolVersion};
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage, PeerIncompatible};
    let failed = format!("the TLS handshake with {host} failed");
    match tls_error(error) {
        Some(InvalidCertificate(
            why @ (CertificateError::BadSignature
            | CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. }),
        )) => {
            let why = if *why == CertificateError::BadSignature {
                "is wrong, or its key is too short"
            } else {
                "uses an algorithm that the gate lacks, such as SHA-1"
            };
            UpstreamError::new(ErrorKind::Tls, format!("{failed}: a signature {why}"))
        }
        Some(InvalidCertificate(why)) => {
            let message = format!("the certificate of {host} is not trusted: {}", in_words(why));
            // No further trust mends a date or a name.
            let is_beyond_trust = matches!(
                why,
                CertificateError::Expired
                    | CertificateError::ExpiredContext { .. }
                    | CertificateError::NotValidYet
                    | CertificateError::NotValidYetContext { .. }
                    | CertificateError::NotValidForName
                    | CertificateError::NotValidForNameContext { .. }
            );
            let kind = if is_beyond_trust { ErrorKind::Tls } else { ErrorKind::Certificate };
            UpstreamError::new(kind, message)
        }
        Some(
            AlertReceived(HandshakeFailure | InsufficientSecurity | ProtocolVersion)
            | PeerIncompatible(_),
        ) => {
            let message = format!(
                "{failed} ({error}). Most often the site has only old versions or ciphers, or no certificate for this name. \
                 The gate needs TLS 1.3, or TLS 1.2 with ECDHE and GCM or ChaCha20, and lacks P-521 key exchange and RSA-PSS keys"
            );
            UpstreamError::new(ErrorKind::Tls, message)
        }
        Some(InvalidMessage(_)) => {
            UpstreamError::other(format!("{failed}: it answered with something that is not TLS"))
        }
        None if matches!(
            error.kind(),
            io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof
        ) =>
        {
            UpstreamError::other(format!(
                "{failed}: the site hung up ({error}). If it always does, it may have only old TLS versions or ciphers, which the gate lacks"
            ))
        }
        _ => UpstreamError::other(format!("{failed}: {error}")),
    }
}

pub async fn secure(
    tls: &TlsConnector,
    host: &Host,
    stream: Stream,
) -> io::Result<(Stream, TlsInfo)> {
    let name = host.unbracketed().to_owned().try_into().map_err(io::Error::other)?;
    let stream = BufReader::with_capacity(TLS_READ_BUFFER, stream);
    let stream = tls.connect(name, stream).await?;
    let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let ended_abruptly = Arc::<AtomicBool>::default();
    Ok((Box::new(AbruptEnd(stream, ended_abruptly.clone())), TlsInfo { http2, ended_abruptly }))
}

fn in_words(error: &CertificateError) -> String {
    // rustls has no variant for the first of these, and no readable message for the second.
    match error.to_string() {
        text if text.contains("CaUsedAsEndEntity") => {
            "it is self-signed, or calls itself a CA, and so must itself be named".into()
        }
        text if text.contains("UnknownIssuer") => {
            "it is self-signed, or its issuer is unknown".into()
        }
        text if text.contains("UnsupportedCertVersion") => {
            "it is of X.509 version 1, and so must itself be named".into()
        }
        text => text,
    }
}

/// Treats a close with no `close_notify` as EOF, as browsers do, since many servers send none.
/// A body with a length or with chunks is still seen to be truncated.
struct AbruptEnd(TlsStream<BufReader<Stream>>, Arc<AtomicBool>);

impl AsyncRead for AbruptEnd {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(cx, buf) {
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.1.store(true, Relaxed);
                Poll::Ready(Ok(()))
            }
            other => other,
        }
    }
}

impl AsyncWrite for AbruptEnd {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
