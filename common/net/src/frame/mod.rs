//! Messages on a stream. `format` says what a frame's bytes are, and a reader and a writer move them.

pub(crate) mod format;
mod reader;
mod writer;

pub use format::{Frames, MAX_FRAME};
pub use reader::FrameReader;
pub use writer::FrameWriter;
