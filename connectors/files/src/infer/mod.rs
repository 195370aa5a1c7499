//! Type inference: works out from the whole file what the flags leave unsaid.
//!
//! CSV has no types, and people write numbers and dates in many ways. `1,234` and `03/04/2026` each
//! have two meanings, but another row, such as `2,5` or `13/04/2026`, often shows which convention
//! the file uses. So the first pass shows every row to an `observe` method, which collects
//! [`Evidence`], and values are converted only after that.
//!
//! - [`types`] decides whether a column holds numbers or text.
//! - [`number`] decides the decimal mark, and converts a number to JSON.
//! - [`time`] decides the order of day and month, the unit of a numeric time, and the zone.
//!
//! Three rules hold throughout. A flag overrules the evidence. A conclusion does not depend on the
//! order of the rows. A value that still has two meanings is an error that names the flag to pass.

pub mod number;
pub mod time;
pub mod types;

/// Whether the rows seen so far agree on one question, such as which decimal mark is used.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Evidence<T> {
    #[default]
    None,
    Unanimous(T),
    Mixed,
}

impl<T: Copy + PartialEq> Evidence<T> {
    pub fn add(&mut self, answers: impl IntoIterator<Item = T>) {
        for answer in answers {
            let agrees = *self == Self::None || *self == Self::Unanimous(answer);
            *self = if agrees { Self::Unanimous(answer) } else { Self::Mixed };
        }
    }

    pub fn answer(self) -> Option<T> {
        if let Self::Unanimous(answer) = self { Some(answer) } else { None }
    }
}
