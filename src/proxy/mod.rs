//! The proxy. `pipeline` is the way of a request, and the place to start reading.

mod admission;
mod client;
mod connection;
mod entrance;
mod fields;
mod gate;
mod own_pages;
mod pipeline;
mod refusal_log;
mod relay;
mod reply;
mod socket;
mod stalls;
mod tunnel;
mod upgrade;
mod visit;
mod withhold;
mod workers;

pub use entrance::Entrance;
pub use gate::Gate;
pub use own_pages::{CA_PATH, COUNTS_PATH, FINGERPRINT_MARK, JOURNAL_PROBLEM_HEADER};
pub use upgrade::{RUN_HEADER, RUN_PATH, RUN_PROTOCOL, RunOptions};
pub use workers::Workers;
