//! Why a value could not be written or read.

use std::fmt::Display;

/// serde quotes what it did not expect, which may be megabytes of anything.
const MAX_MESSAGE: usize = 400;

/// Only a message, so that a result that may hold one is small.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<str>);

impl Error {
    #[cold]
    pub(super) fn new(message: &dyn Display) -> Self {
        let message = message.to_string();
        Self(message[..message.floor_char_boundary(MAX_MESSAGE)].into())
    }
}

impl serde::ser::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(&message)
    }
}

impl serde::de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(&message)
    }
}
