//! A ticket. The input is tried as its text, and as the bytes that its checksum covers.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore_model::ErrorKind::Invalid;
use foreshore_net::Ticket;

use crate::{Budget, Parser, accepted};

pub const TICKETS: Parser = Parser { seeds, check };

/// An empty address is one byte, and a `String` in a list that grows by doubling.
const BUDGET: Budget = Budget { fixed: 1 << 10, per_byte: 48 };
/// The fingerprint and the secret.
const FIXED_BYTES: u8 = 32 + 20;

fn seeds() -> Vec<Vec<u8>> {
    let body = |addresses: &str| Vec::from_iter((0..FIXED_BYTES).chain(addresses.bytes()));
    let two = body("core.example:7400\n[::1]:7400\n");
    let with_url = body("core.example:7400\nwss|//core.example|8443/db:1\n");
    vec![body(""), body("10.0.0.1:7400\n"), text(&two).into(), two, with_url]
}

fn text(body: &[u8]) -> String {
    let checked = [body, &blake3::hash(body).as_bytes()[..4]].concat();
    format!("fst1{}", BASE64_URL_SAFE_NO_PAD.encode(checked))
}

fn check(input: &[u8]) -> bool {
    let (as_text, as_body) = (read(&String::from_utf8_lossy(input)), read(&text(input)));
    if let Some(ticket) = &as_body {
        assert_eq!(ticket.secret(), &input[32..FIXED_BYTES.into()]);
    }
    as_text.is_some() || as_body.is_some()
}

fn read(text: &str) -> Option<Ticket> {
    let parsed = BUDGET.hold(text.len(), || text.parse::<Ticket>());
    if let Err(error) = &parsed {
        let is_fixed = |sample: &str| sample.parse::<Ticket>().as_ref() == Err(error);
        assert!(is_fixed("") || is_fixed("fst1"), "{error:?} may quote a secret");
    }
    let ticket = accepted(parsed, Invalid)?;
    let word = ticket.to_string();
    assert!(word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)));
    let (head, tail) = word.split_at(word.len() / 2);
    assert_eq!(format!("\u{feff}{head}\r\n {tail}\n").parse().as_ref(), Ok(&ticket));
    Some(ticket)
}
