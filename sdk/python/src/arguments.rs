//! Operations, scans and searches, from arguments that the Python half has brought to one form.

use foreshore::units::parse_plain_time;
use foreshore::{Append, Bytes, Call, Error, Op, Put, Query, Search, Vector, Write, limits};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::errors::raised;
use crate::keywords::{self, Keywords};

fn bytes(borrowed: &[u8]) -> Bytes {
    Bytes::copy_from_slice(borrowed)
}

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
        limits::VALUE.check(value.len()).map_err(raised)?;
        let vector = match vector.map(|array| rows(py, &array)).transpose()?.as_deref() {
            None => None,
            Some([one]) => Some(one.clone()),
            Some(_) => {
                return Err(raised(Error::invalid("an item has one vector, and this is a matrix")));
            }
        };
        let put = Put { vector, ..Put::new(ns, id, bytes(value)) };
        Ok(Self(keywords::put(options)?.apply(put, None).map_err(raised)?.into()))
    }

    #[staticmethod]
    fn patch(ns: String, id: String, merge: Option<&[u8]>, options: Keywords) -> PyResult<Self> {
        keywords::patch(options)?.patch(ns, id, merge.map(bytes)).map(Self).map_err(raised)
    }

    #[staticmethod]
    fn append(ns: String, series: String, at: &str, id: &str, value: &[u8]) -> PyResult<Self> {
        limits::VALUE.check(value.len()).map_err(raised)?;
        let append =
            parse_plain_time(at).and_then(|at| Append::new(ns, series, (at, id), bytes(value)));
        append.map(|append| Self(append.into())).map_err(raised)
    }

    #[staticmethod]
    fn delete(ns: String, id: String, options: Keywords) -> PyResult<Self> {
        keywords::delete(options)?.op(ns, id, None).map(Self).map_err(raised)
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct Operations(pub Write);

#[pymethods]
impl Operations {
    #[new]
    fn new(ops: Vec<PyRef<Operation>>, options: Keywords) -> PyResult<Self> {
        let (options, background, buffered, independent) = keywords::write(options)?;
        let write = options.apply(background.apply(ops.iter().map(|op| op.0.clone()).collect()));
        Ok(Self(Write {
            buffered: buffered.buffered,
            independent: independent.independent,
            ..write
        }))
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct FunctionCall(pub Call);

#[pymethods]
impl FunctionCall {
    #[new]
    fn new(plugin: String, function: String, argument: &[u8], options: Keywords) -> PyResult<Self> {
        Ok(Self(keywords::call(options)?.apply(Call::new(plugin, function, bytes(argument)))))
    }
}

#[pyclass(frozen, from_py_object, module = "foreshore._native")]
#[derive(Clone)]
pub struct Scan(pub Query);

#[pymethods]
impl Scan {
    #[new]
    fn new(scope: &str, options: Keywords) -> PyResult<Self> {
        let (select, order, scan) = keywords::scan(options)?;
        let query = scope.parse().and_then(|scope| select.query(scope)).map_err(raised)?;
        Ok(Self(scan.apply(order.apply(query))))
    }

    #[staticmethod]
    fn events(ns: &str, series: String, options: Keywords) -> PyResult<Self> {
        keywords::events(options)?.query(ns, series, None).map(Self).map_err(raised)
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
        let scope = scope.parse().map_err(raised)?;
        let vectors = queries.map(|array| rows(py, &array)).transpose()?.unwrap_or_default();
        keywords::search(options)?.search(scope, vectors).map(Self).map_err(raised)
    }
}
