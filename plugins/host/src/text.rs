//! Text that a plugin wrote, made fit for a log or a terminal.

/// The most bytes shown of one log line or error message.
const SHOWN: usize = 2048;

/// Keeps `text` to one bounded line that cannot move a cursor or reorder what follows it.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        if shown.len() >= SHOWN {
            shown.push('…');
            break;
        }
        let rearranges = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || rearranges {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_the_rest_is_kept() {
        assert_eq!(printable("é \"a\"\n\x1b[2J\u{202e}"), r#"é "a"\n\u{1b}[2J\u{202e}"#);
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(printable(&"é".repeat(SHOWN)), "é".repeat(SHOWN / 2) + "…");
        assert_eq!(printable(&"a".repeat(SHOWN)), "a".repeat(SHOWN));
    }
}
