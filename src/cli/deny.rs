//! `crawlgate deny`.

use anyhow::Result;

use super::{GlobalArgs, local, output};
use crate::app::Channel;
use crate::app::protocol::Request;
use crate::config::ConfigDuration;
use crate::gate::deny::{parse_domain, parse_length, parse_why};
use crate::target::is_public_suffix;
use crate::upstream::Denial;
use crate::util::text::{printable, shell_word};

#[derive(clap::Args)]
pub struct Args {
    /// The domain, such as shop.example. Every name under it is stopped. With none, lists the denials
    #[arg(value_parser = parse_domain, value_hint = clap::ValueHint::Hostname, requires = "change")]
    domain: Option<String>,
    /// The reason, which refusals and the journal show. A denial needs one
    #[arg(long, value_name = "TEXT", value_parser = parse_why, group = "change", requires = "domain")]
    why: Option<String>,
    /// End it by itself after this long, such as 7d
    #[arg(long = "for", value_name = "TIME", value_parser = parse_length, requires = "why", conflicts_with = "lift")]
    length: Option<ConfigDuration>,
    /// End the domain's denial
    #[arg(long, group = "change", requires = "domain")]
    lift: bool,
}

pub async fn execute(args: Args, global: &GlobalArgs) -> Result<()> {
    let mut gate = any_gate(global).await?;
    let Some(domain) = args.domain else { return list(gate.call(&Request::Denials).await?) };
    let (text, is_connected) = match args.why {
        Some(why) => {
            if is_public_suffix(&domain) {
                output::eprint(format_args!(
                    "{domain} is a public suffix, so this stops many unrelated sites"
                ));
            }
            let known: Vec<Denial> = gate.call(&Request::Denials).await?;
            if let Some(old) = known.iter().find(|it| it.domain == domain) {
                output::eprint(format_args!(
                    "this replaces a denial {}: {}",
                    old.term(),
                    printable(&old.why)
                ));
            }
            let request = Request::Deny { domain, why, length: args.length.map(|it| it.0) };
            let (denial, is_connected): (Denial, bool) = gate.call(&request).await?;
            let (domain, term) = (&denial.domain, denial.term());
            let lift = format!("crawlgate deny --lift {}{}", shell_word(domain), global.flags());
            (
                format!(
                    "{domain} and every name under it are denied {term}. To end that:\n  {lift}"
                ),
                is_connected,
            )
        }
        None => {
            let request = Request::Lift { domain: domain.clone() };
            let (wider, is_connected): (Option<Denial>, bool) = gate.call(&request).await?;
            let text = match wider {
                Some(wider) => format!(
                    "The denial of {domain} is lifted, but that of {} still covers it.",
                    wider.domain
                ),
                None => format!("{domain} is no longer denied."),
            };
            (text, is_connected)
        }
    };
    if !is_connected {
        output::eprint(
            "the cluster's server is away, so the other gates will learn of this only when it is back",
        );
    }
    Ok(output::print(text)?)
}

/// An emergency stop must not fail because the running gate has other settings.
async fn any_gate(global: &GlobalArgs) -> Result<Channel> {
    let state = global.state()?;
    if let Some((gate, _)) = local::running(&state).await? {
        return Ok(gate);
    }
    output::eprint(format_args!(
        "no gate was running in {}. For a gate with another state directory, give its --config or --state-dir",
        state.path().display()
    ));
    local::attach(global).await
}

fn list(denials: Vec<Denial>) -> Result<()> {
    if denials.is_empty() {
        output::eprint("no domain is denied");
    }
    for denial in denials {
        let since = denial.changed_at.strftime("%F %R UTC");
        let (domain, term, why) = (&denial.domain, denial.term(), printable(&denial.why));
        output::print(format_args!("{domain}  since {since}, {term}: {why}"))?;
    }
    Ok(())
}
