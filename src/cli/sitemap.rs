//! `crawlgate sitemap`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;

use super::GlobalArgs;
use super::identity_args::{IdentityArgs, Spinner};
use super::output::eprint;
use crate::survey::{Progress, Walk};
use crate::util::text::{counted, grouped, printable};

#[derive(clap::Args)]
#[command(
    after_help = "Exit code: 0 if any sitemap could be read, 1 if none could, 2 on an error."
)]
pub struct Args {
    #[command(flatten)]
    identity: IdentityArgs,
    /// Read no more sitemaps than this. Each takes a slot
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    max_sitemaps: usize,
    /// A URL, a host such as shop.example, or the URL of one sitemap
    site: String,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<ExitCode> {
    let mut client = args.identity.client(global, false).await?;
    let spinner = Spinner::start();
    if io::stdout().is_terminal() {
        // The printed URLs show progress well enough.
        spinner.0.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }
    let (site, summary) = client.find(&args.site, false).await?;
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let walk = Walk::of(&mut client, &site, &summary, args.max_sitemaps, |progress| {
        spinner.show(&progress);
        match progress {
            Progress::Allowed(url) => writeln!(out, "{}", printable(url))?,
            Progress::Read(file) => {
                out.flush()?;
                let is_empty = file.urls + file.sitemaps == 0;
                if let Some(problem) =
                    file.problem.as_deref().or(is_empty.then_some("it lists no URL"))
                {
                    spinner.0.suspend(|| eprint(printable(&format!("{}: {problem}", file.url))));
                }
            }
            Progress::Fetching(..) => {}
        }
        Ok(())
    });
    let walk = walk.await?;
    drop(spinner);
    walk.limits_reached.iter().for_each(eprint);
    let allowed =
        format!("{} of {} may be fetched", grouped(walk.allowed), counted(walk.urls, "URL"));
    eprint(match walk.top_exclusions().first() {
        _ if walk.files.is_empty() => format!(
            "the robots.txt of {} names no sitemap, and there is no /sitemap.xml",
            site.origin
        ),
        Some((rule, count)) => {
            format!("{allowed}, with {} ruled out by {}", grouped(*count), printable(rule))
        }
        None => allowed,
    });
    client.finish().await?;
    Ok(u8::from(walk.files.iter().all(|file| file.problem.is_some() && file.urls == 0)).into())
}
