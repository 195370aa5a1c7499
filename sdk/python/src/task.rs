//! Work that Python waits for, without the GIL.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use foreshore::Result;
use futures::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokio::time::timeout;

use crate::errors::raised;
use crate::process::{ProcessLocal, runtime};

/// How long Ctrl-C can go unnoticed.
const SIGNAL_POLL: Duration = Duration::from_millis(50);

/// A result that has yet to be made into an object, which takes the GIL.
type Output = Box<dyn FnOnce(Python) -> PyResult<Py<PyAny>> + Send>;
type Work = BoxFuture<'static, Result<Output>>;

/// It does nothing until it is waited for or polled, and dropping it cancels it.
#[pyclass(frozen, generic, module = "foreshore._native")]
pub struct Task(Mutex<Option<ProcessLocal<Mutex<Work>>>>);

impl Task {
    pub fn new<T>(work: impl Future<Output = Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let work =
            work.map(|result| result.map(|it| Box::new(|py: Python| it.into_py_any(py)) as Output));
        Self(Mutex::new(Some(ProcessLocal::new(Mutex::new(work.boxed())))))
    }

    fn take(&self) -> PyResult<ProcessLocal<Mutex<Work>>> {
        self.0.lock().take().ok_or_else(|| PyRuntimeError::new_err("the task has ended"))
    }
}

#[pymethods]
impl Task {
    fn wait(&self, py: Python) -> PyResult<Py<PyAny>> {
        let (own, runtime) = (self.take()?, runtime()?);
        loop {
            let work = own.get()?;
            let slice = || {
                let _entered = runtime.enter();
                runtime.block_on(timeout(SIGNAL_POLL, &mut *work.lock()))
            };
            match py.detach(slice) {
                Ok(result) => return result.map_err(raised)?(py),
                Err(_) => py.check_signals()?,
            }
        }
    }

    /// The result in a tuple. If there is none yet, `token` is queued when there may be.
    fn poll(&self, py: Python, queue: &WakeQueue, token: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        let (own, runtime) = (self.take()?, runtime()?);
        let (work, waker) = (own.get()?, Waker::from(Arc::new(TaskWaker(queue.0.clone(), token))));
        let step = || {
            let _entered = runtime.enter();
            work.lock().poll_unpin(&mut Context::from_waker(&waker))
        };
        if let Poll::Ready(result) = py.detach(step) {
            return Ok(Some((result.map_err(raised)?(py)?,)));
        }
        *self.0.lock() = Some(own);
        Ok(None)
    }

    fn cancel(&self) {
        drop(self.take());
    }
}

/// How tasks wake an event loop: its socket is readable while there are tokens to collect.
#[pyclass(frozen, module = "foreshore._native")]
pub struct WakeQueue(Arc<Wakeups>);

struct Wakeups {
    tokens: Mutex<Vec<u64>>,
    writer: UnixStream,
    reader: UnixStream,
}

struct TaskWaker(Arc<Wakeups>, u64);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let mut tokens = self.0.tokens.lock();
        if tokens.is_empty() {
            // It cannot fail: the other end is open, and holds at most this byte.
            (&self.0.writer).write_all(&[0]).ok();
        }
        tokens.push(self.1);
    }
}

#[pymethods]
impl WakeQueue {
    #[new]
    fn new() -> PyResult<Self> {
        let (writer, reader) = UnixStream::pair()?;
        Ok(Self(Arc::new(Wakeups { tokens: Mutex::default(), writer, reader })))
    }

    fn fileno(&self) -> i32 {
        self.0.reader.as_raw_fd()
    }

    fn collect(&self) -> PyResult<Vec<u64>> {
        let mut tokens = self.0.tokens.lock();
        if !tokens.is_empty() {
            (&self.0.reader).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut tokens))
    }
}
