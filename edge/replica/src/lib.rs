//! An edge's replica, as a state machine with no I/O, threads or clock.
//!
//! An edge keeps a copy of some of the core's data. The *feed* keeps that copy current, and the
//! *outbox* holds the writes and calls made on the edge until the core has decided them.
//! [`EdgeReplica`] has the logic of both. A driver gives it a [`Storage`], and then repeats:
//!
//! 1. [`EdgeReplica::set_time`], and one method for each message that is waiting: a feed event, a
//!    write to queue, the core's decisions.
//! 2. [`EdgeReplica::sync`], which makes all of them durable in one write.
//! 3. [`EdgeReplica::poll_output`], for the views to publish and the replies to send.
//! 4. [`EdgeReplica::flush`], which moves rows from the log to the state file, and step 3 again.
//!
//! An [`OutboxSender`] reads the published views and chooses the entries to deliver next.
//!
//! # Invariants
//!
//! - No change is shown to readers, and no reply is released, before it is durable.
//! - A queued write that the core applies is visible throughout, first as pending and then as
//!   committed. Its entry leaves the outbox in the sync that makes its commit visible.
//! - Entries are delivered and retired in the order in which they were queued.
//! - A view holds a scope only if it has all of that scope's rows, and covers a member only if it
//!   has had every change of that member's entry.
//! - A state file can be copied again. Whatever exists only on this edge is in the log, or is an outcome.
//! - Damage costs only what it touches, and is always reported.

mod damage_report;
mod denials;
mod floors;
mod format_1;
mod key_sorter;
mod log;
mod lost;
mod machine;
mod memtable;
mod outbox;
mod outcomes;
mod overlay;
mod patches;
mod sender;
mod served;
mod staged;
mod state;
mod storage;

pub use self::damage_report::DAMAGE_FOLDER;
pub use self::format_1::{Format1Log, migrate_format_1};
pub use self::lost::FORKED;
pub use self::machine::{
    Config, EdgeReplica, Output, SyncStatus, Time, changes_between, check_still_holds,
};
pub use self::outbox::{CallToQueue, Decision, Queued, rows_after};
pub use self::sender::{OutboxBatch, OutboxSender};
pub use self::served::Served;
pub use self::storage::{Background, EditRef, Maintained, ReplicaSnapshot, Storage, pack, unpack};
