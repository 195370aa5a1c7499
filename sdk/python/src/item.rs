//! An item, whose parts become objects only when they are asked for.

use std::ffi::c_int;

use foreshore::{Bytes, Hit};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// A value as a read returns it, with its place in a namespace.
#[pyclass(frozen, eq, module = "foreshore")]
#[derive(PartialEq)]
pub struct Item {
    item: foreshore::Item,
    /// From the query, if a search found it by its vector.
    #[pyo3(get)]
    distance: Option<f32>,
    /// If a search with a text found it. More is better.
    #[pyo3(get)]
    score: Option<f32>,
}

impl From<foreshore::Item> for Item {
    fn from(item: foreshore::Item) -> Self {
        Self { item, distance: None, score: None }
    }
}

impl From<Hit> for Item {
    fn from(hit: Hit) -> Self {
        Self { distance: hit.measured_distance(), score: hit.score, item: hit.item }
    }
}

#[pymethods]
impl Item {
    #[getter]
    fn id(&self) -> &str {
        &self.item.id
    }

    #[getter]
    fn key(&self) -> &[u8] {
        &self.item.key
    }

    /// As it is stored. It is empty if `omitted`.
    #[getter]
    fn value(&self) -> &[u8] {
        &self.item.value
    }

    /// Packed. `json` and `vector` are added in Python; see the crate's note on threads.
    fn _vector(&self) -> Option<Memory> {
        self.item.vector.as_ref().map(|vector| Memory(vector.packed().clone()))
    }

    /// In microseconds since 1970.
    #[getter]
    fn timestamp(&self) -> i64 {
        self.item.timestamp.as_micros()
    }

    #[getter]
    fn expires_at(&self) -> Option<i64> {
        self.item.expires_at.map(|time| time.as_micros())
    }

    /// For `if_version`.
    #[getter]
    fn version(&self) -> String {
        self.item.version.to_string()
    }

    /// Written on this edge, and not yet decided by the core.
    #[getter]
    fn pending(&self) -> bool {
        self.item.pending
    }

    /// The read left out the value and the vector.
    #[getter]
    fn omitted(&self) -> bool {
        self.item.omitted
    }

    /// Its time and id, if it is an event.
    fn _event(&self) -> Option<(i64, String)> {
        let key_alone = foreshore::Item { key: self.item.key.clone(), ..Default::default() };
        foreshore::SeriesEvent::of(key_alone).map(|event| (event.time.as_micros(), event.id))
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        let (id, key) =
            (self.id().into_pyobject(py)?.repr()?, PyBytes::new(py, self.key()).repr()?);
        let shown = &self.value()[..self.value().len().min(200)];
        let (value, more) = (PyBytes::new(py, shown).repr()?, shown.len() < self.value().len());
        Ok(format!("Item(id={id}, key={key}, value={value}{})", if more { "..." } else { "" }))
    }
}

/// Lends bytes that never change.
#[pyclass(frozen, module = "foreshore._native")]
struct Memory(Bytes);

#[allow(unsafe_code)]
#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = &this.get().0;
        let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as isize);
        // SAFETY: Python passes a view to be filled. The view takes a reference to `this`, which
        // keeps the bytes alive, and is marked read-only, so that a request to write is refused.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 1, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
