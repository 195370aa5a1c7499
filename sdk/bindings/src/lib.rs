//! What the Python and JavaScript packages do in Rust, apart from talking to their interpreters.
//!
//! It starts no task and reads no clock, so it also builds for a browser. Whoever calls it drives
//! its futures.

pub mod arguments;
pub mod immediate;
pub mod javascript;
pub mod keywords;
pub mod requests;
pub mod subscription;
pub mod tokens;
