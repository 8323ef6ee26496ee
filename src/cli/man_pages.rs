//! `crawlgate man-pages`.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};

use super::Cli;

pub fn execute(folder: &Path) -> Result<()> {
    let mut all = Cli::command().disable_help_subcommand(true);
    all.build();
    write_pages(all, folder).with_context(|| format!("cannot write to {}", folder.display()))
}

fn write_pages(mut command: Command, folder: &Path) -> io::Result<()> {
    for inner in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        write_pages(inner.clone(), folder)?;
    }
    // clap_mangen's own synopsis leaves out the values of options, and `--`.
    let usage = command.render_usage().to_string().replace("Usage:", "");
    let page = clap_mangen::Man::new(command.override_usage(usage));
    page.source(concat!("crawlgate ", env!("CARGO_PKG_VERSION"))).generate_to(folder).map(drop)
}
