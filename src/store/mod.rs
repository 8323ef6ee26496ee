//! What outlives the process: the state directory, and the SQLite database in it.

mod database;
mod directory;
mod pacing;
mod robots;

pub use database::{Pending, Store, StoreError};
pub use directory::{StateDir, write_atomically};
pub use robots::StoredCopy;
