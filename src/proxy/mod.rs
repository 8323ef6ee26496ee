//! The proxy: what faces the clients. `pipeline` is the way of a request, and the place to start reading.

mod bad_url;
mod captured;
mod client;
mod connection;
mod downgrade;
mod final_url;
mod heartbeat;
mod hints;
mod identity;
mod listener;
mod local_responses;
mod pipeline;
mod relay;
mod reporting;
mod response;
mod response_signals;
mod run;
mod run_outcome;
mod socket;
mod socks;
mod teammate;
mod tunnel;
mod upgrade;
mod write_timeouts;

pub use captured::preamble;
pub use identity::RemoteRunOptions;
pub use listener::Listener;
pub use local_responses::{CA_PATH, FINGERPRINT_MARK};
pub use run::{HandshakeFailure, RunStatus};
pub use teammate::{ASK_PATH, Ask, Question, Reply};
pub use upgrade::{RUN_HEADER, RUN_PATH, RUN_PROTOCOL};
