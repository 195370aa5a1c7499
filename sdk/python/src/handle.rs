//! A [`Db`] for Python. It has the requests whose results become objects; [`requests`] has the rest.

use std::path::PathBuf;
use std::time::Duration;

use foreshore::units::parse_duration;
use foreshore::{Bytes, Db, EdgeOptions, Error, Found, Get, Query, Result, SignOut};
use foreshore_bindings::arguments::{self, EdgeSettings};
use foreshore_bindings::immediate;
use foreshore_json::results;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::arguments::{FunctionCall, Operations, Scan, VectorSearch};
use crate::errors::{parse, raised};
use crate::events::Events;
use crate::item::Item;
use crate::keywords::{Keywords, named};
use crate::process::ProcessLocal;
use crate::requests;
use crate::task::Task;
use crate::tokens::SignIn;

#[pyclass(frozen, module = "foreshore._native")]
pub struct Handle(ProcessLocal<Open>);

#[derive(Clone)]
struct Open {
    db: Db,
    closed: CancellationToken,
}

/// On a thread of the runtime, since the caller's may have random state from before a fork.
fn opening(db: impl Future<Output = Result<Db>> + Send + 'static) -> Task {
    Task::new(async {
        let opened = AbortOnDropHandle::new(tokio::spawn(db)).await;
        let db = opened.map_err(|cause| Error::internal(cause.to_string()))??;
        Ok(Handle(ProcessLocal::new(Open { db, closed: CancellationToken::new() })))
    })
}

fn duration(text: &str) -> PyResult<Duration> {
    parse_duration(text).map_err(raised)
}

fn hits(found: Found) -> Vec<Vec<Item>> {
    found.hits.into_iter().map(|hits| hits.into_iter().map(Item::from).collect()).collect()
}

#[pyfunction]
pub fn connect(dir: PathBuf, timeout: &str) -> PyResult<Task> {
    Ok(opening(Db::connect_within(dir, duration(timeout)?)))
}

#[pyfunction]
pub fn login(ticket: String, dir: PathBuf, address: Option<String>) -> Task {
    opening(async move { Db::login(&ticket, dir, address.as_deref()).await })
}

#[pyfunction]
pub fn sign_in(user: &SignIn, timeout: &str) -> PyResult<Task> {
    let user = user.take().ok_or_else(|| raised(Error::internal("it has signed in already")))?;
    Ok(opening(Db::sign_in_within(user, duration(timeout)?)))
}

#[pyfunction]
pub fn wipe(dir: PathBuf, force: bool) -> Task {
    Task::new(Db::wipe(dir, force))
}

#[pyfunction]
pub fn share(
    dir: PathBuf,
    identity: (Option<String>, Option<PyRef<SignIn>>),
    follow: (Option<Vec<String>>, Vec<String>),
    upstreams: Vec<String>,
    memory_budget: Option<&str>,
    outbox_limit: Option<&str>,
) -> PyResult<Task> {
    let ((ticket, user), (follow, follow_where)) = (identity, follow);
    let mut options = EdgeOptions::new(dir);
    options.sign_in = user.and_then(|user| user.take());
    let settings =
        EdgeSettings { ticket, follow, follow_where, upstreams, memory_budget, outbox_limit };
    Ok(opening(Db::share(settings.apply(options).map_err(raised)?)))
}

impl Handle {
    fn open(&self) -> PyResult<&Open> {
        let open = self.0.get()?;
        match open.closed.is_cancelled() {
            true => Err(raised(Error::invalid("the handle has been closed"))),
            false => Ok(open),
        }
    }

    fn task<T, F>(&self, work: impl FnOnce(Db) -> F) -> PyResult<Task>
    where
        F: Future<Output = Result<T>> + Send + 'static,
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Ok(Task::new(work(self.open()?.db.clone())))
    }
}

#[pymethods]
impl Handle {
    fn with_timeout(&self, timeout: &str) -> PyResult<Self> {
        let open = self.open()?;
        Ok(Self(ProcessLocal::new(Open {
            db: open.db.with_timeout(duration(timeout)?),
            ..open.clone()
        })))
    }

    fn with_read_level(&self, options: Keywords) -> PyResult<Self> {
        let missing = || raised(Error::invalid("give one of a level, at_least and max_stale"));
        let level = arguments::read_level(named(options)).map_err(raised)?.ok_or_else(missing)?;
        let open = self.open()?;
        Ok(Self(ProcessLocal::new(Open { db: open.db.with_read_level(level), ..open.clone() })))
    }

    fn position(&self) -> PyResult<Option<String>> {
        Ok(self.open()?.db.position().map(|position| position.to_string()))
    }

    fn is_embedded(&self) -> PyResult<bool> {
        Ok(self.open()?.db.local().is_some())
    }

    /// It does nothing in a fork, and may be repeated.
    fn close(&self) -> Task {
        let open = self.0.if_local().filter(|open| !open.closed.is_cancelled()).cloned();
        open.iter().for_each(|open| open.closed.cancel());
        Task::new(async move {
            if let Some(open) = open {
                // It goes on even if whoever waits for it is interrupted.
                tokio::spawn(async move { open.db.close().await }).await.ok();
            }
            Ok(())
        })
    }

    fn sign_out(&self, wipe: bool, force: bool) -> PyResult<Task> {
        let Open { db, closed } = self.open()?.clone();
        let signing_out =
            async move { db.sign_out(SignOut { wipe, force }).await.map(|()| closed.cancel()) };
        Ok(Task::new(async {
            // It goes on even if whoever waits for it is interrupted.
            tokio::spawn(signing_out).await.map_err(|cause| Error::internal(cause.to_string()))?
        }))
    }

    /// The item, or None, or else a task that will give one of those.
    fn get(&self, py: Python, ns: &str, id: &str, key: &[u8]) -> PyResult<Py<PyAny>> {
        let db = &self.open()?.db;
        if let Some(item) = py.detach(|| immediate::get(db, ns, id, key)) {
            return item.map(Item::from).into_py_any(py);
        }
        let get = Get { ns: ns.into(), id: id.into(), key: Bytes::copy_from_slice(key) };
        let task = self
            .task(async move |db| Ok(db.get(&get.ns, &get.id, &get.key).await?.map(Item::from)))?;
        task.into_py_any(py)
    }

    /// The items, and the token of the next page if there is one.
    fn page(&self, scan: &Scan, limit: Option<u64>, resume: Option<&str>) -> PyResult<Task> {
        let query = Query { limit, resume: parse(resume)?, ..scan.0.clone() };
        self.task(async move |db| {
            let page = db.page(query).await?;
            let items = Vec::from_iter(page.items.into_iter().map(Item::from));
            Ok((items, page.next.map(|token| token.to_string())))
        })
    }

    fn search(&self, search: &VectorSearch) -> PyResult<Task> {
        let search = search.0.clone();
        self.task(async move |db| db.search(search).await.map(hits))
    }

    /// None unless it could be answered on this thread.
    fn search_now(&self, py: Python, search: &VectorSearch) -> PyResult<Option<Vec<Vec<Item>>>> {
        let (db, search) = (&self.open()?.db, &search.0);
        Ok(py.detach(|| immediate::search(db, search)).map(hits))
    }

    fn write(&self, operations: &Operations) -> PyResult<Task> {
        let write = operations.0.clone();
        self.task(async move |db| Ok(results::receipt(&db.write(write).await?).to_string()))
    }

    fn call(&self, call: &FunctionCall) -> PyResult<Task> {
        let call = call.0.clone();
        self.task(async move |db| Ok(results::call(&db.call(call).await?)))
    }

    fn watch(&self, scope: &str, options: Keywords) -> PyResult<Task> {
        let watch = arguments::watch(scope, named(options)).map_err(raised)?;
        let (ns, closed) = (watch.scope.ns().to_owned(), self.open()?.closed.child_token());
        self.task(async move |db| Ok(Events::of_watch(ns, db.watch(watch).await?, closed)))
    }

    fn live(&self, scan: &Scan, limit: Option<u64>) -> PyResult<Task> {
        let (query, closed) =
            (Query { limit, ..scan.0.clone() }, self.open()?.closed.child_token());
        self.task(async move |db| Ok(Events::of_live_query(db.live(query).await?, closed)))
    }

    /// Returns the task's id, and when it is due.
    fn delay(&self, work: Work, options: Keywords) -> PyResult<Task> {
        let task = match work {
            Work::Write(operations) => foreshore::Task::Write(operations.0.clone()),
            Work::Call(call) => foreshore::Task::Call(call.0.clone()),
        };
        let delay = arguments::delay(named(options)).map_err(raised)?;
        self.task(async move |db| {
            db.delay(task, delay).await.map(|it| (it.id.to_string(), it.due.as_micros()))
        })
    }

    fn request(&self, name: &str, arguments: &Bound<PyTuple>) -> PyResult<Task> {
        requests::start(&self.open()?.db, name, arguments)
    }
}

#[derive(FromPyObject)]
enum Work<'py> {
    Write(PyRef<'py, Operations>),
    Call(PyRef<'py, FunctionCall>),
}
