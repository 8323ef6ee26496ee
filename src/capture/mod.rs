//! Sends a command's connections to the gate, whatever its libraries and its environment.
//!
//! A seccomp filter stops the command at each `connect`, and a supervisor in `run` decides. `rules`
//! is that decision, and is pure. `seccomp` holds this module's `unsafe`. This is a guard against
//! careless clients, and no sandbox: a program that wants to get around it can.

mod rules;

pub use rules::{Findings, Rules};

cfg_select! {
    all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")) => {
        mod filter;
        mod launch;
        mod process;
        mod seccomp;
        mod supervisor;

        pub use launch::{Capture, outlive};
    }
    _ => {
        mod unsupported;

        pub use unsupported::{Capture, outlive};
    }
}
