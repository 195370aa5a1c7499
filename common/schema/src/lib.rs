//! Checks values against a JSON Schema, in bounded time and memory.
//!
//! `boon` does the checking, and cannot be interrupted. Its work can grow exponentially with a value's
//! depth, and it keeps every error that it finds. So before it is given a value, `cost` counts the
//! *steps* that it could take, and gives up at a limit. The count depends only on the schema and the
//! value, so every node refuses the same values.
//!
//! A schema can refer only to its own parts. Nothing here reads a file or the network.

mod cost;
mod explain;
mod multiples;
mod pattern;
mod references;
#[cfg(test)]
mod tests;
mod tree;

use boon::{CompileError, Compiler, Draft, SchemaIndex, Schemas, SchemeUrlLoader};
use foreshore_model::{Error, Result, json, limits};

use self::cost::Costs;
use self::multiples::Fractions;

/// The name that boon knows the schema by.
const URL: &str = "foreshore:///schema";
/// Parsing this many bytes takes about one step.
const BYTES_PER_STEP: usize = 2;

/// A schema that is ready to check values.
pub struct Compiled {
    schemas: Schemas,
    root: SchemaIndex,
    costs: Costs,
    fractions: Fractions,
}

impl Compiled {
    /// Refuses a text that is not a schema, or one whose checks could not be bounded.
    pub fn new(text: &str) -> Result<Self> {
        limits::SCHEMA.check(text.len())?;
        Self::compile(text).map_err(|error| error.context("the schema"))
    }

    fn compile(text: &str) -> Result<Self> {
        json::validate(text.as_bytes())?;
        let mut document = tree::parse(text.as_bytes())?;
        references::make_pointers(&mut document)?;
        let (costs, subschemas) = Costs::of(&document)?;
        let mut fractions = Fractions::default();
        fractions.rewrite(&mut document, &subschemas)?;
        let (mut compiler, mut schemas) = (Compiler::new(), Schemas::new());
        // The default loader reads files. This one knows no scheme.
        compiler.use_loader(Box::new(SchemeUrlLoader::new()));
        compiler.set_default_draft(Draft::V2020_12);
        compiler.enable_format_assertions();
        fractions.register(&mut compiler);
        compiler.add_resource(URL, document).map_err(not_a_schema)?;
        let root = compiler.compile(URL, &mut schemas).map_err(not_a_schema)?;
        Ok(Self { schemas, root, costs, fractions })
    }

    /// Refuses a value that breaks the schema, or is too costly to check. The error names the field
    /// and the rule.
    pub fn check(&self, json: &[u8]) -> Result<()> {
        limits::SCHEMA_VALUE.check(json.len())?;
        let mut steps = limits::SCHEMA_STEPS.max + json.len() / BYTES_PER_STEP;
        self.check_within(json, &mut steps).unwrap_or_else(|| Err(limits::SCHEMA_STEPS.exceeded()))
    }

    /// As [`Self::check`], and takes its cost from `steps`. None if they are too few.
    pub fn check_within(&self, json: &[u8], steps: &mut usize) -> Option<Result<()>> {
        *steps = steps.checked_sub(json.len() / BYTES_PER_STEP)?;
        let value = match tree::parse(json) {
            Ok(value) => value,
            Err(error) => return Some(Err(error)),
        };
        self.costs.spend(&value, steps)?;
        self.fractions.install();
        let checked = self.schemas.validate(&value, self.root);
        Some(checked.map_err(|fault| Error::invalid(explain::with_rule(&fault))))
    }
}

fn not_a_schema(cause: CompileError) -> Error {
    Error::invalid(match &cause {
        CompileError::ValidationError { src, .. } => explain::without_rule(src),
        CompileError::LoadUrlError { url, .. } => {
            format!("{url:.200} is not a draft of JSON Schema, and a node fetches nothing")
        }
        other => format!("{other:#}").replace(URL, ""),
    })
}
