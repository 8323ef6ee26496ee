use crate::target::{Origin, Target};

/// The files that a site publishes for crawlers. They are fetched and kept by the same rules.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Document {
    RobotsTxt,
    TdmRep,
}

impl Document {
    fn path(self) -> &'static str {
        match self {
            Self::RobotsTxt => "/robots.txt",
            Self::TdmRep => "/.well-known/tdmrep.json",
        }
    }

    pub fn at(self, origin: &Origin) -> Target {
        Target::at(origin.clone(), self.path())
    }

    /// Whether a URL's path ends in this file's name.
    pub fn is_named_in(self, url: &str) -> bool {
        url.split('?').next().is_some_and(|it| it.ends_with(self.path()))
    }
}
