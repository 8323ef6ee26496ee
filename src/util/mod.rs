//! Helpers that know nothing about crawling.

pub mod descriptors;
pub mod secret_hash;
pub mod text;
