//! Looking a site over before a crawl. Every fetch here is an ordinary request to the gate,
//! so it is judged, paced, guarded and journalled like a crawler's.

mod audit;
mod checklist;
mod links;
mod scout;
mod sitemap;
mod walk;

pub use audit::Audit;
pub use scout::Scout;
pub use walk::{Progress, Walk};
