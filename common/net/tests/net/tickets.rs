use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use foreshore_model::ErrorKind::Invalid;
use foreshore_net::{Ticket, secret_hash};

use crate::cluster::{Cluster, assert_fails};

fn ticket() -> Ticket {
    Ticket::new(vec!["core.example:7400".into(), "[::1]:7400".into()], &Cluster::new().authority)
}

#[test]
fn a_ticket_is_one_shell_safe_word_that_survives_copying() {
    let ticket = ticket();
    let word = ticket.to_string();
    assert!(word.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)), "{word}");
    let (head, tail) = word.split_at(72);
    for copied in [word.clone(), format!("\u{feff} {word}\r\n"), format!("{head}\n  {tail}")] {
        assert_eq!(copied.parse(), Ok(ticket.clone()));
    }
}

#[test]
fn a_ticket_carries_urls_as_lines_that_pass_for_addresses() {
    let mut ticket = ticket();
    ticket.urls.add("core.example:7400", "wss://[2001:db8::1]:8443/db");
    let word = ticket.to_string();
    assert_eq!(word.parse(), Ok(ticket));

    // A reader that knows nothing of URLs refuses a ticket unless each line is a host and a port.
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(&word[4..]).unwrap();
    let lines = Vec::from_iter(str::from_utf8(&bytes[52..bytes.len() - 4]).unwrap().lines());
    assert_eq!(lines, ["core.example:7400", "wss|//[2001|db8||1]|8443/db:1", "[::1]:7400"]);
}

#[test]
fn a_ticket_cut_or_mistyped_anywhere_is_refused_without_being_shown() {
    let word = ticket().to_string();
    for at in 0..word.len() {
        let mut mistyped = word.clone();
        mistyped.replace_range(at..=at, if &word[at..=at] == "A" { "B" } else { "A" });
        for text in [&word[..at], &mistyped] {
            let error = assert_fails(text.parse::<Ticket>(), Invalid, "cut short or mistyped");
            assert!(!error.message().contains(&word[50..58]));
        }
    }
}

#[test]
fn tickets_differ_only_in_a_secret_that_debug_hides() {
    let cluster = Cluster::new();
    let [one, other] = [(); 2].map(|()| Ticket::new(Vec::new(), &cluster.authority));
    assert_eq!(one.authority(), cluster.authority.fingerprint());
    assert_ne!(secret_hash(one.secret()), secret_hash(other.secret()));
    assert_eq!(format!("{one:?}"), format!("{other:?}"));
}
