//! `crawlgate manifest`.

use std::io::{self, Write};

use anyhow::Result;

use super::GlobalArgs;
use super::output::eprint;
use super::remote::Line;
use super::scope::Scope;
use crate::proxy::{Question, Reply};
use crate::review::ManifestFormat;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// summary is material for the EU's summary of training data
    #[arg(long, value_enum, default_value_t = ManifestFormat::Jsonl)]
    format: ManifestFormat,
}

pub async fn execute(Args { scope, format }: Args, global: &GlobalArgs) -> Result<()> {
    let (query, print) = (scope.query()?, |text: &str| io::stdout().write_all(text.as_bytes()));
    let Some(remote) = scope.remote(global)? else {
        let warnings = scope.journals(global, false).await?.manifest(query, format, print)?;
        warnings.into_iter().for_each(eprint);
        return Ok(());
    };
    let each = |line: Line| match line {
        Line::Reply(Reply::Text(text)) => Ok(print(&text)?),
        _ => Ok(()),
    };
    scope.ask(&remote, Question::Manifest { query, format }, each).await
}
