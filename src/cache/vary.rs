//! Which requests a stored response is for (RFC 9111 4.1).

use hyper::header::{self, HeaderMap, HeaderName};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::wishes::is_credential;
use crate::headers;

/// The request fields that select a response: those that it names, and those that sites
/// negotiate on without saying so. The User-Agent is part of the key already.
pub fn names(response: &HeaderMap) -> Vec<HeaderName> {
    let named = headers::list(response, header::VARY).filter_map(|name| name.parse().ok());
    let coding = response.contains_key(header::CONTENT_ENCODING).then_some(header::ACCEPT_ENCODING);
    let mut names: Vec<HeaderName> =
        named.chain(coding).chain([header::ACCEPT, header::ACCEPT_LANGUAGE]).collect();
    names.retain(|name| name != header::USER_AGENT);
    names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    names.dedup();
    names
}

/// Equal for requests that agree in those fields, and in any credentials.
pub fn digest(names: &[HeaderName], request: &HeaderMap, has_credentials: bool) -> u64 {
    let credentials =
        request.keys().take_while(|_| has_credentials).filter(|name| is_credential(name));
    let present = names.iter().filter(|&name| request.contains_key(name)).chain(credentials);
    present.fold(0, |digest, name| {
        let digest = xxh3_64_with_seed(name.as_ref(), digest);
        let ignores_case = matches!(*name, header::ACCEPT_LANGUAGE | header::ACCEPT_ENCODING);
        // Several lines are one list, and the space around its commas means nothing.
        let members = request
            .get_all(name)
            .iter()
            .flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
        members.map(<[u8]>::trim_ascii).fold(digest, |digest, member| match ignores_case {
            true => xxh3_64_with_seed(&member.to_ascii_lowercase(), digest),
            false => xxh3_64_with_seed(member, digest),
        })
    })
}
