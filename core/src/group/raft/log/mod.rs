//! The Raft log, which is also the core's only write-ahead log.
//!
//! Every change is made in memory first, to the [`Extent`], and then queued for the [`Writer`].
//! The extent decides what the log holds, and keeps an entry at least until it is synced; so an
//! append is readable at once, and a leader applies its entries without reading the disk.

mod disk;
mod extent;
mod writer;

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foreshore_model::{Error, Result};
use futures::{Stream, TryStreamExt, stream};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use self::disk::{Change, Disk, WriteCount};
use self::extent::Extent;
use self::writer::{Log, State, Writer};
use super::types::{Entry, LogId, NodeId, Types, Vote, weight};
use crate::files::blocking;
use crate::group::rocks::Memory;

/// The most that may be proposed and not yet applied. A larger batch goes alone.
pub const IN_FLIGHT_BYTES: u32 = 64 << 20;
/// A read that may stop early stops with the entry that takes it to this many bytes.
const READ_BYTES: u64 = 4 << 20;

pub struct LogStore {
    writer: Writer,
    log: Arc<Log>,
    node: NodeId,
    synced: watch::Receiver<u64>,
    committed: Option<LogId>,
}

impl LogStore {
    /// Opens the log in `dir`, or starts one for a node with a new id. Holds `open` until it closes.
    pub fn open(
        dir: &Path,
        memory: &Memory,
        limit: u64,
        writes: WriteCount,
        open: TaskTrackerToken,
    ) -> Result<Self> {
        let disk = Disk::open(dir, memory)?.counted_in(writes);
        let (contents, recent_bytes) = (disk.contents(), memory.recent_entry_bytes());
        let node = match contents.node()? {
            Some(node) => node,
            None => {
                let node = rand::random();
                disk.write([&Change::Name(node)])?;
                node
            }
        };
        let mut extent = Extent::after(contents.purged()?);
        for entry in contents.entries(0..u64::MAX) {
            extent.push(entry?)?;
            extent.shrink_recent(recent_bytes);
        }
        let (tell_synced, synced) = watch::channel(extent.last().next_index());
        let log = Arc::new(Log {
            disk,
            state: Mutex::new(State { extent, vote: contents.vote()?, unsynced_bytes: 0 }),
            recent_bytes,
            limit,
            space_limit: AtomicU64::new(u64::MAX),
            over_limit: Notify::new(),
            _open: open,
        });
        let writer = Writer::spawn(log.clone(), tell_synced)?;
        Ok(Self { writer, log, node, synced, committed: None })
    }

    /// Has Raft apply this much as it starts, without waiting for a leader.
    pub fn replay_through(&mut self, committed: Option<LogId>) {
        self.committed = committed;
    }

    /// The index after the last one that is synced.
    pub fn synced(&self) -> watch::Receiver<u64> {
        self.synced.clone()
    }

    pub fn last(&self) -> Option<LogId> {
        self.log.state.lock().extent.last()
    }

    pub fn node(&self) -> NodeId {
        self.node
    }

    pub fn has_voted(&self) -> bool {
        self.log.state.lock().vote.is_some()
    }

    pub fn reader(&self) -> LogReader {
        LogReader(self.log.clone())
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = LogReader;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let extent = &self.log.state.lock().extent;
        Ok(LogState { last_purged_log_id: extent.purged(), last_log_id: extent.last() })
    }

    async fn get_log_reader(&mut self) -> LogReader {
        self.reader()
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.committed)
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.writer.write(Change::Vote(*vote)).await?;
        self.log.state.lock().vote = Some(*vote);
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, synced: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries = Vec::from_iter(entries);
        let backlog = {
            let mut state = self.log.state.lock();
            for entry in &entries {
                state.extent.push(entry.clone()).map_err(io::Error::other)?;
                state.unsynced_bytes += weight(entry);
            }
            state.unsynced_bytes
        };
        if backlog <= u64::from(IN_FLIGHT_BYTES) {
            return self.writer.submit(Change::Append(entries), synced);
        }
        // Other voters can commit faster than this disk writes. Then Raft has to wait for it.
        self.writer.write(Change::Append(entries)).await?;
        synced.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let gone = self.log.state.lock().extent.truncate_after(last);
        self.writer.write(Change::Truncate(gone)).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let gone = self.log.state.lock().extent.purge_through(last);
        self.writer.write(Change::Purge(gone, last)).await
    }
}

#[derive(Clone)]
pub struct LogReader(Arc<Log>);

impl LogReader {
    pub fn bytes(&self) -> u64 {
        self.0.state.lock().extent.bytes()
    }

    pub fn purged(&self) -> Option<LogId> {
        self.0.state.lock().extent.purged()
    }

    pub fn disk(&self) -> &Disk {
        &self.0.disk
    }

    /// Whether a purge can only be for lack of disk space.
    pub fn is_within_normal_limit(&self) -> bool {
        self.bytes() <= self.0.limit
    }

    /// Lowers the limit to `bytes`, until the next call.
    pub fn limit_to(&self, bytes: u64) {
        if self.0.space_limit.swap(bytes, Ordering::Relaxed) > bytes {
            self.0.over_limit.notify_one();
        }
    }

    /// Waits until the log is over its limit, and returns the index to purge through. That leaves a
    /// quarter of the limit, from which a member that is a little behind can still catch up.
    pub async fn over_limit(&self) -> u64 {
        loop {
            {
                let (extent, limit) = (&self.0.state.lock().extent, self.0.limit());
                if extent.bytes() > limit
                    && let Some(index) = extent.last_beyond(limit / 4)
                {
                    return index;
                }
            }
            self.0.over_limit.notified().await;
        }
    }

    async fn read(&self, range: impl RangeBounds<u64>, bytes: u64) -> io::Result<Vec<Entry>> {
        let (older, recent, contents) = {
            let state = self.0.state.lock();
            let (older, recent) = state.extent.locate(range, bytes);
            if older.is_empty() {
                return Ok(recent);
            }
            // Taken under the lock, so that no purge or truncation comes between the two parts.
            (older, recent, self.0.disk.contents())
        };
        let read = blocking(move || {
            let mut entries = contents.entries(older.clone()).collect::<Result<Vec<_>>>()?;
            if !entries.iter().map(|entry| entry.log_id.index).eq(older.clone()) {
                return Err(Error::internal(format!(
                    "the Raft log lacks some of entries {older:?}"
                )));
            }
            entries.extend(recent);
            Ok(entries)
        });
        read.await.map_err(io::Error::other)
    }
}

impl RaftLogReader<Types> for LogReader {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.read(range, u64::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, READ_BYTES).await
    }

    /// Reads a piece at a time, because a restart applies the whole log through one stream.
    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let (reader, range) = (&*self, self.0.state.lock().extent.clamp(range));
        let pieces = stream::try_unfold(range, move |rest| async move {
            let piece = reader.read(rest.clone(), READ_BYTES).await?;
            let rest = piece.last().map(|last| last.log_id.index + 1..rest.end);
            io::Result::Ok(rest.map(|rest| (stream::iter(piece.into_iter().map(Ok)), rest)))
        });
        pieces.try_flatten()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.state.lock().vote)
    }
}
