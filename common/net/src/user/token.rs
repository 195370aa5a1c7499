//! What a client reads in its own token. It checks no signature: only a node believes a token.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foreshore_model::user::Jwt;
use foreshore_model::{Error, Result, Timestamp, limits};
use serde::{Deserialize, Serialize};

/// A user, as OpenID Connect identifies one. A subject is unique only within its issuer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct UserId {
    pub issuer: String,
    pub subject: String,
}

impl fmt::Display for UserId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {:?}", self.subject, self.issuer)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct UserToken {
    pub jwt: Jwt,
    pub user: UserId,
    pub expires_at: Timestamp,
}

#[derive(Deserialize)]
struct Claims {
    iss: String,
    sub: String,
    exp: f64,
}

impl UserToken {
    /// No error quotes the text.
    pub fn read(text: &str) -> Result<Self> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        limits::JWT.check(text.len())?;
        let [_, payload, _] = Vec::from_iter(text.splitn(4, '.'))[..] else {
            return Err(Error::invalid(
                "the token is not a signed JWT; an opaque access token will not do, so ask the \
                 provider for one with an audience, or give the ID token",
            ));
        };
        let json = URL_SAFE_NO_PAD.decode(payload).unwrap_or_default();
        let Claims { iss, sub, exp } = serde_json::from_slice(&json).map_err(|_| {
            Error::invalid("the token is cut short, or lacks one of the claims iss, sub and exp")
        })?;
        let user = UserId { issuer: iss, subject: sub };
        let expires_at = Timestamp::from_micros((exp * 1e6) as i64);
        Ok(Self { jwt: Jwt::new(text), user, expires_at })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn jwt(claims: &str) -> String {
        format!("e30.{}.SECRET", URL_SAFE_NO_PAD.encode(claims))
    }

    #[test]
    fn a_token_says_whose_it_is_and_when_it_expires() {
        let text = jwt(r#"{"aud":["a"],"iss":"https://id","sub":"ann","exp":1.5}"#);
        let token = UserToken::read(&format!("{text}\n")).unwrap();
        assert_eq!(token.user.to_string(), r#""ann" of "https://id""#);
        assert_eq!((token.jwt.as_str(), token.expires_at.as_micros()), (&*text, 1_500_000));
        assert!(!format!("{token:?}").contains("SECRET"));
    }

    #[test]
    fn other_text_is_refused_and_not_quoted() {
        for text in [
            "SECRET".to_owned(),
            "a.b.c.d.SECRET".to_owned(),
            "SECRET".repeat(1 << 20),
            jwt(r#"{"iss":"i","sub":"ann"}"#),
            jwt(r#"{"iss":"i","sub":"ann","exp":"SECRET"}"#),
            jwt(r#"{"iss":"i","sub":"ann","sub":"bob","exp":1}"#),
        ] {
            assert!(!UserToken::read(&text).unwrap_err().message().contains("SECRET"));
        }
    }
}
