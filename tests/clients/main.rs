//! Real clients and real upstream proxies. `tests/clients/run` installs them and runs this.

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod browser;
mod capture;
mod clock;
mod http2;
mod recipes;
mod scrapy;
mod signing;
mod system;
mod tools;
mod upstreams;
mod waiting;
