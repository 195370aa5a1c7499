//! The `foreshore` command: it runs nodes, and talks to them through the public `Db` alone.
//!
//! `grammar` parses the command line, `command` has a module for each command, and `session`
//! connects to the node. `transfer`, `bench` and `authoring` hold the three large commands.
//!
//! Results go to stdout and everything else to stderr. The exit code follows the kind of error.

mod allocator;
mod authoring;
mod bench;
mod command;
mod config;
mod examples;
mod field_check;
mod flags;
mod grammar;
mod input;
mod logging;
mod output;
mod session;
mod sign_in;
mod spool;
mod stop;
mod suggest;
mod table;
mod transfer;

use std::process::ExitCode;

use foreshore::{Error, ErrorKind, Result};
use tokio::runtime::Builder;

use crate::grammar::Invocation;

fn main() -> ExitCode {
    match grammar::parse(std::env::args_os().collect()).and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            ExitCode::from(exit_code(error.kind()))
        }
    }
}

fn run(Invocation { command, session, named }: Invocation) -> Result<()> {
    // A client command is too short for a thread pool to pay off.
    let mut builder = if command.runs_node() {
        allocator::configure();
        node_runtime()
    } else {
        Builder::new_current_thread()
    };
    let runtime = builder
        .enable_all()
        .build()
        .map_err(|cause| Error::internal(format!("cannot start the async runtime: {cause}")))?;
    if command.runs_node() {
        runtime.spawn(allocator::release_freed_memory());
    }
    let result = runtime.block_on(async move {
        let result = match (command.run(&session, grammar::grammar).await, session.opened()) {
            (Err(error), Some(db)) => Err(named.explain(error, db).await),
            (result, _) => result,
        };
        session.close().await;
        result
    });
    // A thread may still be waiting on stdin.
    runtime.shutdown_background();
    result
}

/// One processor is left for the threads of the log and the store. A worker that had to share its
/// processor with them would hold up its tasks each time that it was preempted.
fn node_runtime() -> Builder {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(foreshore_server::processors().saturating_sub(1).max(1));
    builder
}

fn exit_code(kind: ErrorKind) -> u8 {
    match kind {
        ErrorKind::Invalid => 2,
        ErrorKind::NotFound => 3,
        ErrorKind::ConditionFailed => 4,
        ErrorKind::Unavailable | ErrorKind::OutcomeUnknown => 5,
        ErrorKind::Denied | ErrorKind::Expired => 6,
        _ => 1,
    }
}
