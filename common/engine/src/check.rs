//! The reasons to refuse an operation that do not depend on the item it writes.

use foreshore_model::{
    Error, Format, Grant, Mode, Namespace, Op, Put, Result, Timestamp, Value, Write, json, limits,
};
use foreshore_state::Catalog;

/// Returns the namespace that the operation may write to.
pub(crate) fn check_op<'a>(catalog: &'a Catalog, grant: &Grant, op: &Op) -> Result<&'a Namespace> {
    op.validate()?;
    grant.check_write(op.ns(), op.id())?;
    let ns = catalog.namespace(op.ns())?;
    let refuse = |why: &str| Err(Error::invalid(format!("namespace {:?} {why}", ns.name)));
    let restores = matches!(op, Op::Put(Put { restore: true, .. }));
    match ns.mode {
        Mode::Serial if op.timestamp().is_some() && !restores => {
            return refuse("is serial: the core stamps its writes, so they take no timestamp");
        }
        Mode::Timestamp if op.condition().is_some() => {
            return refuse("is in timestamp mode, which has no conditions; use a serial namespace");
        }
        Mode::Timestamp if ns.rules.require_timestamp && op.timestamp().is_none() => {
            return refuse("requires each write to bring its own timestamp");
        }
        _ => {}
    }
    if let Op::Put(put @ Put { vector: Some(vector), .. }) = op {
        let misfit = ns.vector_indexes.iter().try_for_each(|index| index.check(vector));
        misfit.map_err(|error| error.context(put.place()))?;
    }
    if let Op::Put(Put { value: Value::Inline(value), .. }) = op {
        limits::CHUNK.check(value.len())?;
        if ns.format == Format::Json {
            json::validate(value).map_err(|error| not_json(ns, error))?;
        }
    }
    Ok(ns)
}

pub(crate) fn not_json(ns: &Namespace, error: Error) -> Error {
    error.context(format_args!("namespace {:?} holds JSON", ns.name))
}

/// Checks a timestamp that the writer or its edge chose. The core's own need no check.
pub(crate) fn check_stamp(ns: &Namespace, stamp: Option<Timestamp>, now: Timestamp) -> Result<()> {
    stamp.map_or(Ok(()), |stamp| ns.check_timestamp(stamp, now))
}

/// In an independent write, a refusal is the operation's outcome. In any other it fails the whole.
pub(crate) fn refusal(write: &Write, index: usize, error: Error) -> Result<Error> {
    match error.kind() {
        foreshore_model::ErrorKind::Internal => Err(error),
        _ if write.independent => Ok(error),
        _ if write.ops.len() == 1 => Err(error),
        _ => Err(error.context(format_args!("operation {} of the batch", index + 1))),
    }
}
