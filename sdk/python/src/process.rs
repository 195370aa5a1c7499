//! What belongs to one process, and must be left alone in a fork of it.
//!
//! A child has its parent's memory and none of its threads. To use an inherited handle would hang,
//! and to drop one would release the parent's locks. A fork is told by the process id, since a server
//! that forks from C, such as uWSGI, runs none of Python's hooks.

use std::cell::Cell;
use std::process;
use std::sync::Mutex;

use foreshore::Error;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::errors::raised;

/// Locked only with the GIL held, and so never across a fork.
static RUNTIME: Mutex<Option<ProcessLocal<Runtime>>> = Mutex::new(None);

thread_local! {
    /// The process in which this thread's random numbers were seeded.
    static SEEDED_IN: Cell<u32> = const { Cell::new(0) };
}

/// Without this, the children of one parent would draw the same request ids.
fn reseed_after_fork() -> PyResult<()> {
    if SEEDED_IN.replace(process::id()) == process::id() {
        return Ok(());
    }
    let reseeded = rand::rng().reseed();
    reseeded.map_err(|cause| raised(Error::internal(format!("no randomness: {cause}"))))
}

/// A value that only the process that made it can use or drop.
pub struct ProcessLocal<T> {
    process: u32,
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { process: process::id(), value: Some(value) }
    }

    pub fn if_local(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.process == process::id())
    }

    pub fn get(&self) -> PyResult<&T> {
        self.if_local().ok_or_else(|| {
            raised(Error::invalid(
                "this was opened before the process forked, and only the parent can use it; \
                 call foreshore.open or foreshore.connect again in the child",
            ))
        })
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.if_local().is_none() {
            std::mem::forget(self.value.take());
        }
    }
}

/// For connections and timers. An embedded edge has threads of its own.
pub fn runtime() -> PyResult<Handle> {
    reseed_after_fork()?;
    let mut slot = RUNTIME.lock().expect("nothing panics with it held");
    if let Some(runtime) = slot.as_ref().and_then(ProcessLocal::if_local) {
        return Ok(runtime.handle().clone());
    }
    let runtime = Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("foreshore")
        .enable_all()
        .build()?;
    let handle = runtime.handle().clone();
    *slot = Some(ProcessLocal::new(runtime));
    Ok(handle)
}
