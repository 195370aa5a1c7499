//! The part of [`std::fs`] that an edge uses, on every platform.
//!
//! Natively these are the standard library's own items. In a browser they have the same signatures,
//! and work on the folders that are mounted. The methods of `Path` that touch the disk, such as
//! `exists`, compile there and always fail. So an edge's code calls these functions instead.

#[cfg(target_arch = "wasm32")]
pub(crate) mod mounted;
#[cfg(not(target_arch = "wasm32"))]
mod native;

#[cfg(target_arch = "wasm32")]
pub use mounted::*;
#[cfg(not(target_arch = "wasm32"))]
pub use native::*;
