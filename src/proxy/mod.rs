//! The proxy: what faces the clients. `pipeline` is the way of a request, and the place to start reading.

mod client;
mod connection;
mod identity;
mod listener;
mod local_responses;
mod pipeline;
mod relay;
mod reporting;
mod response;
mod response_signals;
mod socket;
mod tunnel;
mod upgrade;
mod write_timeouts;

pub use identity::RemoteRunOptions;
pub use listener::Listener;
pub use local_responses::{
    CA_PATH, COUNTS_PATH, FINGERPRINT_MARK, JOURNAL_PROBLEM_HEADER, STARTED_HEADER,
};
pub use upgrade::{RUN_HEADER, RUN_PATH, RUN_PROTOCOL};
