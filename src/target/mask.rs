//! Keeps credentials in a URL out of the journal and the log.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

const SECRET_NAMES: &[&str] = &["key", "sig", "pwd", "pass", "auth", "jwt", "otp", "pw", "hmac"];
const SECRET_ENDINGS: &[&str] = &[
    "token",
    "secret",
    "password",
    "passwd",
    "passphrase",
    "signature",
    "credential",
    "credentials",
    "authorization",
    "apikey",
    "accesskey",
    "accesskeyid",
    "secretkey",
    "privatekey",
    "authkey",
    "appkey",
    "subscriptionkey",
];
const SECRET_IF_LONG: &[&str] = &["sessionid", "sessid", "session", "key"];
/// A shorter value is a counter or a sort key, which a reviewer wants to see.
const LONG: usize = 8;

pub fn credentials(path_and_query: &str) -> Cow<'_, str> {
    let mut masked = String::new();
    let mut copied = 0;
    let (mut searched, mut value_end) = (0, 0);
    for equals in memchr::memchr_iter(b'=', path_and_query.as_bytes()) {
        if equals < copied {
            continue;
        }
        let before = &path_and_query[searched..equals];
        searched = equals;
        let Some(key) = before.rfind(['?', '&', ';']).map(|at| &before[at + 1..]) else {
            continue;
        };
        // A key after a `;` or `?` lies within the value before it, which has been looked into.
        let is_new_value = value_end <= equals;
        if is_new_value {
            value_end =
                path_and_query[equals..].find('&').map_or(path_and_query.len(), |at| equals + at);
        }
        let value = &path_and_query[equals + 1..value_end];
        if is_secret(key, value) || is_new_value && holds_a_secret(value) {
            masked.push_str(&path_and_query[copied..=equals]);
            masked.push_str("***");
            copied = value_end;
        }
    }
    if copied == 0 { path_and_query.into() } else { (masked + &path_and_query[copied..]).into() }
}

/// Whether a value is itself a URL with credentials, encoded or not.
fn holds_a_secret(value: &str) -> bool {
    if !value.contains(['%', '@']) {
        return false;
    }
    let url = percent_decode_str(value).decode_utf8_lossy();
    let has_user = url
        .split("://")
        .skip(1)
        .any(|rest| rest.split('/').next().is_some_and(|it| it.contains('@')));
    let mut pairs = url.split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
    has_user || pairs.any(|(key, value)| is_secret(key, value))
}

fn is_secret(key: &str, value: &str) -> bool {
    if key.len() < 2 || value.is_empty() {
        return false;
    }
    // `X-Api-Key`, `api_key` and `user%5Bpassword%5D` differ only in what this drops.
    let letters: String = percent_decode_str(key)
        .filter(u8::is_ascii_alphabetic)
        .map(|byte| char::from(byte.to_ascii_lowercase()))
        .collect();
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| letters.ends_with(ending));
    SECRET_NAMES.contains(&letters.as_str())
        || letters.contains("apikey")
        || ends_in(SECRET_ENDINGS)
        || value.len() >= LONG && ends_in(SECRET_IF_LONG)
}

#[cfg(test)]
mod tests {
    use super::credentials;

    #[test]
    fn secret_values_are_masked_and_the_rest_is_kept() {
        for (sent, written) in [
            ("/a?api_key=s3&q=1&Access-Token=a=b", "/a?api_key=***&q=1&Access-Token=***"),
            (
                "/a?user%5Bpassword%5D=x&X-Amz-Signature=y",
                "/a?user%5Bpassword%5D=***&X-Amz-Signature=***",
            ),
            ("/a?next=/b?token=s3&page=2", "/a?next=/b?token=***&page=2"),
            (
                "/a?u=http://bob:pw@b.test/&next=%2Fb%3Ftoken%3Dx&q=a%20b",
                "/a?u=***&next=***&q=a%20b",
            ),
            (
                "/a?consumer_key=0123456789&sort_key=name&api_key_v2=x",
                "/a?consumer_key=***&sort_key=name&api_key_v2=***",
            ),
            ("/a?pw=x&id=1&q=1;u=a://b/;v=a://c:d@e", "/a?pw=***&id=1&q=***"),
            ("/a;jsessionid=0123456789AB", "/a;jsessionid=***"),
            ("/key=1?keyword=x&author=y&sessionid=2", "/key=1?keyword=x&author=y&sessionid=2"),
        ] {
            assert_eq!(credentials(sent), written);
        }
    }
}
