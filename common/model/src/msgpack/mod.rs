//! MessagePack for serde, in the one form that Foreshore uses: a structure is a map by field name,
//! and an enum is its variant's name, or a map from that name to its content.
//!
//! Every request and reply passes through here, which is why it is not left to `rmp-serde`. That
//! crate writes the same bytes, and the tests hold this module to it. But it reads every type
//! through one routine for all of MessagePack, which is compiled again for each type and checks each
//! field's name as UTF-8. Here a type asks for the one form that it can have, names are compared as
//! bytes, and whatever does not depend on the type is compiled once.

mod decode;
mod encode;
mod error;
mod marker;
#[cfg(test)]
mod tests;

pub use decode::{Decoder, MAX_DEPTH, from_slice};
pub use encode::{append, to_vec};
pub use error::Error;
