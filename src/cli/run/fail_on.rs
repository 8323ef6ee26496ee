//! `run --fail-on`: what makes a run fail although its command has succeeded. Pure.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::http::refusal::Reason;
use crate::journal::Decision;
use crate::proxy::RunStatus;

pub const EXIT_CODE: u8 = 3;

#[derive(Clone, Copy)]
pub enum FailOn {
    Denied,
    Lost,
    Reason(Reason),
}

impl FailOn {
    pub fn parser() -> impl TypedValueParser<Value = Self> {
        let names = ["denied", "lost"].into_iter().chain(Reason::ALL.iter().map(|it| it.name()));
        PossibleValuesParser::new(names).try_map(|name| match &*name {
            "denied" => Ok(Self::Denied),
            "lost" => Ok(Self::Lost),
            _ => name.parse().map(Self::Reason),
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Lost => "lost",
            Self::Reason(reason) => reason.name(),
        }
    }

    pub fn has_happened(self, status: &RunStatus) -> bool {
        let mut totals = status.summary.0.iter();
        match self {
            Self::Denied => totals.any(|it| matches!(it.0, Decision::Deny | Decision::WouldDeny)),
            Self::Lost => {
                status.lost.is_some_and(|it| it.count > 0) || status.has_lost_handshakes()
            }
            Self::Reason(reason) => totals.any(|it| it.1 == Some(reason)),
        }
    }
}
