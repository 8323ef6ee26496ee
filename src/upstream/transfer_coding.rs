//! `Transfer-Encoding` as sites really send it.

use std::convert::Infallible;
use std::future::pending;
use std::io;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, HeaderMap, TRANSFER_ENCODING};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use crate::http::headers;

const CODINGS: [&str; 7] = ["gzip", "x-gzip", "deflate", "compress", "x-compress", "br", "zstd"];

/// What the header says of the body that hyper hands over.
#[derive(PartialEq)]
pub enum Chunks {
    None,
    Decoded,
    /// hyper decodes chunks only if `chunked` is the very last word.
    Undecoded,
    /// A coding is unknown, or follows `chunked`. curl refuses those too.
    Invalid,
}

/// Reads the header, and leaves in it only the codings that the client must undo, such as `gzip`.
pub fn take(fields: &mut HeaderMap, has_body: bool) -> Chunks {
    let Some(last_line) = fields.get_all(TRANSFER_ENCODING).iter().next_back() else {
        return Chunks::None;
    };
    let is_chunked = |it: &&str| it.trim().eq_ignore_ascii_case("chunked");
    let last_word = last_line.to_str().ok().and_then(|it| it.rsplit(',').next());
    let means_nothing =
        |it: &str| ["", "identity", "none"].iter().any(|x| x.eq_ignore_ascii_case(it));
    let mut codings: Vec<_> =
        headers::list(fields, TRANSFER_ENCODING).filter(|it| !means_nothing(it)).collect();
    let is_known = |it: &&str| is_chunked(it) || CODINGS.iter().any(|x| x.eq_ignore_ascii_case(it));
    let is_text = fields.get_all(TRANSFER_ENCODING).iter().all(|it| it.to_str().is_ok());
    let chunks = match codings.last() {
        _ if !has_body => Chunks::None,
        _ if !is_text || !codings.iter().all(is_known) => Chunks::Invalid,
        _ if last_word.as_ref().is_some_and(is_chunked) => Chunks::Decoded,
        Some(last) if is_chunked(last) => Chunks::Undecoded,
        _ if codings.iter().any(is_chunked) => Chunks::Invalid,
        _ => Chunks::None,
    };
    // Servers repeat `chunked` when a script has set it too, but frame the body once.
    codings.retain(|it| has_body && !is_chunked(it));
    match codings.join(", ").parse() {
        Ok(rest) if !codings.is_empty() => fields.insert(TRANSFER_ENCODING, rest),
        _ => fields.remove(TRANSFER_ENCODING),
    };
    fields.remove(CONTENT_LENGTH);
    chunks
}

/// The decoded body, and the future that must be polled to feed it.
///
/// hyper's decoder is private, so the chunks go to a server in memory as the body of a request.
pub fn decode_chunks(body: Incoming) -> (Incoming, BoxFuture<'static, ()>) {
    const HEAD: &[u8] = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    let (sender, decoded) = std::sync::mpsc::channel();
    let service = service_fn(move |request: Request<Incoming>| {
        _ = sender.send(request.into_body());
        pending::<Result<Response<String>, Infallible>>()
    });
    let chunks = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let io = TokioIo::new(tokio::io::join(HEAD.chain(chunks), tokio::io::sink()));
    let mut decoder =
        Builder::new().half_close(true).serve_connection(io, service).map(drop).boxed();
    if (&mut decoder).now_or_never().is_some() {
        decoder = async {}.boxed();
    }
    (decoded.try_recv().expect("the first poll reads the head"), decoder)
}
