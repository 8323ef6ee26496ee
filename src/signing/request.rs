//! Signs a request.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;

use super::key::Coverage;
use super::{Form, Signer};
use crate::http::headers;

const SIGNATURE: HeaderName = HeaderName::from_static("signature");
const SIGNATURE_INPUT: HeaderName = HeaderName::from_static("signature-input");
const SIGNATURE_AGENT: HeaderName = HeaderName::from_static("signature-agent");
const TAG: &str = "web-bot-auth";
const VALID_SECONDS: i64 = 60;

impl Signer {
    /// Returns whether it has signed. A request with a signature of its own is left alone.
    pub fn sign(
        &self,
        fields: &mut HeaderMap,
        authority: &str,
        form: Form,
        now: Timestamp,
    ) -> bool {
        if form == Form::Off
            || fields.contains_key(SIGNATURE)
            || fields.contains_key(SIGNATURE_INPUT)
        {
            return false;
        }
        let agent = ["\"", &self.agent, "\""].concat();
        let (covered, before) = match form {
            Form::Ietf => (r#""signature-agent";key="sig1""#, "sig1="),
            _ => (r#""signature-agent""#, ""),
        };
        let (components, created) =
            (&[(r#""@authority""#, authority), (covered, &*agent)], now.as_second());
        let [input, signature] = self.keys[0].sign(Coverage {
            label: "sig1",
            components,
            tag: TAG,
            created,
            expires: created + VALID_SECONDS,
        });
        for (name, value) in [
            (SIGNATURE_AGENT, [before, &agent].concat()),
            (SIGNATURE_INPUT, input),
            (SIGNATURE, signature),
        ] {
            fields.insert(
                name,
                HeaderValue::try_from(value).expect("an origin and base64 are ASCII"),
            );
        }
        true
    }
}

pub fn is_signature_field(name: &HeaderName) -> bool {
    matches!(name.as_str(), "signature" | "signature-input" | "signature-agent")
}

/// Whether a request is signed, and only to name its bot. Any other signature may be a user's credential.
pub fn has_bot_signature(fields: &HeaderMap) -> bool {
    let mut inputs = headers::list(fields, SIGNATURE_INPUT).peekable();
    inputs.peek().is_some() && inputs.all(|it| it.contains(r#"tag="web-bot-auth""#))
}
