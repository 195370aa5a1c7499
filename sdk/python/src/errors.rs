//! Errors, as the exceptions that the Python half defines.

use std::collections::HashMap;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

static ERRORS: PyOnceLock<HashMap<String, Py<PyType>>> = PyOnceLock::new();

/// The package's exception for an error of that kind.
pub fn raised(error: foreshore::Error) -> PyErr {
    Python::attach(|py| {
        let class = ERRORS.get(py).and_then(|errors| errors.get(error.kind().name()));
        match class {
            Some(class) => PyErr::from_type(class.bind(py).clone(), error.message().to_owned()),
            None => PyRuntimeError::new_err(error.to_string()),
        }
    })
}

#[pyfunction]
pub fn set_errors(py: Python, by_kind: HashMap<String, Py<PyType>>) {
    ERRORS.get_or_init(py, || by_kind);
}

pub fn parse<T: std::str::FromStr<Err = foreshore::Error>>(
    text: Option<&str>,
) -> PyResult<Option<T>> {
    text.map(str::parse).transpose().map_err(raised)
}
