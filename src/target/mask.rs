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
/// One-time codes, which are too short to tell by their looks.
const CODE_ENDINGS: &[&str] = &[
    "authcode",
    "authorizationcode",
    "accesscode",
    "activationcode",
    "confirmationcode",
    "devicecode",
    "invitecode",
    "logincode",
    "oobcode",
    "otpcode",
    "passcode",
    "resetcode",
    "securitycode",
    "verificationcode",
    "verifycode",
];
const MIN_CODE_LENGTH: usize = 4;
/// These hold a secret on one site, and a country or a product on the next.
const NAMES_IF_RANDOM: &[&str] =
    &["code", "sid", "ssid", "connectsid", "oscsid", "zenid", "sess", "state", "tok", "invite"];
/// Some of these are upper-case letters, with too few digits to look random.
const APP_IDS: &[&str] = &["appid", "applicationid"];
const MIN_APP_ID_LENGTH: usize = 16;
const ENDINGS_IF_RANDOM: &[&str] = &[
    "jscode",
    "sessioncode",
    "appid",
    "applicationid",
    "appcode",
    "ticket",
    "nonce",
    "verifier",
    "csrf",
    "xsrf",
    "sessionstate",
    "assertion",
    "samlart",
    "samlresponse",
];
/// Only the start of a value is looked at, so that many keys within one value stay cheap.
const MAX_SAMPLE: usize = 64;
/// Longer than a word or a product code.
const MIN_UNBROKEN: usize = 24;
/// Longer than a barcode or a 64-bit id.
const MIN_HEX_DIGITS: usize = 20;
/// With a letter among them.
const MIN_HEX_DIGITS_WITH_LETTER: usize = 16;
const MIN_JUMBLED: usize = 12;
const MIN_JUMBLED_MIXED_CASE: usize = 10;
/// Model numbers are jumbled too, but in upper case.
const MIN_JUMBLED_UPPER_CASE: usize = 16;

/// Whether `credentials` has taken something out of this URL.
pub fn is_masked(url: &str) -> bool {
    memchr::memchr_iter(b'=', url.as_bytes()).any(|at| url[at..].starts_with("=***"))
}

pub fn credentials(path_and_query: &str) -> Cow<'_, str> {
    let mut masked = String::new();
    let mut copied = 0;
    let mut searched = 0;
    let mut value_end = 0;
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
    // Twice, for a redirect within a redirect.
    let once = percent_decode_str(value).decode_utf8_lossy();
    let url = percent_decode_str(&once).decode_utf8_lossy();
    let mut authorities = url.split("://").skip(1).filter_map(|rest| rest.split('/').next());
    let has_user = authorities.any(|authority| authority.contains('@'));
    let mut pairs = url.split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
    has_user || pairs.any(|(key, value)| is_secret(key, value))
}

fn is_secret(key: &str, value: &str) -> bool {
    if key.len() < 2 || value.is_empty() {
        return false;
    }
    // `X-Api-Key`, `api_key` and `user%5Bpassword%5D` differ only in what this drops.
    let key = percent_decode_str(key).decode_utf8_lossy().to_ascii_lowercase();
    let letters: String = key.chars().filter(char::is_ascii_alphabetic).collect();
    let innermost = key.rsplit_once('[').map_or(&*letters, |it| it.1.trim_end_matches(']'));
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| letters.ends_with(ending));
    SECRET_NAMES.contains(&letters.as_str())
        || letters.contains("apikey")
        || ends_in(SECRET_ENDINGS)
        || value.len() >= LONG && ends_in(SECRET_IF_LONG)
        || value.len() >= MIN_CODE_LENGTH && ends_in(CODE_ENDINGS)
        || ends_in(APP_IDS) && is_upper_case_id(value)
        || (NAMES_IF_RANDOM.contains(&innermost) || ends_in(ENDINGS_IF_RANDOM))
            && looks_random(value)
}

fn looks_random(value: &str) -> bool {
    let own = percent_decode_str(value).take_while(|byte| !b";?".contains(byte));
    let sample: Vec<u8> = own.take(MAX_SAMPLE).collect();
    let words = || sample.split(|byte| !byte.is_ascii_alphanumeric());
    let joined: Vec<u8> = words().flatten().copied().collect();
    let has = |class: fn(&u8) -> bool| joined.iter().any(class);
    let min_hex =
        if has(u8::is_ascii_alphabetic) { MIN_HEX_DIGITS_WITH_LETTER } else { MIN_HEX_DIGITS };
    let jumbled: usize = words().filter(|word| is_jumbled(word)).map(<[u8]>::len).sum();
    let is_long_jumble = match (has(u8::is_ascii_lowercase), has(u8::is_ascii_uppercase)) {
        // In base64, `-` and `_` are digits like any other, and do not separate words.
        (true, true) => joined.len() >= MIN_JUMBLED_MIXED_CASE && is_jumbled(&joined),
        (true, false) => jumbled >= MIN_JUMBLED,
        (false, _) => jumbled >= MIN_JUMBLED_UPPER_CASE,
    };
    is_long_jumble
        || joined.len() >= min_hex && joined.iter().all(u8::is_ascii_hexdigit)
        || words().any(|word| word.len() >= MIN_UNBROKEN)
}

fn is_upper_case_id(value: &str) -> bool {
    let id = &value.as_bytes()[..value.len().min(MAX_SAMPLE)];
    id.len() >= MIN_APP_ID_LENGTH
        && id.iter().any(u8::is_ascii_uppercase)
        && id.iter().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'-'))
}

/// Whether digits, lower case and upper case alternate more often than they do in a name.
fn is_jumbled(word: &[u8]) -> bool {
    let is_change = |pair: &&[u8]| {
        pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
            || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()
    };
    word.windows(2).filter(is_change).count() >= word.len().div_ceil(6).max(2)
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
            ("/a?appid=DRUDMK-ANSZCVFQRT&u=%252F%253Ftoken%253Dx", "/a?appid=***&u=***"),
            ("/a;jsessionid=0123456789AB", "/a;jsessionid=***"),
            ("/key=1?keyword=x&author=y&sessionid=2", "/key=1?keyword=x&author=y&sessionid=2"),
        ] {
            assert_eq!(credentials(sent), written);
        }
    }

    #[test]
    fn under_an_ambiguous_key_only_a_random_value_is_masked() {
        let secrets = "SplxlOBeZQQYbYS6WxSbIA 4%2F0AX4XfWh-k3Jd_9sLqP2mZ b6907d289e10d714a6e8 \
            123e4567-e89b-12d3-a456-426614174000 ST-1856339-aA5Yuvrxzpv8Tau1cYQ7 9f8e7d6c5b4a \
            qkzvhtrmwplxnbcdjfgsyaeuio K7Q2M9X4B8D3F6H1 aBdE-fGh_JkLmn-pQ 1234567890abcdef x7Kp2mQz9R";
        let ordinary = "US 404 12 SW1A%201AA B08N5WRWNW UE55AU7100KXXU SKU-12345-XL 4006381333931 \
            summer-sale-2024-running-shoes iphone-15-pro-256gb SummerSaleCollection PROJ-1234 \
            1234567890123456789 North+Carolina %E6%9D%B1%E4%BA%AC%E9%83%BD%E6%B8%AF%E5%8C%BA";
        for key in
            ["code", "sid", "APPID", "app_id", "ticket", "state", "js_code", "data%5Bcode%5D"]
        {
            for value in secrets.split(' ') {
                let url = format!("/?{key}={value}&q=1");
                assert_eq!(credentials(&url), format!("/?{key}=***&q=1"));
            }
            for value in ordinary.split(' ') {
                let url = format!("/?{key}={value}&q=1");
                assert_eq!(credentials(&url), url);
            }
        }
        let ids = "/?product_code=b6907d289e10d714a6e8&news_id=b6907d289e10d714a6e8";
        assert_eq!(credentials(ids), ids);
    }
}
