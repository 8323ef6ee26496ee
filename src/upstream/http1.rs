//! An HTTP/1 connection to a site or an upstream proxy.

use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;

use super::{Stream, Upload};

const MAX_RESPONSE_HEADERS: usize = 1000;
pub const MAX_RESPONSE_HEADER_BYTES: u32 = 256 << 10;

/// The parser is as lenient as real sites need.
pub async fn handshake(
    stream: Stream,
) -> hyper::Result<(SendRequest<Upload>, Connection<TokioIo<Stream>, Upload>)> {
    Builder::new()
        // A request is mostly its head alone, for which a plain write is quicker.
        .writev(false)
        .preserve_header_case(true)
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .max_headers(MAX_RESPONSE_HEADERS)
        .max_header_size(MAX_RESPONSE_HEADER_BYTES as usize)
        .handshake(TokioIo::new(stream))
        .await
}
