//! The connections and the unanswered requests of one JavaScript thread.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CStr;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock};

use foreshore::{Error, Result};
use foreshore_bindings::javascript::{Connection, Reply, Request, Work};
use futures::future::{FutureExt, join_all};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::task::AbortHandle;

use crate::napi::{Call, Function, Module, Notifier, Returned};
use crate::opening;

/// For connections and timers, of all JavaScript threads. An embedded edge has threads of its own.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("foreshore").enable_all();
    builder.build().expect("a thread can be started")
});

pub struct Host {
    connections: BTreeMap<u64, Arc<Connection>>,
    /// Answers for any connection that has been released.
    released: Arc<Connection>,
    tasks: BTreeMap<u64, AbortHandle>,
    replies: Arc<Replies>,
    /// Used again for each reply that is ready at once, so that a get allocates none.
    reply: Reply,
}

/// The replies that JavaScript has yet to collect, with the numbers of their requests.
struct Replies {
    queue: Mutex<VecDeque<(u64, Reply)>>,
    notifier: Arc<Notifier>,
}

impl Replies {
    /// Once told, JavaScript collects until the queue is empty.
    fn push(&self, number: u64, reply: Reply) {
        let mut queue = self.queue.lock();
        let was_empty = queue.is_empty();
        queue.push_back((number, reply));
        drop(queue);
        if was_empty {
            self.notifier.notify();
        }
    }
}

impl Module for Host {
    const FUNCTIONS: &'static [(&'static CStr, Function<Self>)] = &[
        (c"create", Self::create),
        (c"release", Self::release),
        (c"start", Self::start),
        (c"cancel", Self::cancel),
        (c"nextAnswered", Self::next_answered),
        (c"takeReply", Self::take_reply),
        (c"keepAlive", Self::keep_alive),
        (c"closeAll", Self::close_all),
    ];

    fn new(notifier: Arc<Notifier>) -> Self {
        let released = Connection::default();
        released.detach();
        Self {
            connections: BTreeMap::new(),
            released: Arc::new(released),
            tasks: BTreeMap::new(),
            replies: Arc::new(Replies { queue: Mutex::default(), notifier }),
            reply: Reply::default(),
        }
    }

    /// Flushes buffered writes, and frees each folder for the next thread or process.
    fn end(&mut self) {
        let connections = std::mem::take(&mut self.connections);
        RUNTIME.block_on(join_all(connections.values().map(|connection| connection.close())));
        std::mem::take(&mut self.tasks).values().for_each(AbortHandle::abort);
    }
}

impl Host {
    fn create(&mut self, call: &mut Call) -> Returned {
        self.connections.insert(call.number(0)?, Arc::new(Connection::with_administration()));
        Ok(None)
    }

    fn release(&mut self, call: &mut Call) -> Returned {
        self.connections.remove(&call.number(0)?);
        Ok(None)
    }

    /// Takes a connection, a number for the request, its bytes, and a buffer with an offset. Returns
    /// the length of a reply that it has put there, or a reply that did not fit, or nothing yet.
    fn start(&mut self, call: &mut Call) -> Returned {
        match self.begin(call.number(0)?, call.bytes(2)?) {
            Ok(None) => {}
            Ok(Some(mut work)) => {
                let _entered = RUNTIME.enter();
                let Some(reply) = (&mut work).now_or_never() else {
                    self.spawn(call.number(1)?, work);
                    return Ok(None);
                };
                self.reply = reply.unwrap_or_else(Reply::from);
            }
            Err(error) => self.reply = error.into(),
        }
        let (reply, offset) = (self.reply.as_bytes(), call.number(4)? as usize);
        if call.copy_into(3, offset, reply)? {
            return call.new_number(reply.len() as u64);
        }
        call.new_array_buffer(std::mem::take(&mut self.reply).as_bytes())
    }

    fn begin(&mut self, connection: u64, request: &[u8]) -> Result<Option<Work>> {
        let connection = self.connections.get(&connection).unwrap_or(&self.released);
        let mut request = Request::parse(request)?;
        match opening::start(connection, &mut request)? {
            None => connection.start(request, &mut self.reply),
            work => Ok(work),
        }
    }

    fn spawn(&mut self, number: u64, work: Work) {
        let replies = self.replies.clone();
        let task = RUNTIME.spawn(async move {
            // Or its promise would never settle.
            let caught = AssertUnwindSafe(work).catch_unwind().await;
            let reply = caught.unwrap_or_else(|_| Err(Error::internal("the request panicked")));
            replies.push(number, reply.unwrap_or_else(Reply::from));
        });
        self.tasks.insert(number, task.abort_handle());
    }

    /// Its reply may be in the queue already.
    fn cancel(&mut self, call: &mut Call) -> Returned {
        if let Some(task) = self.tasks.remove(&call.number(0)?) {
            task.abort();
        }
        Ok(None)
    }

    /// The number of the request whose reply is first in the queue.
    fn next_answered(&mut self, call: &mut Call) -> Returned {
        let first = self.replies.queue.lock().front().map(|(number, _)| *number);
        first.map_or(Ok(None), |number| call.new_number(number))
    }

    fn take_reply(&mut self, call: &mut Call) -> Returned {
        let Some((number, reply)) = self.replies.queue.lock().pop_front() else { return Ok(None) };
        self.tasks.remove(&number);
        call.new_array_buffer(reply.as_bytes())
    }

    /// Takes the number of requests that the thread's event loop must wait for.
    fn keep_alive(&mut self, call: &mut Call) -> Returned {
        call.keep_alive(call.number(0)? > 0)
    }

    /// For `process.exit`, which does not end the module.
    fn close_all(&mut self, _: &mut Call) -> Returned {
        self.end();
        Ok(None)
    }
}
