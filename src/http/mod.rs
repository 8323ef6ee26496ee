//! HTTP as every layer needs it: reading headers, and the gate's reasons for refusing a request.

pub mod headers;
pub mod rate_limit;
pub mod refusal;
