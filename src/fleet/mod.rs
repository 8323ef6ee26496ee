//! What a fleet of gates shares through Redis or Valkey.
//!
//! The server holds numbers and compares them, on its own clock. Which clocks a request has, how
//! long a pause is and which request goes next in a gate are decided by the same code as in one gate.

mod clock;
mod copies;
mod leases;
mod log;
mod replicas;
mod server;
mod session;
mod unavailable;

pub use copies::Claimed;
pub use leases::{Lease, LeaseRequest, Offer, Pairing, SharedPause};
pub use session::{Event, Fleet};
pub use unavailable::Unavailable;
