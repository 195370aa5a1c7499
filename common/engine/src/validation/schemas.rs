//! Checking values against a namespace's schema, which is compiled when it is first needed.

use std::sync::Arc;

use foreshore_model::{Error, Result, Schema};
use foreshore_schema::Compiled;

fn compiled(schema: &Schema) -> Option<&Result<Compiled>> {
    schema.compiled().get()?.downcast_ref()
}

/// Refuses a schema that cannot be used. Blocks.
pub fn compile(schema: &Schema) -> Result<()> {
    schema.compiled().get_or_init(|| Arc::new(Compiled::new(schema.as_str())));
    let outcome = compiled(schema).ok_or_else(|| Error::internal("a schema was not compiled"))?;
    outcome.as_ref().map(drop).map_err(Clone::clone)
}

/// None if this node cannot use the schema. Blocks.
pub fn check(schema: &Schema, json: &[u8]) -> Option<Result<()>> {
    compile(schema).ok()?;
    Some(compiled(schema)?.as_ref().ok()?.check(json))
}

/// As [`check`], without blocking. None too if the schema is not compiled, or `steps` are too few.
pub fn check_within(schema: &Schema, json: &[u8], steps: &mut usize) -> Option<Result<()>> {
    compiled(schema)?.as_ref().ok()?.check_within(json, steps)
}
