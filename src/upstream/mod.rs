//! The way out: from a target to a guarded, pooled connection, and one exchange on it.

mod challenge;
mod decode;
mod dial;
mod dns;
mod download;
mod exchange;
mod failure;
mod guard;
mod http2;
mod keep_alive;
mod link;
mod pool;
mod proxies;
mod route;
mod stream;
mod upload;

pub use challenge::challenger;
pub use decode::{decode_start, decoder, gunzipped, read_decoded};
pub use download::Download;
pub use failure::{Failure, Fault};
pub use guard::OwnAddresses;
pub use link::Link;
pub use pool::Pool;
pub use proxies::{Proxies, Proxy};
pub use route::{Network, Route, RouteKey};
pub use stream::Stream;
pub use upload::Upload;
