//! The Raft log, which is also the core's write-ahead log and its commit log.
//!
//! A batch is stored once, in the [segment log](foreshore_storage::log). Raft finds it there by its
//! index, through the [`Extent`], and feeds by its position, through the view's commit log. A purge
//! only shortens the extent. A segment is removed once neither index reaches it.
//!
//! An append goes to the extent first, which keeps it in memory at least until it is synced. So it is
//! readable at once, and a leader applies its entries without reading the disk.

mod disk;
mod extent;
mod hard_state;
mod records;
mod scan;
mod synced;
mod writer;

use std::fmt::Debug;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem};

use foreshore_model::Result;
use foreshore_server::blocking;
use foreshore_storage::log::{self as segment_log, Address, Reader};
use futures::{Stream, TryStreamExt, stream};
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::{Notify, watch};
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use self::disk::{Disk, WriteCount};
pub use self::extent::Extent;
pub use self::hard_state::{HardState, REMEDY};
pub use self::records::append_entry;
pub use self::scan::{LogLimits, Scan};
use self::synced::EarlyReports;
pub use self::synced::{PeerPermit, Synced};
use self::writer::{Log, State, Writer};
use super::types::{Entry, LogId, NodeId, Proposal, Types, Vote, proposal};
use crate::group::rocks::Memory;

/// A read that may stop early stops with the entry that takes it to this many bytes.
const READ_BYTES: u64 = 4 << 20;

pub struct LogStore {
    _writer: Writer,
    log: Arc<Log>,
    node: NodeId,
    committed: Option<LogId>,
    /// An append waits for the disk if it leaves more than this unsynced.
    backlog_bytes: u64,
}

impl LogStore {
    /// It asks to be purged at `limit` bytes, and holds `open` until it closes.
    pub fn new(
        (disk, extent): (Disk, Extent),
        memory: &Memory,
        limit: u64,
        open: TaskTrackerToken,
    ) -> Result<Self> {
        let HardState { node, vote, .. } = disk.hard_state();
        let state = State {
            synced: watch::Sender::new(Ok(extent.synced().end)),
            extent,
            vote,
            callbacks: Vec::new(),
            early: EarlyReports::default(),
            is_closing: false,
        };
        let log = Arc::new(Log {
            disk: Mutex::new(disk),
            truncating: RwLock::default(),
            state: Mutex::new(state),
            has_work: Condvar::new(),
            recent_bytes: memory.recent_entry_bytes(),
            limit,
            space_limit: AtomicU64::new(u64::MAX),
            over_limit: Notify::new(),
            _open: open,
        });
        let (_writer, backlog_bytes) =
            (Writer::spawn(log.clone())?, memory.in_flight_bytes().into());
        Ok(Self { _writer, log, node, committed: None, backlog_bytes })
    }

    async fn change(
        &self,
        change: impl FnOnce(&Log, &mut Disk) -> Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let log = self.log.clone();
        blocking(move || log.change(|disk| change(&log, disk))).await.map_err(io::Error::other)
    }

    /// Has Raft apply this much as it starts, without waiting for a leader.
    pub fn replay_through(&mut self, committed: Option<LogId>) {
        self.committed = committed;
    }

    pub fn synced(&self) -> Synced {
        Synced(self.log.state.lock().synced.subscribe())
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
        let vote = *vote;
        self.change(move |_, disk| disk.save_vote(vote)).await?;
        self.log.state.lock().vote = Some(vote);
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, mut synced: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let (backlog, early) = {
            let mut state = self.log.state.lock();
            let mut own_end = None;
            for entry in entries {
                let is_own = proposal(&entry).is_some_and(Proposal::is_in_flight);
                own_end = is_own.then_some(entry.log_id.index + 1);
                state.extent.push(entry).map_err(io::Error::other)?;
            }
            let is_early = own_end.is_some_and(|end| state.early.allow(end));
            let early = is_early.then(|| mem::replace(&mut synced, IOFlushed::noop()));
            state.callbacks.push(synced);
            (state.extent.unsynced_bytes(), early)
        };
        self.log.has_work.notify_one();
        if let Some(early) = early {
            early.io_completed(Ok(()));
        }
        if backlog > self.backlog_bytes {
            // Other voters can commit faster than this disk writes. Then Raft has to wait for it.
            self.change(|_, _| Ok(())).await?;
        }
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.change(move |log, disk| {
            let _no_reads = log.truncating.write();
            let Some(from) = log.state.lock().extent.truncate_after(last) else { return Ok(()) };
            disk.truncate(from)?;
            let mut state = log.state.lock();
            state.extent.set_segments(disk.reader());
            state.publish_synced();
            Ok(())
        })
        .await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.change(move |log, disk| {
            disk.save_purged(last).map(|()| log.state.lock().extent.purge_through(last))
        })
        .await
    }
}

#[derive(Clone)]
pub struct LogReader(Arc<Log>);

impl LogReader {
    pub fn bytes(&self) -> u64 {
        self.0.state.lock().extent.bytes()
    }

    pub fn peer_permit(&self) -> PeerPermit {
        let state = self.0.state.lock();
        state.early.permit(Synced(state.synced.subscribe()))
    }

    /// Nothing is written until the result is dropped.
    #[cfg(test)]
    pub fn stall_disk(&self) -> impl Sized {
        self.0.disk.lock()
    }

    /// All that is synced, purged entries and other history included.
    pub fn segments(&self) -> Reader {
        self.0.state.lock().extent.segments().clone()
    }

    /// Where entry `index` lies. It must be synced, and not purged.
    pub fn span(&self, index: u64) -> Range<Address> {
        let extent = &self.0.state.lock().extent;
        assert!(extent.synced().contains(&index), "entry {index} is not on the disk");
        extent.address(index)..extent.address(index + 1)
    }

    /// Raft needs no record before this.
    pub fn start(&self) -> Address {
        self.0.state.lock().extent.address(0)
    }

    /// Removes the segments that end by `address`, and lets appends in after each. Blocks.
    pub fn remove_before(&self, address: Address) -> Result<()> {
        while let Some(end) = self.segments().first_segment_end().filter(|end| *end <= address) {
            self.0.change(|disk| {
                disk.remove_before(end)?;
                self.0.state.lock().extent.set_segments(disk.reader());
                Ok(())
            })?;
        }
        Ok(())
    }

    /// See [`Disk::end_segment`]. Blocks.
    pub fn end_segment(&self, least_bytes: u64) -> Result<()> {
        self.0.change(|disk| disk.end_segment(least_bytes))
    }

    /// See [`Disk::count_write`]. Blocks.
    pub fn count_write(&self) -> Result<()> {
        self.0.change(Disk::count_write)
    }

    /// Goes on in the `segments` of a snapshot that stands at `last`. The entries after that are
    /// copied, since a leader may have counted on them. See [`Disk::replace`]. Blocks.
    pub fn replace(
        &self,
        segments: segment_log::Log,
        last: LogId,
        switch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.0.change(|disk| {
            let later = {
                let extent = &self.0.state.lock().extent;
                extent.locate(last.index + 1..extent.synced().end, u64::MAX)
            };
            let addresses = disk.replace(segments, &later.read()?, switch)?;
            let mut state = self.0.state.lock();
            state.extent.purge_through(last);
            state.extent.note_moved(addresses, disk.reader());
            state.publish_synced();
            Ok(())
        })
    }

    /// Whether a purge can only be for the sake of [`Self::limit_to`].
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
        let (range, located) = {
            let extent = &self.0.state.lock().extent;
            let range = extent.clamp(range);
            (range.clone(), extent.locate(range, bytes))
        };
        if !located.needs_disk() {
            return located.read().map_err(io::Error::other);
        }
        let log = self.0.clone();
        let read = blocking(move || {
            let _no_truncation = log.truncating.read();
            let located = log.state.lock().extent.locate(range, bytes);
            located.read()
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
