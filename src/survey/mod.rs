//! Looking a site over, before a crawl or long after it. Every fetch here is an ordinary request to the gate,
//! so it is judged, paced, guarded and journalled like a crawler's.

mod audit;
mod checklist;
mod client;
mod links;
pub mod recheck;
mod sitemap;
mod walk;

pub use audit::Audit;
pub use client::GateClient;
pub use walk::{Progress, Walk};
