//! The Foreshore edge: a live copy of some scopes, which reads and takes writes with the network down.
//!
//! The replication logic is the state machine in `foreshore-edge-replica`. This crate is its
//! driver: it supplies redb files, a clock, threads and a QUIC connection, and serves requests.
//!
//! ```text
//! core or relay --feed--> upstream --> writer --> replica --> storage (redb)
//!       ^                   |  ^        |  ^
//!       `-----outbox--------'  `-views--+  `-- queued writes and calls -- node
//!                                       `--views--> readers
//! ```
//!
//! One thread, the writer, owns the replica and publishes an immutable view after each sync.
//! Everything else reads views. The edge has its own threads, so its host needs no async runtime.
//! In a browser they are all tasks on the worker's one thread.

mod clock;
#[cfg_attr(target_arch = "wasm32", path = "no_enrolment.rs")]
mod enrolment;
mod failback;
mod followed_scopes;
mod followers;
mod format_1;
#[cfg_attr(not(feature = "plugins"), path = "no_functions.rs")]
mod functions;
mod introduction;
#[warn(missing_docs)]
mod local;
mod node;
#[warn(missing_docs)]
mod options;
mod platform;
mod prompts;
mod reports;
mod served;
#[cfg(not(target_arch = "wasm32"))]
mod serving;
mod state_file;
mod storage;
mod uplink;
mod upstream;
mod user;
mod writer;

use std::any::Any;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{
    Error, Event, Found, Item, Page, Query, Result, Role, Search, Timestamp, Watch,
};
use foreshore_net::{SignOut, UserFolder};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_runtime::task::AbortOnDropHandle;
use foreshore_runtime::time::Instant;
use foreshore_runtime::{Handle, Runtime, new_runtime, on_a_thread, processors, spawn};
use foreshore_server::{
    Identity, Lane, Node, Pages, Server, Service, Updates, get_for_host, page_for_host,
    run_dispatcher, run_indexer, stopping,
};
use foreshore_storage::Folder;
use futures::future::{BoxFuture, FutureExt};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

pub use self::local::LocalView;
use self::node::EdgeNode;
pub use self::options::{EdgeOptions, ListenAddress};

/// The parts that the simulation runs, with its own disk and time. No stable API.
#[doc(hidden)]
pub mod machines {
    pub use foreshore_edge_replica::Decision;

    pub use crate::platform::{DiskUsage, NewFile, Platform, Work};
    pub use crate::prompts::Needs;
    pub use crate::storage::EdgeSnapshot;
    pub use crate::uplink::{Uplink, wait_for_patches};
    pub use crate::writer::{WriterHandle, WriterLoop};
}

/// How long after the feed becomes live its buffers have been freed.
const RELEASE_DELAY: Duration = Duration::from_secs(2);
/// How long signing out waits for buffered writes to reach the outbox.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// A running edge. Dropping it stops it as a crash would, which loses nothing.
///
/// Its futures are boxed. An `async fn` is compiled again into each crate that awaits it, along with
/// all that it awaits or spawns, which here is the whole node.
pub struct Edge {
    service: Arc<Service<EdgeNode>>,
    server: Option<Server>,
    background: Mutex<Vec<AbortOnDropHandle<()>>>,
    threads: Threads,
}

/// A runtime that may be dropped from inside another.
struct Threads {
    handle: Handle,
    runtime: Mutex<Option<Runtime>>,
}

impl Threads {
    fn start(options: &EdgeOptions) -> Result<Self> {
        // The writer, flushes, scans and searches have threads of their own. With no processor to
        // spare, more workers would only wake each other.
        let workers = options.listen.map_or(1, |_| processors().div_ceil(2));
        let runtime = new_runtime("foreshore-edge", workers).map_err(|cause| {
            Error::internal(format!("cannot start the edge's threads: {cause}"))
        })?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Mutex::new(Some(runtime)) })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.get_mut().take() {
            runtime.shutdown_background();
        }
    }
}

/// Runs `work` on the edge's threads, for as long as its result is awaited.
async fn run_on<T: Send + 'static>(
    threads: &Handle,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    // The types are erased, or the runtime's code would be compiled again for each kind of work.
    let work: BoxFuture<Box<dyn Any + Send>> = Box::pin(async { Box::new(work.await) as _ });
    let output = AbortOnDropHandle::new(threads.spawn(work)).await.map_err(|_| stopping())?;
    *output.downcast().expect("it is what the work returned")
}

/// Polls `items` on the edge's threads. The stream ends after an error.
fn poll_on<T: Send + 'static>(
    threads: Handle,
    items: BoxStream<'static, Result<T>>,
) -> BoxStream<'static, Result<T>> {
    let polled = stream::try_unfold((items, threads), async |(mut items, threads)| {
        let next = async move { Ok(items.try_next().await?.map(|item| (item, items))) };
        Ok(run_on(&threads, next).await?.map(|(item, items)| (item, (items, threads))))
    });
    polled.boxed()
}

/// The work is boxed, so that starting a thread is compiled once.
async fn wipe_on_a_thread(work: Box<dyn FnOnce() -> Result<()> + Send>) -> Result<()> {
    on_a_thread("wipe", work).await
}

/// Runs [`EdgeOptions::release_memory`] each time that the feed has caught up.
async fn release_memory(node: Arc<EdgeNode>, release: Option<fn()>) -> Option<()> {
    let (release, mut status) = (release?, node.writer.status.clone());
    loop {
        status.wait_for(|status| status.is_live).await.ok()?;
        foreshore_runtime::time::sleep(RELEASE_DELAY).await;
        release();
        node.writer.call_soon(release);
        status.wait_for(|status| !status.is_live).await.ok()?;
    }
}

fn deadline(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_millis(u32::MAX.into()))
}

impl Edge {
    /// Opens the folder, enrolling or signing in first if it is new. After that an edge starts with or
    /// without a network.
    pub async fn start(options: EdgeOptions) -> Result<Self> {
        enrolment::check_can_start(&options)?;
        Self::start_in(foreshore_net::lock_folder(&options.dir, Role::Edge)?, options).await
    }

    /// As [`Edge::start`]. None if a node is running in the folder.
    pub async fn start_unless_running(options: &EdgeOptions) -> Result<Option<Self>> {
        enrolment::check_can_start(options)?;
        let Some(folder) = foreshore_net::try_lock_folder(&options.dir, Role::Edge)? else {
            return Ok(None);
        };
        Self::start_in(folder, options.clone()).await.map(Some)
    }

    fn start_in(folder: Folder, options: EdgeOptions) -> BoxFuture<'static, Result<Self>> {
        Box::pin(async move {
            let threads = Threads::start(&options)?;
            let starting = run_on(&threads.handle, async move {
                let (node, listener) = EdgeNode::open(&options, folder).await?;
                let compiling = node.functions.clone().run_compiler(node.clone());
                let tasks = [
                    spawn(node.served.run_saver()),
                    spawn(user::run_saver(node.clone(), options.dir.clone())),
                    spawn(upstream::run(node.clone())),
                    spawn(introduction::run(node.clone())),
                    spawn(compiling),
                    spawn(run_dispatcher(node.dispatcher().clone())),
                    spawn(run_indexer(node.clone())),
                    spawn(release_memory(node.clone(), options.release_memory).map(drop)),
                ];
                let background = Vec::from(tasks.map(AbortOnDropHandle::new));
                let service = Service::new(node, options.feed_bytes());
                let serving = options.listen.zip(listener);
                let server =
                    serving.map(|(it, listener)| (it.serve)(listener, service.clone(), &options));
                Ok((service, server, background))
            });
            let (service, server, background) = starting.await?;
            Ok(Self { service, server, background: Mutex::new(background), threads })
        })
    }

    /// Where it serves others, if it does.
    pub fn address(&self) -> Option<SocketAddr> {
        self.server.as_ref().map(Server::address)
    }

    /// For serving another protocol, if the edge serves at all.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn service(&self) -> Option<Arc<dyn foreshore_server::DynService>> {
        self.server.as_ref().map(Server::service)
    }

    /// The core's time, as well as the edge knows it.
    pub fn now(&self) -> Timestamp {
        self.service.node.now()
    }

    /// A snapshot of the edge, for synchronous reads.
    pub fn view(&self) -> LocalView {
        LocalView::new(&self.service.node)
    }

    /// Answers on the calling thread, unless the read has to wait or go upstream.
    pub fn get_now(
        &self,
        ns: &str,
        id: &str,
        key: &[u8],
        context: &Context,
    ) -> Option<Result<Option<Item>>> {
        get_for_host(&*self.service.node, ns, id, key, context)
    }

    /// Reads a short page through an index, on the calling thread. None if it would take longer.
    pub fn page_now(&self, query: &Query, context: &Context) -> Option<Page> {
        page_for_host(&*self.service.node, query, context)
    }

    /// Searches on the calling thread. None if it has to wait or go upstream, or fails here.
    pub fn search_now(&self, search: &Search, context: &Context) -> Option<Found> {
        let is_fresh = self.service.get_view(&Identity::Local).is_fresh_for(context);
        is_fresh.then(|| self.view().search(search).ok())?
    }

    /// Has [`Edge::request`] take aggregates. A program links their code only if it calls this, or
    /// listens.
    pub fn enable_aggregates(&self) {
        self.service.enable_aggregates();
    }

    /// As [`Edge::enable_aggregates`], for searches.
    pub fn enable_searches(&self) {
        self.service.enable_searches();
    }

    /// Answers a request from the host application, which has the edge's own grant. Aggregates and
    /// searches must have been enabled.
    pub fn request(
        &self,
        request: Request,
        context: Context,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            let (service, writes) = (self.service.clone(), request.writes());
            let answer = async move {
                Ok(service
                    .answer(&Identity::Local, request, context, deadline(timeout), Lane::Light)
                    .await)
            };
            run_on(&self.threads.handle, answer).await.unwrap_or_else(|stopped| {
                Err(if writes { Error::outcome_unknown(stopped.message()) } else { stopped })
            })
        })
    }

    /// The stream reads only when it is polled, and ends after an error.
    pub fn watch(
        &self,
        watch: Watch,
        context: Context,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<BoxStream<'static, Result<Event>>>> {
        Box::pin(async move {
            let (service, threads) = (self.service.clone(), self.threads.handle.clone());
            let opening = async move {
                service.watch(&Identity::Local, watch, context, deadline(timeout)).await
            };
            let events = run_on(&threads, opening).await?.into_events();
            Ok(poll_on(threads, events).map_ok(|it| stream::iter(it).map(Ok)).try_flatten().boxed())
        })
    }

    /// A query's result, and then the changes to it. The stream ends after an error.
    pub fn live(
        &self,
        query: Query,
        context: Context,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Updates>> {
        Box::pin(async move {
            let (service, threads) = (self.service.clone(), self.threads.handle.clone());
            let opening = async move {
                service.live(&Identity::Local, query, context, deadline(timeout)).await
            };
            let updates = run_on(&threads, opening).await?;
            Ok(poll_on(threads, updates))
        })
    }

    /// Every page of a query, read at one position.
    pub fn snapshot(
        &self,
        query: Query,
        context: Context,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Pages>> {
        Box::pin(async move {
            let (service, threads) = (self.service.clone(), self.threads.handle.clone());
            let opening = async move {
                service.snapshot(&Identity::Local, query, context, deadline(timeout)).await
            };
            let pages = run_on(&threads, opening).await?;
            Ok(poll_on(threads, pages))
        })
    }

    /// Sleeps by the edge's own timers.
    pub async fn pause(&self, duration: Duration) {
        let sleeping = async move { foreshore_runtime::time::sleep(duration).await };
        run_on(&self.threads.handle, sleeping.map(Ok)).await.ok();
    }

    /// Whether it has been shut down, or has failed.
    pub fn has_stopped(&self) -> bool {
        self.service.node.writer.stopped().now_or_never().is_some()
    }

    /// Resolves, with the cause, if the edge's disk fails and it must be shut down.
    pub async fn failed(&self) -> Error {
        match self.service.node.writer.stopped().await {
            Ok(()) => std::future::pending().await,
            Err(cause) => cause,
        }
    }

    /// Asks the user's callback for a token at once, and has the upstream go by it.
    pub fn renew_token(&self, timeout: Duration) -> BoxFuture<'_, Result<()>> {
        let renewing = user::renew_token(self.service.node.clone(), timeout);
        Box::pin(run_on(&self.threads.handle, renewing))
    }

    /// Shuts a user's edge down, and may wipe it. If writes are pending it refuses, and goes on running.
    pub fn sign_out(&self, how: SignOut) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let (node, service) = (&self.service.node, self.service.clone());
            node.client
                .user()
                .ok_or_else(|| Error::invalid("no user has signed in on this edge"))?;
            // Held to the end, so that no other process takes the edge over before it is wiped.
            let folder = node.folder.upgrade().ok_or_else(stopping)?;
            let check = || user::check_can_sign_out(how, &node.writer.status.borrow(), &node.dir);
            if !how.force {
                let flushing = async move { service.flush_buffer(deadline(FLUSH_TIMEOUT)).await };
                run_on(&self.threads.handle, flushing).await?;
            }
            check()?;
            self.shutdown().await.or_else(|error| if how.force { Ok(()) } else { Err(error) })?;
            check().map_err(|error| error.context("a write arrived as the edge closed"))?;
            if !how.wipe {
                return Ok(());
            }
            let runtime = self.threads.runtime.lock().take();
            wipe_on_a_thread(Box::new(move || {
                // This waits for blocking tasks, which could make files again.
                drop(runtime);
                UserFolder::wipe(&folder)
            }))
            .await
        })
    }

    /// Wipes the user's edge in `dir`, which must not be running.
    pub fn wipe(dir: &Path, force: bool) -> BoxFuture<'static, Result<()>> {
        let dir = dir.to_owned();
        Box::pin(wipe_on_a_thread(Box::new(move || user::wipe_stopped(&dir, force))))
    }

    /// Stops serving and following, closes the files and releases the folder.
    pub fn shutdown(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let service = self.service.clone();
            let closing = async move {
                service.close_buffer().await;
                Ok(())
            };
            run_on(&self.threads.handle, closing).await?;
            self.background.lock().clear();
            let (node, server) =
                (self.service.node.clone(), self.server.as_ref().map(Server::close));
            run_on(&self.threads.handle, async move {
                if let Some(server) = server {
                    server.await;
                }
                node.close().await
            })
            .await
        })
    }
}
