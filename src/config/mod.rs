//! Settings: what they are, where they come from, and what makes them wrong.

mod cluster_url;
mod environment;
mod host_index;
mod hours;
mod load;
mod proxy_url;
mod purposes;
mod schema;
mod signing;
mod sites;
mod validate;
mod values;

pub use cluster_url::ClusterUrl;
pub use hours::{Hours, end_of_day};
pub use load::{ConfigError, Source};
pub use proxy_url::{ProxyKind, ProxyUrl};
pub use purposes::{Purpose, Purposes};
pub use schema::*;
pub use sites::{Permission, Review, Site};
pub use values::{
    ConfigDuration, FieldName, HostName, HostPattern, Listen, Range, Secret, UserAgent,
    is_name_byte,
};

#[cfg(test)]
mod tests;
