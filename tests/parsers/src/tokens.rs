//! A user's JSON Web Token. The input is tried as its text. It is also signed, by the issuer and by a
//! stranger, with its first line as the header and the rest as the claims.

/// Compiled from the server's file, since linking that crate would have the fuzzer build a whole node.
#[path = "../../../common/server/src/users/jwt.rs"]
mod jwt;

use std::sync::LazyLock;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore_model::ErrorKind::{Denied, Expired};
use foreshore_model::user::{Issuer, Jwt, KeyMaterial, KeySource, PublicKey};
use foreshore_model::{Claims, Error, Grant, Role, Scope, Scopes, Timestamp};
use foreshore_state::{Catalog, Entry};
use ring::signature::{Ed25519KeyPair, KeyPair};

use self::jwt::{Refusal, Verified};
use crate::{Budget, Parser, accepted, first_line};

pub const TOKENS: Parser = Parser { seeds, check };

/// An object can be five bytes, and is a node of a B-tree in memory.
const BUDGET: Budget = Budget { fixed: 16 << 10, per_byte: 160 };
const NOW: Timestamp = Timestamp::from_micros(1_000_000_000);

/// The issuer's, and a stranger's.
static PAIRS: LazyLock<[Ed25519KeyPair; 2]> =
    LazyLock::new(|| [1, 2].map(|seed| Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()));

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    let x = BASE64_URL_SAFE_NO_PAD.encode(PAIRS[0].public_key());
    let own = Grant { read: Scopes::only(Scope::new("notes", "{sub}/")), ..Grant::default() };
    let issuer = Issuer {
        name: "idp".into(),
        issuer: "https://id".into(),
        audience: "app".into(),
        source: KeySource::Discovery,
        keys: vec![PublicKey { id: Some("k".into()), material: KeyMaterial::EdDsa { x } }],
        grant: own.read_where(Scope::new("tasks", ""), "team in {teams}"),
        revoked: Default::default(),
    };
    let mut catalog = Catalog::default();
    catalog.observe(&Entry::Issuer("idp").key(), Some(&Entry::encode(&issuer))).unwrap();
    catalog
});

fn seeds() -> Vec<Vec<u8>> {
    let person = r#""sub":"auth0|5f7c8ec7c33c6c004bbafe82","name":"Annabel de la Fontaine-Smith",
        "teams":["research and development","night shift of the northern warehouse",7]"#;
    [
        (r#"{"alg":"EdDSA","kid":"k"}"#, r#""aud":"app","exp":2000"#),
        (r#"{"alg":"EdDSA","typ":"at+jwt"}"#, r#""aud":["other","app"],"nbf":999,"exp":1000.5"#),
    ]
    .map(|(header, rest)| {
        format!("{header}\n{{\"iss\":\"https://id\",{rest},{person}}}").into_bytes()
    })
    .into()
}

fn check(input: &[u8]) -> bool {
    let (header, claims) = first_line(input);
    let signed = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".");
    let [genuine, forged] = PAIRS.each_ref().map(|pair| {
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(pair.sign(signed.as_bytes())))
    });
    for text in [&*String::from_utf8_lossy(input), &*forged, &*format!("{signed}.")] {
        assert!(verify(text).is_none(), "the issuer has not signed it");
    }
    let Some(Verified { name, user, expires_at, key }) = verify(&genuine) else { return false };
    let [header, claims] = [header, claims].map(|it| serde_json::from_slice::<Claims>(it).unwrap());
    assert!(header["alg"] == "EdDSA" && claims["iss"] == "https://id");
    assert!(expires_at > NOW && claims["exp"].as_f64() > Some(1_000.0));

    let issuer = CATALOG.issuer("idp").unwrap();
    assert_eq!(key.as_ref(), Some(&issuer.keys[0].material));
    if let Some(member) = accepted(issuer.member(Role::Client, user), Denied) {
        assert_eq!(member.name, name);
        // No subject has a control character.
        assert!(!member.grant.read.covers("notes", "\n/1"), "a claim has widened the grant");
    }
    true
}

fn verify(text: &str) -> Option<Verified> {
    let (token, catalog) = (Jwt::new(text), &*CATALOG);
    let outcome = BUDGET.hold(text.len(), || jwt::verify(&token, catalog, NOW));
    if let Err(Refusal::UnknownKey(issuer) | Refusal::WrongKey(issuer, _)) = &outcome {
        assert_eq!(issuer, "idp");
    }
    let outcome = outcome.map_err(Error::from);
    let is_late = outcome.as_ref().is_err_and(|error| error.kind() == Expired);
    accepted(outcome, if is_late { Expired } else { Denied })
}
