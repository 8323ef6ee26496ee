//! The cookies of one chain of redirects. Some sites redirect to the same URL until a cookie comes back.

use cookie_store::{CookieStore, RawCookie};
use encoding_rs::mem::{decode_latin1, encode_latin1_lossy};
use hyper::header::{HeaderMap, HeaderValue, SET_COOKIE};

use crate::target::Target;

/// The store holds text. Latin-1 turns any bytes into text and back unchanged.
#[derive(Default)]
pub struct Cookies(CookieStore);

impl Cookies {
    pub fn keep(&mut self, target: &Target, headers: &HeaderMap) {
        let lines = headers.get_all(SET_COOKIE).iter();
        let set =
            lines.filter_map(|it| RawCookie::parse(decode_latin1(it.as_bytes()).into_owned()).ok());
        if let Ok(url) = target.to_string().parse() {
            self.0.store_response_cookies(set, &url);
        }
    }

    pub fn header(&self, target: &Target) -> Option<HeaderValue> {
        let url = target.to_string().parse().ok()?;
        let cookies = self.0.get_request_values(&url);
        let pairs: Vec<_> = cookies.map(|(name, value)| format!("{name}={value}")).collect();
        let header = HeaderValue::from_bytes(&encode_latin1_lossy(&pairs.join("; ")));
        header.ok().filter(|_| !pairs.is_empty())
    }
}
