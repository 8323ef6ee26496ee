//! The tokens of this account's latest runs at a team's gate. With one, a client that has no password can read that run.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::remote::Remote;
use crate::journal::Id;
use crate::review::LAST_RUN;
use crate::store::write_atomically;
use crate::tls::sha256_hex;

const MAX_KEPT: usize = 1000;

fn folder(remote: &Remote) -> Result<PathBuf> {
    Ok(remote.folder()?.join("runs").join(&sha256_hex(remote.crawler().as_bytes())[..16]))
}

/// Oldest first.
fn ids(remote: &Remote) -> Result<Vec<String>> {
    let files = fs::read_dir(folder(remote)?).into_iter().flatten().flatten();
    let names = files.filter_map(|it| it.file_name().into_string().ok());
    let mut ids: Vec<_> = names.filter(|it| is_id(it)).collect();
    ids.sort();
    Ok(ids)
}

fn is_id(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_hexdigit())
}

pub fn remember(remote: &Remote, id: &str, token: u128) -> Result<()> {
    anyhow::ensure!(is_id(id), "the gate gave the run an id that is not hexadecimal");
    let folder = folder(remote)?;
    let written = fs::create_dir_all(&folder)
        .and_then(|()| write_atomically(&folder.join(id), token.to_string().as_bytes(), 0o600));
    written.with_context(|| format!("cannot write in {}", folder.display()))?;
    ids(remote)?
        .iter()
        .rev()
        .skip(MAX_KEPT)
        .for_each(|old| drop(fs::remove_file(folder.join(old))));
    Ok(())
}

/// The id and token of that run, or if none is named, of the latest that began before `record`.
pub fn find(
    remote: &Remote,
    run: Option<&str>,
    record: Option<Id>,
) -> Result<Option<(String, u128)>> {
    let is_wanted = |id: &String| {
        run.is_none_or(|it| it == LAST_RUN || it == id)
            && record.is_none_or(|it| *id < it.to_string())
    };
    let Some(id) = ids(remote)?.into_iter().rfind(is_wanted) else { return Ok(None) };
    let token = fs::read_to_string(folder(remote)?.join(&id)).ok().and_then(|it| it.parse().ok());
    Ok(token.map(|token| (id, token)))
}
