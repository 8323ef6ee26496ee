//! Gives notice before retention deletes records that a manifest may still need.

use std::fs;
use std::io::{self, BufRead};
use std::path::PathBuf;
use std::time::Duration;

use super::files::{Segment, Start, Stream};

impl Segment {
    /// Made when the file is first found to be near a limit. It is empty unless the file has such records.
    pub(super) fn notice_path(&self) -> PathBuf {
        self.index_path().with_extension("notice")
    }

    fn has_purposes(&self) -> io::Result<bool> {
        let Some(opened) = self.open(Start::Beginning)?.filter(|_| self.stream != Stream::Own)
        else {
            return Ok(false);
        };
        let finder = memchr::memmem::Finder::new(r#""purposes":["#);
        Ok(opened.lines.split(b'\n').map_while(Result::ok).any(|line| finder.find(&line).is_some()))
    }

    /// Gives notice once. Returns how long ago that was, or `None` if the file needs none.
    pub(super) fn give_notice(&self) -> io::Result<Option<Duration>> {
        let path = self.notice_path();
        if !path.exists() {
            let has_purposes = self.has_purposes()?;
            if has_purposes {
                tracing::warn!("{}", notice_in_words(self.last.unwrap_or(self.first)));
            }
            path.parent().map(fs::create_dir_all).transpose()?;
            fs::write(&path, if has_purposes { "purposes\n" } else { "" })?;
        }
        let file = path.metadata()?;
        Ok((file.len() > 0).then_some(file.modified()?.elapsed().unwrap_or_default()))
    }
}

fn notice_in_words(until: jiff::Timestamp) -> String {
    format!(
        "the journal will soon delete records of pages that were taken for a declared purpose, up to {}. To keep a list of those pages, run `crawlgate manifest`",
        until.strftime("%F %T UTC")
    )
}

/// The notice that stands for a journal, if any does.
pub fn standing_notice(journal: &std::path::Path) -> Option<String> {
    let segments = Segment::list(journal).ok()?.into_iter();
    let noticed = segments.filter(|it| it.notice_path().metadata().is_ok_and(|it| it.len() > 0));
    noticed.filter_map(|it| it.last).max().map(notice_in_words)
}
