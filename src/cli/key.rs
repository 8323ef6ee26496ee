//! `crawlgate key`.

use std::fs::{DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use serde_json::json;

use super::{GlobalArgs, output};
use crate::config::ConfigDuration;
use crate::gate::deny::parse_length;
use crate::signing::{DIRECTORY_PATH, Directory, Key};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an Ed25519 key that only you can read, and print its id
    New { file: PathBuf },
    /// Print the signed headers and the body that a static host must serve
    Directory {
        /// The directory of this crawler's signature_agent [default: that of [identity]]
        #[arg(long, value_name = "NAME")]
        crawler: Option<String>,
        /// How long its signatures hold
        #[arg(long = "for", value_name = "TIME", value_parser = parse_length, default_value = "90d")]
        length: ConfigDuration,
        /// Print one object, with `url`, `expires`, `headers` and `body`
        #[arg(long)]
        json: bool,
    },
}

pub fn execute(command: Command, global: &GlobalArgs) -> Result<()> {
    let (crawler, length, as_json) = match command {
        Command::New { file } => return new(&file),
        Command::Directory { crawler, length, json } => (crawler, length.0, json),
    };
    let settings = global.source()?.load()?;
    let signer = match crawler {
        Some(name) => settings
            .crawlers()
            .find(|it| it.name == name)
            .with_context(|| format!("no [[crawler]] is named `{name}`"))?
            .signer
            .as_deref(),
        None => settings.signers().next(),
    };
    let agent = &signer
        .context(
            "there is no key to publish: set identity.signing_key and identity.signature_agent",
        )?
        .agent;
    let (now, url) = (Timestamp::now(), format!("{agent}{DIRECTORY_PATH}"));
    let expires =
        now.checked_add(length).context("--for is too long")?.strftime("%FT%TZ").to_string();
    let Directory { headers, body } = Directory::new(agent, settings.signers(), now, length);
    if as_json {
        let headers: serde_json::Map<_, _> =
            headers.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        return Ok(output::print(
            json!({"url": url, "expires": expires, "headers": headers, "body": body}),
        )?);
    }
    headers.iter().try_for_each(|(name, value)| output::print(format_args!("{name}: {value}")))?;
    output::print(format_args!("\n{body}"))?;
    output::eprint(format_args!(
        "serve these headers and this body at {url}, and replace them before {expires}"
    ));
    Ok(())
}

fn new(path: &Path) -> Result<()> {
    let pem = Key::generate_pem().map_err(|_| anyhow!("the system has no randomness"))?;
    let folder = path.parent().unwrap_or(Path::new(""));
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot make {}", folder.display()))?;
    let created = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    let mut file = created.with_context(|| format!("cannot make {}", path.display()))?;
    let written = file.write_all(pem.as_bytes()).and_then(|()| file.sync_all());
    written
        .inspect_err(|_| drop(std::fs::remove_file(path)))
        .with_context(|| format!("cannot write {}", path.display()))?;
    output::print(Key::from_pem(&pem).map_err(|why| anyhow!(why))?.id)?;
    output::eprint(format_args!(
        "made {}. Name it as identity.signing_key, beside identity.signature_agent",
        path.display()
    ));
    Ok(())
}
