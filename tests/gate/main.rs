//! The real binary against real sockets. Each file is named for the behaviour it pins down.

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod blocks;
mod cache;
mod certificates;
mod commands;
mod crawlers;
mod deny;
mod deploy;
mod domains;
mod faults;
mod fleet;
mod fleet_pacer;
mod fleet_sites;
mod forwarding;
mod full_disk;
mod guard;
mod journal;
mod keep_alive;
mod layers;
mod logging;
mod outcomes;
mod own_fetches;
mod pacing;
mod private_cache;
mod protocols;
mod provenance;
mod redis;
mod reload;
mod replay;
mod review;
mod robots;
mod robots_answers;
mod running;
mod signals;
mod signing;
mod sites;
mod sloppy;
mod steering;
mod stops;
mod survey;
mod teammates;
mod upstreams;
mod vendors;
