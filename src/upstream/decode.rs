//! Reads a body that the gate itself needs to understand.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};

use brotli_decompressor::BrotliDecoderParameter::BROTLI_DECODER_PARAM_LARGE_WINDOW;
use bytes::Bytes;
use flate2::bufread::GzDecoder;
use flate2::read::{DeflateDecoder, ZlibDecoder};
use http_body_util::BodyExt;
use hyper::header::{CONTENT_ENCODING, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response};

use super::error::Result;
use super::{Download, UpstreamError};
use crate::http::headers;

const MAX_CODINGS: usize = 3;
/// HTML seldom shrinks by more than this.
const USUAL_RATIO: usize = 8;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// 8 MiB (RFC 9659).
const ZSTD_WINDOW_LOG: u32 = 23;

/// Up to `limit` bytes of a body, with its content codings undone.
pub async fn read_decoded(response: &mut Response<Download>, limit: usize) -> Result<Bytes> {
    // No real coding makes text much larger, so this much gives `limit` bytes if there are that many.
    let enough = limit + limit / 8;
    let mut encoded = Vec::new();
    while encoded.len() < enough
        && let Some(frame) = response.body_mut().frame().await
    {
        encoded.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    let mut decoded = Vec::new();
    if !encoded.is_empty() {
        let failed = |why| UpstreamError::other(format!("the body cannot be decompressed: {why}"));
        let decoder = Codings::of(response.headers()).decoder(&encoded, enough).map_err(failed)?;
        decoder.take(limit as u64).read_to_end(&mut decoded).map_err(failed)?;
    }
    if response.body().may_be_cut() && !decoded.ends_with(b"\n") {
        let message = "the body has no length, and stops in mid-line with no TLS close_notify";
        return Err(UpstreamError::other(message));
    }
    Ok(decoded.into_boxed_slice().into())
}

/// The codings that a response names, in the order in which they were applied.
pub struct Codings(Vec<String>);

impl Codings {
    pub fn of(headers: &HeaderMap) -> Self {
        let codings =
            [CONTENT_ENCODING, TRANSFER_ENCODING].map(|name| headers::list(headers, name));
        let codings = codings.into_iter().flatten().map(str::to_ascii_lowercase);
        Self(codings.filter(|it| it != "chunked").collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a body that starts like this needs no decoding.
    pub fn leave_as_is(&self, start: &[u8]) -> bool {
        self.is_empty() && !start.starts_with(&GZIP_MAGIC)
    }

    /// As much as can be made of the start of a body, up to `limit` bytes.
    pub fn decode_start<'a>(&self, start: &'a [u8], limit: usize) -> Cow<'a, [u8]> {
        if self.leave_as_is(start) {
            return start[..start.len().min(limit)].into();
        }
        let mut decoded = Vec::with_capacity(limit.min(USUAL_RATIO * start.len()));
        // The input is cut short, so an error is expected. What was decoded before it is kept.
        _ = self
            .decoder(start, 2 * limit)
            .and_then(|decoder| decoder.take(limit as u64).read_to_end(&mut decoded));
        decoded.into()
    }

    /// No coding is given more than `limit` bytes, so stacking them cannot multiply the work.
    pub fn decoder<'a>(&self, encoded: &'a [u8], limit: usize) -> io::Result<Box<dyn Read + 'a>> {
        if self.0.len() > MAX_CODINGS {
            return Err(io::Error::other("it has too many content codings"));
        }
        let mut reader: Box<dyn Read> = Box::new(encoded);
        for coding in self.0.iter().rev() {
            let inner = reader.take(limit as u64);
            reader = match coding.as_str() {
                "gzip" | "x-gzip" => Box::new(Gunzip::new(BufReader::new(inner))),
                // Some servers leave out the zlib wrapper that `deflate` calls for.
                "deflate" if encoded.first().is_some_and(|byte| byte & 0x0f == 8) => {
                    Box::new(ZlibDecoder::new(inner))
                }
                "deflate" => Box::new(DeflateDecoder::new(inner)),
                // br and zstd allocate their whole window first, so it is capped at what HTTP allows.
                "br" => {
                    let mut brotli = brotli_decompressor::Decompressor::new(inner, 4096);
                    brotli.set_parameter(BROTLI_DECODER_PARAM_LARGE_WINDOW, 0);
                    Box::new(brotli)
                }
                "zstd" => {
                    let mut zstd = zstd::Decoder::new(inner)?;
                    zstd.window_log_max(ZSTD_WINDOW_LOG)?;
                    Box::new(zstd)
                }
                "compress" | "x-compress" => {
                    return Err(io::Error::other("`compress` is not supported"));
                }
                // Sites put `none`, `identity` and even `utf-8` here.
                _ => Box::new(inner),
            };
        }
        gunzipped(reader)
    }
}

/// Undoes a gzip that no header declares, as with a `.gz` file or a server that is set up wrongly.
pub fn gunzipped<'a>(body: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut body = BufReader::new(body);
    let is_gzip = body.fill_buf()?.starts_with(&GZIP_MAGIC);
    Ok(if is_gzip { Box::new(Gunzip::new(body)) } else { Box::new(body) })
}

/// Reads every member of a gzip, and ignores what follows the last, as curl and browsers do.
/// Plugins append a newline or a comment there, which flate2's `MultiGzDecoder` takes for damage.
struct Gunzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Gunzip<R> {
    fn new(encoded: R) -> Self {
        Self(Some(GzDecoder::new(encoded)))
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let read = member.read(buffer)?;
            if read > 0 || buffer.is_empty() {
                return Ok(read);
            }
            let has_more = member.get_mut().fill_buf()?.first() == Some(&GZIP_MAGIC[0]);
            self.0 = self.0.take().filter(|_| has_more).map(|it| GzDecoder::new(it.into_inner()));
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_larger_than_http_allows_is_refused() {
        let decodes = |coding: &str, body: &[u8]| {
            let headers = HeaderMap::from_iter([(CONTENT_ENCODING, coding.parse().unwrap())]);
            Codings::of(&headers).decoder(body, 100).and_then(io::read_to_string).is_ok()
        };
        // Empty bodies that differ only in the window which they ask for.
        let zstd = |log: u8| [0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, 1, 0, 0];
        assert!(decodes("zstd", &zstd(23)) && !decodes("zstd", &zstd(24)));
        assert!(decodes("br", &[0x3f]) && !decodes("br", &[0x11, 0xdc]));
    }
}
