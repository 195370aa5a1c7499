//! Takes the place of the checks in a build without schemas, and leaves every value to the core.

use foreshore_model::{Result, Schema};

pub fn check(_: &Schema, _: &[u8]) -> Option<Result<()>> {
    None
}

pub fn check_within(_: &Schema, _: &[u8], _: &mut usize) -> Option<Result<()>> {
    None
}
