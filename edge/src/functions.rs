//! The edge's own sandbox. It is started on first need, so an edge without plugins never pays for it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreshore_engine::{Plugins, Rehearsal};
use foreshore_model::catalog::Member;
use foreshore_model::{Call, ErrorKind, Result, Timestamp, Write};
use foreshore_serve::{Node, blocking};
use tokio::sync::Semaphore;

use crate::node::EdgeNode;

/// A spinning function holds one of these until its time is up.
const RUNNING: usize = 8;

pub(crate) struct Functions {
    dir: PathBuf,
    plugins: OnceLock<Result<Plugins>>,
    running: Arc<Semaphore>,
}

impl Functions {
    pub fn new(dir: &Path) -> Self {
        Self {
            dir: dir.into(),
            plugins: OnceLock::new(),
            running: Arc::new(Semaphore::new(RUNNING)),
        }
    }

    fn plugins(&self) -> Result<&Plugins> {
        self.plugins.get_or_init(|| Plugins::new(&self.dir)).as_ref().map_err(Clone::clone)
    }
}

impl EdgeNode {
    /// The function's result and its writes. None if the edge cannot run it.
    pub async fn rehearse(
        self: &Arc<Self>,
        caller: &Arc<Member>,
        call: &Call,
        time: Timestamp,
    ) -> Option<(Result<Bytes>, Write)> {
        let slot = self.functions.running.clone().acquire_owned().await;
        let (node, caller, call) = (self.clone(), caller.clone(), call.clone());
        let rehearsed = blocking(move || {
            let _while_running = slot;
            match node.functions.plugins()?.rehearse(node.view(), &caller, &call, time)? {
                Some(Rehearsal { value: Err(fault), .. })
                    if fault.kind() == ErrorKind::Internal =>
                {
                    Err(fault)
                }
                rehearsal => Ok(rehearsal.map(|Rehearsal { value, write }| (value, write))),
            }
        });
        rehearsed
            .await
            .inspect_err(|fault| tracing::warn!("cannot run a function here: {fault}"))
            .ok()?
    }
}
