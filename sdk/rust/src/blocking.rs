//! The same API for programs that are not async. Do not call it from inside an async runtime.

use std::path::Path;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{
    Aggregate, Aggregated, Call, CallResult, Delay, Error, Event, Found, Item, LiveResult, Page,
    Position, Query, ReadLevel, Receipt, Result, Scheduled, Search, SeriesEvent, Status, Task,
    Watch, Write,
};
use foreshore_net::{SignIn, SignOut};
use futures::stream::{BoxStream, StreamExt};
use tokio::runtime::{Builder, Runtime};

/// A [`Db`](crate::Db) whose methods wait for their results.
#[derive(Clone)]
pub struct Db {
    inner: crate::Db,
    /// For a connection. An embedded edge brings its own.
    runtime: Option<Arc<Runtime>>,
}

impl Db {
    /// See [`Db::connect`](crate::Db::connect).
    pub fn connect(dir: impl AsRef<Path>) -> Result<Self> {
        Self::remote(crate::Db::connect(dir))
    }

    /// See [`Db::login`](crate::Db::login).
    pub fn login(ticket: &str, dir: impl AsRef<Path>, address: Option<&str>) -> Result<Self> {
        Self::remote(crate::Db::login(ticket, dir, address))
    }

    /// See [`Db::sign_in`](crate::Db::sign_in). [`SignIn::blocking`] takes a plain function.
    pub fn sign_in(sign_in: SignIn) -> Result<Self> {
        Self::remote(crate::Db::sign_in(sign_in))
    }

    /// See [`Db::wipe`](crate::Db::wipe).
    #[cfg(feature = "edge")]
    pub fn wipe(dir: impl AsRef<Path>, force: bool) -> Result<()> {
        futures::executor::block_on(crate::Db::wipe(dir, force))
    }

    /// See [`Db::open`](crate::Db::open).
    #[cfg(feature = "edge")]
    pub fn open(options: crate::EdgeOptions) -> Result<Self> {
        Ok(Self { inner: futures::executor::block_on(crate::Db::open(options))?, runtime: None })
    }

    /// See [`Db::share`](crate::Db::share).
    #[cfg(feature = "edge")]
    pub fn share(options: crate::EdgeOptions) -> Result<Self> {
        Self::remote(crate::Db::share(options))
    }

    fn remote(connect: impl Future<Output = Result<crate::Db>>) -> Result<Self> {
        // With a worker, so that the connection is kept alive between calls.
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime =
            runtime.map_err(|cause| Error::internal(format!("cannot start a thread: {cause}")))?;
        Ok(Self { inner: runtime.block_on(connect)?, runtime: Some(Arc::new(runtime)) })
    }

    /// Waits for any method of the async handle: `db.run(async |db| db.namespaces().await)`.
    pub fn run<T>(&self, work: impl AsyncFnOnce(&crate::Db) -> T) -> T {
        let mut output = None;
        self.block_on(pin!(async { output = Some(work(&self.inner).await) }));
        output.expect("the work has finished")
    }

    /// Not generic, or each executor would have its own copy of each future.
    fn block_on(&self, work: Pin<&mut dyn Future<Output = ()>>) {
        match &self.runtime {
            Some(runtime) => runtime.block_on(work),
            None => futures::executor::block_on(work),
        }
    }

    /// See [`Db::with_timeout`](crate::Db::with_timeout).
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { inner: self.inner.with_timeout(timeout), runtime: self.runtime.clone() }
    }

    /// See [`Db::with_read_level`](crate::Db::with_read_level).
    #[must_use]
    pub fn with_read_level(&self, level: ReadLevel) -> Self {
        Self { inner: self.inner.with_read_level(level), runtime: self.runtime.clone() }
    }

    /// See [`Db::get`](crate::Db::get).
    pub fn get(&self, ns: &str, id: &str, key: impl AsRef<[u8]>) -> Result<Option<Item>> {
        #[cfg(feature = "edge")]
        if let Some(Ok(item)) = self.inner.get_now(ns, id, key.as_ref())
            && item.as_ref().is_none_or(|item| item.large.is_none())
        {
            return Ok(item);
        }
        self.run(async |db| db.get(ns, id, key).await)
    }

    /// See [`Db::page`](crate::Db::page).
    pub fn page(&self, query: Query) -> Result<Page> {
        self.run(async |db| db.page(query).await)
    }

    /// See [`Db::explain`](crate::Db::explain).
    pub fn explain(&self, query: Query) -> Result<crate::Plan> {
        self.run(async |db| db.explain(query).await)
    }

    /// See [`Db::scan`](crate::Db::scan).
    pub fn scan(&self, query: Query) -> impl Iterator<Item = Result<Item>> + use<> {
        self.iterate(self.inner.scan(query))
    }

    /// See [`Db::snapshot`](crate::Db::snapshot).
    pub fn snapshot(&self, query: Query) -> Result<impl Iterator<Item = Result<Item>> + use<>> {
        Ok(self.iterate(self.run(async |db| db.snapshot(query).await)?))
    }

    /// See [`Db::search`](crate::Db::search).
    pub fn search(&self, search: Search) -> Result<Found> {
        #[cfg(feature = "edge")]
        if let Some(found) = self.inner.search_now(&search) {
            return Ok(found);
        }
        self.run(async |db| db.search(search).await)
    }

    /// See [`Db::watch`](crate::Db::watch).
    pub fn watch(&self, watch: Watch) -> Result<impl Iterator<Item = Result<Event>> + use<>> {
        Ok(self.iterate(self.run(async |db| db.watch(watch).await)?))
    }

    /// See [`Db::live`](crate::Db::live).
    pub fn live(&self, query: Query) -> Result<impl Iterator<Item = Result<LiveResult>> + use<>> {
        Ok(self.iterate(self.run(async |db| db.live(query).await)?))
    }

    /// See [`Db::write`](crate::Db::write).
    pub fn write(&self, write: impl Into<Write>) -> Result<Receipt> {
        self.run(async |db| db.write(write).await)
    }

    /// See [`Db::call`](crate::Db::call).
    pub fn call(&self, call: Call) -> Result<CallResult> {
        self.run(async |db| db.call(call).await)
    }

    /// See [`Db::events`](crate::Db::events).
    pub fn events(&self, query: Query) -> impl Iterator<Item = Result<SeriesEvent>> + use<> {
        self.iterate(self.inner.events(query))
    }

    /// See [`Db::aggregate`](crate::Db::aggregate).
    pub fn aggregate(&self, aggregate: Aggregate) -> Result<Aggregated> {
        self.run(async |db| db.aggregate(aggregate).await)
    }

    /// See [`Db::delay`](crate::Db::delay).
    pub fn delay(&self, task: impl Into<Task>, delay: Delay) -> Result<Scheduled> {
        self.run(async |db| db.delay(task, delay).await)
    }

    /// See [`Db::check_schema`](crate::Db::check_schema).
    pub fn check_schema(
        &self,
        ns: &str,
        schema: Option<crate::Schema>,
    ) -> impl Iterator<Item = Result<crate::Violation>> + use<> {
        self.iterate(self.inner.check_schema(ns, schema))
    }

    /// See [`Db::status`](crate::Db::status).
    pub fn status(&self) -> Result<Status> {
        self.run(async |db| db.status().await)
    }

    /// See [`Db::ready`](crate::Db::ready).
    pub fn ready(&self) -> Result<()> {
        self.run(async |db| db.ready().await)
    }

    /// See [`Db::sync`](crate::Db::sync).
    pub fn sync(&self) -> Result<Position> {
        self.run(async |db| db.sync().await)
    }

    /// See [`Db::renew_token`](crate::Db::renew_token).
    pub fn renew_token(&self) -> Result<()> {
        self.run(async |db| db.renew_token().await)
    }

    /// See [`Db::sign_out`](crate::Db::sign_out).
    pub fn sign_out(&self, how: SignOut) -> Result<()> {
        self.run(async |db| db.sign_out(how).await)
    }

    /// See [`Db::close`](crate::Db::close).
    pub fn close(&self) {
        self.run(async |db| db.close().await);
    }

    fn iterate<T>(&self, mut stream: BoxStream<'static, T>) -> impl Iterator<Item = T> + use<T> {
        let db = self.clone();
        std::iter::from_fn(move || db.run(async |_| stream.next().await))
    }
}
