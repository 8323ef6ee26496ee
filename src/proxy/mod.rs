//! The proxy. `pipeline` is the way of a request, and the place to start reading.

mod admission;
mod client;
mod connection;
mod fields;
mod gate;
mod listener;
mod local_responses;
mod pipeline;
mod refusal_log;
mod relay;
mod response;
mod response_signals;
mod socket;
mod tunnel;
mod upgrade;
mod visit;
mod workers;
mod write_timeouts;

pub use gate::Gate;
pub use listener::Listener;
pub use local_responses::{
    CA_PATH, COUNTS_PATH, FINGERPRINT_MARK, JOURNAL_PROBLEM_HEADER, STARTED_HEADER,
};
pub use upgrade::{RUN_HEADER, RUN_PATH, RUN_PROTOCOL, RemoteRunOptions};
pub use workers::Workers;
