//! Operations, scans and searches, from arguments that the Python half has brought to one form.

use foreshore::units::parse_plain_time;
use foreshore::{
    Append, Bytes, Call, Condition, Delete, DeleteRange, Error, Interval, Op, Priority, Put, Query,
    RequestId, Scope, Search, Timestamp, Vector, Write, limits,
};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::{parse, raised};

/// A namespace, an id and a key.
type Place = (String, String, Vec<u8>);

fn bytes(borrowed: &[u8]) -> Bytes {
    Bytes::copy_from_slice(borrowed)
}

pub fn time(text: Option<&str>) -> PyResult<Option<Timestamp>> {
    text.map(parse_plain_time).transpose().map_err(raised)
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
    #[allow(clippy::too_many_arguments, reason = "they are the fields of a put")]
    fn put(
        py: Python,
        place: Place,
        value: &[u8],
        vector: Option<PyBuffer<f32>>,
        timestamp: Option<&str>,
        ttl: Option<&str>,
        if_version: Option<&str>,
        if_absent: bool,
    ) -> PyResult<Self> {
        let (ns, id, key) = place;
        limits::VALUE.check(value.len()).map_err(raised)?;
        let condition = match (parse(if_version)?, if_absent) {
            (Some(_), true) => {
                return Err(raised(Error::invalid("give if_version or if_absent, not both")));
            }
            (version, absent) => {
                version.map(Condition::Version).or(absent.then_some(Condition::Absent))
            }
        };
        let vector = match vector.map(|array| rows(py, &array)).transpose()?.as_deref() {
            None => None,
            Some([one]) => Some(one.clone()),
            Some(_) => {
                return Err(raised(Error::invalid("an item has one vector, and this is a matrix")));
            }
        };
        let (timestamp, expiry) = (time(timestamp)?, parse(ttl)?);
        let put = Put { vector, timestamp, expiry, condition, ..Put::new(ns, id, bytes(value)) };
        Ok(Self(put.key(key).into()))
    }

    #[staticmethod]
    fn append(ns: String, series: String, at: &str, id: &str, value: &[u8]) -> PyResult<Self> {
        limits::VALUE.check(value.len()).map_err(raised)?;
        let append =
            parse_plain_time(at).and_then(|at| Append::new(ns, series, (at, id), bytes(value)));
        append.map(|append| Self(append.into())).map_err(raised)
    }

    #[staticmethod]
    fn delete(place: Place, timestamp: Option<&str>, if_version: Option<&str>) -> PyResult<Self> {
        let (ns, id, key) = place;
        let (timestamp, condition) = (time(timestamp)?, parse(if_version)?.map(Condition::Version));
        Ok(Self(Delete { ns, id, key: key.into(), timestamp, condition }.into()))
    }

    #[staticmethod]
    fn delete_range(place: Place, to: Option<&[u8]>, timestamp: Option<&str>) -> PyResult<Self> {
        let (ns, id, from) = place;
        let (from, to, timestamp) = (from.into(), to.map(bytes), time(timestamp)?);
        Ok(Self(DeleteRange { ns, id, from, to, timestamp }.into()))
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct Operations(pub Write);

#[pymethods]
impl Operations {
    #[new]
    fn new(
        ops: Vec<PyRef<Operation>>,
        request_id: Option<String>,
        wait: bool,
        independent: bool,
        background: bool,
        buffered: bool,
    ) -> Self {
        let priority = if background { Priority::Background } else { Priority::Foreground };
        let (request, ops) = (request_id.map(RequestId::Named), ops.iter().map(|op| op.0.clone()));
        Self(Write { request, wait, independent, priority, buffered, ..ops.collect() })
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct FunctionCall(pub Call);

#[pymethods]
impl FunctionCall {
    #[new]
    fn new(
        plugin: String,
        function: String,
        argument: &[u8],
        request_id: Option<String>,
        queue: bool,
    ) -> Self {
        Self(Call {
            request: request_id.map(RequestId::Named),
            queue,
            ..Call::new(plugin, function, bytes(argument))
        })
    }
}

#[pyclass(frozen, module = "foreshore._native")]
pub struct Scan(pub Query);

#[pymethods]
impl Scan {
    #[new]
    fn new(
        scope: &str,
        record: Option<String>,
        bounds: (Vec<u8>, Option<Vec<u8>>),
        filter: Option<&str>,
        reverse: bool,
        keys_only: bool,
    ) -> PyResult<Self> {
        let scope: Scope = scope.parse().map_err(raised)?;
        let whole = match record {
            None => Query::scope(scope),
            Some(id) if scope.prefix().is_empty() => Query::record(scope.ns(), id),
            Some(_) => {
                return Err(raised(Error::invalid(
                    "a record is a whole id, so name only the namespace",
                )));
            }
        };
        let (from, to, filter) = (bounds.0.into(), bounds.1.map(Into::into), parse(filter)?);
        let query = Query { from, to, filter, reverse, keys_only, ..whole };
        query.validate().map_err(raised).map(|()| Self(query))
    }

    #[staticmethod]
    fn events(
        ns: String,
        series: String,
        since: Option<&str>,
        until: Option<&str>,
        filter: Option<&str>,
        oldest_first: bool,
    ) -> PyResult<Self> {
        let events =
            Query::events(ns, series, Interval { since: time(since)?, until: time(until)? });
        Ok(Self(Query { filter: parse(filter)?, reverse: !oldest_first, ..events }))
    }

    fn during(&self, since: Option<&str>, until: Option<&str>) -> PyResult<Self> {
        Ok(Self(self.0.clone().during(Interval { since: time(since)?, until: time(until)? })))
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
        queries: PyBuffer<f32>,
        reach: (u32, Option<u32>, bool),
        index: Option<String>,
        filter: Option<&str>,
        keys_only: bool,
    ) -> PyResult<Self> {
        let (k, effort, exact) = reach;
        let mut search = Search::many(scope.parse().map_err(raised)?, rows(py, &queries)?).k(k);
        (search.index, search.filter, search.effort) = (index, parse(filter)?, effort);
        (search.exact, search.keys_only) = (exact, keys_only);
        Ok(Self(search))
    }
}
