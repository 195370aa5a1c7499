//! redb's own way into a file, and threads.

use std::thread::{self, JoinHandle};

use foreshore_edge_replica::Background;
use foreshore_model::{Error, Result};
pub use redb::backends::FileBackend;

use super::Work;

pub fn spawn(work: Work) -> Result<Box<dyn Background>> {
    match thread::Builder::new().name("foreshore-flush".into()).spawn(work) {
        Ok(thread) => Ok(Box::new(Thread(thread))),
        Err(cause) => Err(Error::internal(format!("cannot start a thread: {cause}"))),
    }
}

struct Thread(JoinHandle<Result<()>>);

impl Background for Thread {
    fn is_finished(&self) -> bool {
        self.0.is_finished()
    }

    fn join(self: Box<Self>) -> Result<()> {
        self.0.join().unwrap_or_else(|_| Err(Error::internal("a thread failed on a bug")))
    }
}
