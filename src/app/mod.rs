//! A running gate: its wiring, its reloads, its control socket and its stop.

mod control;
pub mod logging;
pub mod protocol;
mod reload;
mod running;
mod socket;
mod upkeep;

pub use running::{App, Role};
pub use socket::{Channel, connect};
