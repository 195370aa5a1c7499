//! How an import reports trouble.
//!
//! A [`RowError`] concerns one row, and reading can continue after it. An [`Error`] ends the
//! import. A note, sent through [`Notify`], only says what was inferred or skipped.

use std::fmt::Display;
use std::rc::Rc;

use foreshore_model::Error;

/// Why one row cannot be imported.
#[derive(Clone, Debug, PartialEq)]
pub struct RowError {
    pub why: String,
    /// The row is well formed, but has two meanings until a flag picks one.
    pub ambiguous: bool,
}

impl RowError {
    pub fn new(why: impl Into<String>) -> Self {
        Self { why: why.into(), ambiguous: false }
    }

    pub fn ambiguous(why: impl Into<String>) -> Self {
        Self { why: why.into(), ambiguous: true }
    }

    /// The reader replaces this with an error that names the encoding.
    pub fn not_utf8() -> Self {
        Self::new("the row is not UTF-8")
    }

    pub fn context(self, place: impl Display) -> Self {
        Self { why: format!("{place}: {}", self.why), ..self }
    }
}

impl From<Error> for RowError {
    fn from(error: Error) -> Self {
        Self::new(error.message())
    }
}

pub fn at_line(line: u64, why: impl Display) -> Error {
    Error::invalid(format!("line {line}: {why}"))
}

/// Receives notes for the user about what was inferred or skipped.
pub type Notify = Rc<dyn Fn(String)>;

/// Discards notes. Later passes would repeat those of the first.
pub fn silent() -> Notify {
    Rc::new(drop)
}
