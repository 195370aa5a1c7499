//! Writes and calls for a later time.

use foreshore::Error;
use foreshore_json::results;
use futures::{StreamExt, TryStreamExt};
use pyo3::prelude::*;

use crate::handle::Handle;
use crate::keywords::{self, Keywords};
use crate::raised;
use crate::requests::{FunctionCall, Operations};
use crate::task::Task;

#[derive(FromPyObject)]
pub enum Work<'py> {
    Write(PyRef<'py, Operations>),
    Call(PyRef<'py, FunctionCall>),
}

/// Returns the task's id, and when it is due.
#[pyfunction]
pub fn delay(handle: &Handle, work: Work, options: Keywords) -> PyResult<Task> {
    let task = match work {
        Work::Write(operations) => foreshore::Task::Write(operations.0.clone()),
        Work::Call(call) => foreshore::Task::Call(call.0.clone()),
    };
    let delay = keywords::delay(options)?.delay(None).map_err(raised)?;
    let delay =
        delay.ok_or_else(|| raised(Error::invalid("say when, with one of after and at")))?;
    handle.task(async move |db| {
        db.delay(task, delay).await.map(|it| (it.id.to_string(), it.due.as_micros()))
    })
}

#[pyfunction]
pub fn delayed(handle: &Handle, failed: bool, limit: Option<usize>) -> PyResult<Task> {
    handle.task(|db| {
        let tasks = if failed { db.failed_delayed() } else { db.delayed() };
        tasks
            .take(limit.unwrap_or(usize::MAX))
            .map_ok(|it| results::delayed(&it))
            .try_collect::<Vec<_>>()
    })
}

#[pyfunction]
pub fn cancel_delayed(handle: &Handle, id: &str) -> PyResult<Task> {
    let id = id.parse().map_err(raised)?;
    handle.task(async move |db| db.cancel_delayed(id).await)
}
