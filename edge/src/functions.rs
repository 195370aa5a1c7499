//! The edge's own sandbox. It is started on first need, so an edge without plugins never pays for it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreshore_engine::{Plugins, Rehearsal};
use foreshore_model::{Call, ErrorKind, Result, Timestamp, Write};
use foreshore_serve::{Ask, Turns, blocking};
use foreshore_state::View;

use crate::store::EdgeSnapshot;

pub(crate) struct Functions {
    dir: PathBuf,
    plugins: OnceLock<Result<Plugins>>,
    turns: Turns,
}

impl Functions {
    pub fn new(dir: &Path) -> Arc<Self> {
        Arc::new(Self { dir: dir.into(), plugins: OnceLock::new(), turns: Turns::default() })
    }

    fn plugins(&self) -> Result<&Plugins> {
        self.plugins.get_or_init(|| Plugins::new(&self.dir)).as_ref().map_err(Clone::clone)
    }

    /// The function's result and its writes. None if the edge cannot run it.
    pub async fn rehearse(
        self: &Arc<Self>,
        view: Arc<View<EdgeSnapshot>>,
        (call, time): (&Call, Timestamp),
        ask: &Ask,
    ) -> Result<Option<(Result<Bytes>, Write)>> {
        let turn = self.turns.take(&ask.caller.member, call, ask.deadline).await?;
        let (functions, caller, call) = (self.clone(), ask.caller.member.clone(), call.clone());
        let rehearsed = blocking(move || {
            let _while_running = turn;
            match functions.plugins()?.rehearse(view, &caller, &call, time)? {
                Some(Rehearsal { value: Err(fault), .. })
                    if fault.kind() == ErrorKind::Internal =>
                {
                    Err(fault)
                }
                rehearsal => Ok(rehearsal.map(|Rehearsal { value, write }| (value, write))),
            }
        });
        Ok(rehearsed.await.unwrap_or_else(|fault| {
            tracing::warn!("cannot run a function here, so it is left to the core: {fault}");
            None
        }))
    }
}
