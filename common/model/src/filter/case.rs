//! Unicode's full case folding, for `ignoring case`.

use super::field::Field;

/// Texts that differ only in case have the same folded form, as `Straße` and `STRASSE` do. None
/// if an ASCII text is folded already.
fn fold(text: &str) -> Option<String> {
    if text.is_ascii() {
        let has_capitals = text.bytes().any(|byte| byte.is_ascii_uppercase());
        return has_capitals.then(|| text.to_ascii_lowercase());
    }
    let mut folded = String::with_capacity(text.len());
    for letter in text.chars().flat_map(char::to_lowercase) {
        // Small letters that share a capital, such as σ and ς, become one by way of it. The dotless
        // ı shares I with i, but is another letter.
        if letter.is_ascii() || letter == 'ı' {
            folded.push(letter);
        } else {
            folded.extend(letter.to_uppercase().flat_map(char::to_lowercase));
        }
    }
    Some(folded)
}

impl Field<'_> {
    /// Folds the case of a text. Other types stay as they are.
    pub(super) fn fold_case(&mut self) {
        if let Self::Text(text) = self
            && let Some(folded) = fold(text)
        {
            *text = folded.into();
        }
    }
}
