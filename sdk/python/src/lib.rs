//! The native half of the Python package, which is `foreshore._native`.
//!
//! Every request is a `Task` that Python drives, by blocking on it or from an event
//! loop. So no thread of Foreshore's ever enters the interpreter, which may be shutting down.
//!
//! This crate also avoids calling code written in Python, which may release the GIL. A daemon thread
//! that takes the GIL back while the interpreter exits is unwound, and that aborts in a Rust frame.

mod administration;
mod delayed;
mod events;
mod handle;
mod item;
mod keywords;
mod process;
mod requests;
mod task;

use std::collections::HashMap;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

static ERRORS: PyOnceLock<HashMap<String, Py<PyType>>> = PyOnceLock::new();

/// The package's exception for an error of that kind.
fn raised(error: foreshore::Error) -> PyErr {
    Python::attach(|py| {
        let class = ERRORS.get(py).and_then(|errors| errors.get(error.kind().name()));
        match class {
            Some(class) => PyErr::from_type(class.bind(py).clone(), error.message().to_owned()),
            None => PyRuntimeError::new_err(error.to_string()),
        }
    })
}

#[pyfunction]
fn set_errors(py: Python, by_kind: HashMap<String, Py<PyType>>) {
    ERRORS.get_or_init(py, || by_kind);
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
    use crate::keywords::option_kinds;
    #[pymodule_export]
    use crate::requests::{FunctionCall, Operation, Operations, Scan, VectorSearch};
    #[pymodule_export]
    use crate::set_errors;
    #[pymodule_export]
    use crate::task::{Task, WakeQueue};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
