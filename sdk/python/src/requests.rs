//! The requests whose results cross as JSON, with their arguments from a tuple.

use foreshore::{Db, Error};
use foreshore_bindings::keywords::Keywords;
use foreshore_bindings::requests::{self, Arguments};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::raised;
use crate::keywords::named;
use crate::task::Task;

pub fn start(db: &Db, name: &str, tuple: &Bound<PyTuple>) -> PyResult<Task> {
    let mut given = Given { tuple, taken: 0 };
    let pending = match requests::ordinary(db, name, &mut given)? {
        None => requests::administration(db, name, &mut given)?,
        found => found,
    };
    pending.map(Task::new).ok_or_else(|| raised(requests::unknown(name)))
}

struct Given<'a, 'py> {
    tuple: &'a Bound<'py, PyTuple>,
    taken: usize,
}

impl<'py> Given<'_, 'py> {
    fn take(&mut self) -> PyResult<Bound<'py, PyAny>> {
        self.taken += 1;
        self.tuple.get_item(self.taken - 1)
    }
}

impl Arguments for Given<'_, '_> {
    type Error = PyErr;

    fn string(&mut self) -> PyResult<String> {
        self.take()?.extract()
    }

    fn optional_string(&mut self) -> PyResult<Option<String>> {
        self.take()?.extract()
    }

    fn count(&mut self) -> PyResult<Option<u64>> {
        self.take()?.extract()
    }

    fn switch(&mut self) -> PyResult<bool> {
        self.take()?.extract()
    }

    fn keywords(&mut self) -> PyResult<Keywords> {
        Ok(named(self.take()?.extract()?))
    }

    fn convert(error: Error) -> PyErr {
        raised(error)
    }
}
