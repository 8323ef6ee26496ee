//! The way out: from a target to a guarded, pooled connection, and one exchange on it.

mod challenge;
mod connection;
mod decode;
mod denials;
mod dial;
mod dns;
mod download;
mod error;
mod exchange;
mod guard;
mod http1;
mod http2;
mod issuers;
mod keep_alive;
mod pool;
mod proxies;
mod route;
mod stream;
mod throttle;
mod transfer_coding;
mod upload;

pub use challenge::{PageScan, challenger};
pub use connection::{Peer, UpstreamConnection};
pub use decode::{Codings, gunzipped, read_decoded};
pub use denials::{Denial, Denials};
pub use download::{Download, PolledFrame};
pub use error::{ErrorKind, UpstreamError};
pub use exchange::Exchange;
pub use guard::{OwnAddresses, objection};
pub use pool::Pool;
pub use proxies::{Proxies, split_session};
pub use route::{Network, Route, RouteKey};
pub use stream::Stream;
pub use stream::check_tls_name;
pub use throttle::Throttle;
pub use upload::Upload;
