//! Helpers that know nothing about crawling.

pub mod descriptors;
pub mod text;
