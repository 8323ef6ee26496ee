//! What outlives the process: the state directory, and the SQLite database in it.

mod database;
mod directory;
mod history;
mod pacing;
mod robots;

pub use database::{Pending, Store, StoreError, WhenDamaged};
pub use directory::{StateDir, write_atomically};
pub use history::{History, Traffic, Version};
pub use robots::{MAX_STALE, Stale, StoredCopy};
