//! Messages on a stream. `format` says what a frame's bytes are, and a reader and a writer move them.
//!
//! Requests and replies have functions that are not generic, so that the code for their many variants
//! is compiled only in this crate.

pub(crate) mod format;
mod reader;
mod writer;

pub use format::{Frames, MAX_FRAME, decode_request};
pub use reader::FrameReader;
pub use writer::FrameWriter;
