//! Why a value could not be written or read.

use std::fmt::Display;

/// serde quotes what it did not expect, which may be megabytes of anything.
const MAX_MESSAGE: usize = 400;

/// One pointer, so that a small result that may hold one is returned in registers.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.0)]
pub struct Error(Box<Message>);

#[derive(Debug)]
struct Message(String);

impl Error {
    #[cold]
    pub(super) fn new(message: &dyn Display) -> Self {
        let message = message.to_string();
        Self(Box::new(Message(message[..message.floor_char_boundary(MAX_MESSAGE)].into())))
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
