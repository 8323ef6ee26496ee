//! Where there is no seccomp.

use std::io;
use std::net::SocketAddr;
use std::process::{Child, Command};

use super::{Findings, Rules};

pub enum Capture {}

impl Capture {
    pub fn start(_: Rules, _: SocketAddr, _: fn(String)) -> anyhow::Result<Self> {
        anyhow::bail!("it needs Linux on x86-64 or 64-bit Arm")
    }

    pub fn spawn(&self, _: Command) -> io::Result<Child> {
        match *self {}
    }

    pub fn finish(self) -> Findings {
        match self {}
    }
}

pub fn outlive(_: Rules) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
