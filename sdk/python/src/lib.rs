//! The native half of the Python package, which is `foreshore._native`.
//!
//! Every request is a [`Task`](task::Task) that Python drives, by blocking on it or from an event
//! loop. So no thread of Foreshore's ever enters the interpreter, which may be shutting down.

mod administration;
mod delayed;
mod events;
mod handle;
mod item;
mod process;
mod requests;
mod task;

use pyo3::prelude::*;

/// The package's exception for an error of that kind.
fn raised(error: foreshore::Error) -> PyErr {
    let made = Python::attach(|py| {
        let errors = py.import("foreshore._errors")?;
        errors
            .call_method1("of_kind", (error.kind().name(), error.message()))
            .map(PyErr::from_value)
    });
    made.unwrap_or_else(|failure| failure)
}

fn parse<T: std::str::FromStr<Err = foreshore::Error>>(text: Option<&str>) -> PyResult<Option<T>> {
    text.map(str::parse).transpose().map_err(raised)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::administration::Administration;
    #[pymodule_export]
    use crate::delayed::{cancel_delayed, delay, delayed};
    #[pymodule_export]
    use crate::events::Events;
    #[pymodule_export]
    use crate::handle::{Handle, connect, login, share};
    #[pymodule_export]
    use crate::item::Item;
    #[pymodule_export]
    use crate::process::after_fork;
    #[pymodule_export]
    use crate::requests::{FunctionCall, Operation, Operations, Scan, VectorSearch};
    #[pymodule_export]
    use crate::task::{Mailbox, Task};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
