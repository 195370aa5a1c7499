//! Operations, scans and searches, from arguments that the Python half has brought to one form.

use foreshore::{Call, Error, Op, Query, Search, Vector, Write};
use foreshore_bindings::{arguments, keywords};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::errors::raised;
use crate::keywords::{Keywords, named};

/// The rows of an array of one or two dimensions. They are read straight from its memory, once,
/// since Python may change it as soon as the GIL is released.
fn rows(py: Python, array: &PyBuffer<f32>) -> PyResult<Vec<Vector>> {
    match array.shape() {
        [dim] | [_, dim] if *dim > 0 => {
            Ok(array.to_vec(py)?.chunks(*dim).map(Vector::from).collect())
        }
        shape => {
            Err(raised(Error::invalid(format!("an array of shape {shape:?} holds no vectors"))))
        }
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct Operation(pub Op);

#[pymethods]
impl Operation {
    #[staticmethod]
    fn put(
        py: Python,
        ns: String,
        id: String,
        value: &[u8],
        vector: Option<PyBuffer<f32>>,
        options: Keywords,
    ) -> PyResult<Self> {
        let vector = match vector.map(|array| rows(py, &array)).transpose()?.as_deref() {
            None => None,
            Some([one]) => Some(one.clone()),
            Some(_) => {
                return Err(raised(Error::invalid("an item has one vector, and this is a matrix")));
            }
        };
        arguments::put(ns, id, value, vector, named(options)).map(Self).map_err(raised)
    }

    #[staticmethod]
    fn patch(ns: String, id: String, merge: Option<&[u8]>, options: Keywords) -> PyResult<Self> {
        arguments::patch(ns, id, merge, named(options)).map(Self).map_err(raised)
    }

    #[staticmethod]
    fn append(ns: String, series: String, at: &str, id: &str, value: &[u8]) -> PyResult<Self> {
        arguments::append(ns, series, at, id, value).map(Self).map_err(raised)
    }

    #[staticmethod]
    fn delete(ns: String, id: String, options: Keywords) -> PyResult<Self> {
        let options = keywords::delete(named(options)).map_err(raised)?;
        options.op(ns, id, None).map(Self).map_err(raised)
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct Operations(pub Write);

#[pymethods]
impl Operations {
    #[new]
    fn new(ops: Vec<PyRef<Operation>>, options: Keywords) -> PyResult<Self> {
        let ops = ops.iter().map(|op| op.0.clone()).collect();
        arguments::write(ops, named(options)).map(Self).map_err(raised)
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct FunctionCall(pub Call);

#[pymethods]
impl FunctionCall {
    #[new]
    fn new(plugin: String, function: String, argument: &[u8], options: Keywords) -> PyResult<Self> {
        arguments::call(plugin, function, argument, named(options)).map(Self).map_err(raised)
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct Scan(pub Query);

#[pymethods]
impl Scan {
    #[new]
    fn new(scope: &str, options: Keywords) -> PyResult<Self> {
        arguments::scan(scope, named(options)).map(Self).map_err(raised)
    }

    #[staticmethod]
    fn events(ns: &str, series: String, options: Keywords) -> PyResult<Self> {
        arguments::events(ns, series, named(options)).map(Self).map_err(raised)
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct VectorSearch(pub Search);

#[pymethods]
impl VectorSearch {
    #[new]
    fn new(
        py: Python,
        scope: &str,
        queries: Option<PyBuffer<f32>>,
        options: Keywords,
    ) -> PyResult<Self> {
        let vectors = queries.map(|array| rows(py, &array)).transpose()?.unwrap_or_default();
        arguments::search(scope, vectors, named(options)).map(Self).map_err(raised)
    }
}
