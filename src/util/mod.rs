//! Helpers that know nothing about crawling.

pub mod blocking;
pub mod descriptors;
pub mod secret_hash;
pub mod text;
