//! `crawlgate completions`.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;

#[derive(clap::Args)]
#[command(after_help = "To install them:
  bash  echo 'source <(crawlgate completions bash)' >> ~/.bashrc
  zsh   echo 'source <(crawlgate completions zsh)' >> ~/.zshrc   # after compinit
  fish  echo 'crawlgate completions fish | source' >> ~/.config/fish/config.fish")]
pub struct Args {
    /// The shell to print them for
    shell: Shell,
}

pub fn execute(args: Args) -> Result<()> {
    // The generator would offer hidden commands, and panics at a closed pipe.
    let all = Cli::command();
    let mut shown = clap::Command::new("crawlgate")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|it| !it.is_hide_set()).cloned());
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut shown, "crawlgate", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
