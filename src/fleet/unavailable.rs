//! Why the server cannot be used, in words that any client may be shown. Pure.

use redis::RedisError;

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Unavailable {
    #[error("the cluster's server cannot be reached")]
    Unreachable,
    #[error("the cluster's server is out of memory")]
    OutOfMemory,
    #[error("the cluster's server does not accept the gate's user name or password")]
    Password,
    #[error("the ACL of the cluster's server forbids a command or key that the gate needs")]
    Acl,
    #[error("the cluster's server is a read-only replica")]
    ReadOnly,
    #[error("the cluster's server cannot write to its disk")]
    Disk,
    #[error("the cluster's server has too few replicas to take writes")]
    TooFewReplicas,
    #[error("the cluster's server has lost or evicted its data")]
    LostData,
    #[error("the cluster's server says that its clock has leapt forward")]
    ClockLeap,
    #[error("no Sentinel says which server is the cluster's primary")]
    NoSentinel,
    #[error("Sentinel names another primary for the cluster")]
    Failover,
    #[error("the cluster's server refuses the gate's commands")]
    Refused,
}

impl Unavailable {
    pub(super) fn of(error: &anyhow::Error) -> Self {
        let of_redis = |error: &RedisError| {
            let other = if error.code().is_some() { Self::Refused } else { Self::Unreachable };
            Self::in_message(&error.to_string()).unwrap_or(other)
        };
        let named = error.downcast_ref().copied();
        named.or_else(|| error.downcast_ref().map(of_redis)).unwrap_or(Self::Refused)
    }

    /// Matches on the text, since before Redis 7 every error within a script has the code ERR.
    fn in_message(message: &str) -> Option<Self> {
        let phrases = [
            ("when used memory", Self::OutOfMemory),
            ("noauth", Self::Password),
            ("authentication", Self::Password),
            ("wrongpass", Self::Password),
            ("noperm", Self::Acl),
            ("acl failure", Self::Acl),
            ("user executing the script", Self::Acl),
            ("read only", Self::ReadOnly),
            ("misconf", Self::Disk),
            ("noreplicas", Self::TooFewReplicas),
            ("lost its data", Self::LostData),
        ];
        let message = message.to_lowercase();
        phrases.into_iter().find(|(phrase, _)| message.contains(phrase)).map(|(_, cause)| cause)
    }
}
