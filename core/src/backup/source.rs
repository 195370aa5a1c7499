//! What a backup is read from: a checkpoint, in this process or at the other end of a stream.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::{Error, Position, Result, Timestamp, limits};
use foreshore_net::{Authority, Channel, FrameReader, FrameWriter};
use foreshore_protocol::Secret;
use foreshore_server::{blocking, in_background};
use foreshore_state::{Replica, Store, View};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::layout::CHUNK_BYTES;
use super::rate_limiter::RateLimiter;
use super::segment::SEGMENT_BYTES;
use crate::cluster::ClusterState;
use crate::group::Group;
use crate::group::raft::{Checkpoint, Consensus, StoreFile};
use crate::group::rocks::{RocksSnapshot, RocksStore};

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);
/// A part is sent in pieces, evenly spaced. Whole, it would hold up a thread that serves requests.
const PIECE_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum SourceRequest {
    /// Always the first. `since` is the newest commit that the asker has.
    Describe { since: Position },
    /// Answered with the part's length, and then with its pieces, at `rate` bytes a second.
    Read { part: Part, rate: u64 },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Part {
    Chunk {
        file: String,
        offset: u64,
    },
    /// An encoded batch.
    Log {
        after: Position,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub cluster: String,
    pub authority: Secret,
    pub position: Position,
    pub time: Timestamp,
    /// Whether it is known to hold all that had been committed when it was asked for.
    pub is_current: bool,
    /// Whether its log continues from `since`.
    pub has_log: bool,
    pub files: Vec<StoreFile>,
}

/// The parts of a running core that backups use.
#[derive(Clone)]
pub struct LocalCore {
    pub group: Arc<Group>,
    pub consensus: Consensus,
    pub cluster: Arc<ClusterState>,
    pub authority: Arc<Authority>,
    pub dir: PathBuf,
}

/// A checkpoint, opened for reading.
pub struct OpenCheckpoint {
    /// Its commit log may go beyond its position.
    view: Arc<View<RocksSnapshot>>,
    // Last, so that the files outlive the store that has them open.
    checkpoint: Checkpoint,
}

impl OpenCheckpoint {
    pub async fn take(core: &LocalCore, since: Position) -> Result<(Self, Description)> {
        if core.group.awaits_activation() {
            return Err(Error::condition_failed(
                "this cluster was restored and may be a practice copy, whose backups would pass for \
                 the real ones; if it is the real cluster, run `cluster activate` first",
            ));
        }
        // A core that has lost its majority is the one most worth a backup.
        let is_current = core.cluster.sync(Instant::now() + CATCH_UP_TIMEOUT).await.is_ok();
        let (checkpoint, log) = core.consensus.checkpoint().await?;
        let (opened, files) = blocking(move || {
            let files = checkpoint.list()?;
            let snapshot = RocksStore::open_to_read(checkpoint.path())?.snapshot()?;
            let replica = Replica::load(&snapshot)?;
            Ok((Self { view: Arc::new(View::new(snapshot, replica, log)), checkpoint }, files))
        })
        .await?;
        let (authority, replica) = (&core.authority, &opened.view.replica);
        let description = Description {
            cluster: authority.fingerprint(),
            authority: authority.key(),
            position: replica.position,
            time: replica.time,
            is_current,
            has_log: log_continues_from(&opened.view, since),
            files,
        };
        Ok((opened, description))
    }

    async fn read(&self, part: Part) -> Result<Bytes> {
        match part {
            Part::Chunk { file, offset } => {
                let read = self.checkpoint.reading(&file, offset, CHUNK_BYTES as usize);
                in_background("read", read).await
            }
            Part::Log { after } => {
                let view = self.view.clone();
                let read = move || {
                    let mut batch = view.log_after(after, SEGMENT_BYTES)?;
                    if batch.through.seq > view.position().seq {
                        (batch.through, batch.time) = (view.position(), view.replica.time);
                        batch.commits.retain(|it| it.position.seq <= view.position().seq);
                    }
                    Ok(batch.to_bytes())
                };
                in_background("read", read).await
            }
        }
    }
}

pub fn log_continues_from(view: &View<RocksSnapshot>, from: Position) -> bool {
    view.replica.has_reached(from) && view.log_floor().seq <= from.seq
}

pub enum Source {
    Here(OpenCheckpoint),
    There(Box<Channel>),
}

impl Source {
    pub async fn over(mut channel: Channel, since: Position) -> Result<(Self, Description)> {
        let description = channel.request(&SourceRequest::Describe { since }).await?;
        Ok((Self::There(channel.into()), description))
    }

    /// Takes as long as `rate` bytes a second demand.
    pub async fn read(&mut self, part: Part, rate: u64) -> Result<Bytes> {
        let channel = match self {
            Self::There(channel) => channel,
            Self::Here(opened) => {
                let (mut limiter, bytes) = (RateLimiter::new(rate), opened.read(part).await?);
                limiter.after(bytes.len()).await;
                return Ok(bytes);
            }
        };
        let len: usize = channel.request(&SourceRequest::Read { part, rate }).await?;
        let mut bytes = Vec::with_capacity(len.min(CHUNK_BYTES as usize));
        while bytes.len() < len {
            let piece: Option<Bytes> = channel.reader.next().await?;
            bytes.extend_from_slice(&piece.ok_or(Error::unavailable("the core stopped sending"))?);
        }
        Ok(bytes.into())
    }
}

/// A checkpoint keeps files that the core has replaced, so a silent peer may not hold one for ever.
async fn unless_stalled<T>(exchange: impl Future<Output = Result<T>>) -> Result<T> {
    let stalled = |_| Error::unavailable("the backup has stalled, so the core has ended it");
    timeout(limits::VIEW_AGE, exchange).await.map_err(stalled)?
}

/// Serves an administrator's reads of one checkpoint, which lasts as long as the stream.
pub async fn serve(
    core: &LocalCore,
    reader: &mut FrameReader,
    writer: &mut FrameWriter,
) -> Result<()> {
    writer.set_priority(-1);
    let Some(SourceRequest::Describe { since }) = reader.next().await? else { return Ok(()) };
    let (opened, description) = OpenCheckpoint::take(core, since).await?;
    unless_stalled(writer.send(&Result::<_>::Ok(description))).await?;
    while let Some(SourceRequest::Read { part, rate }) = unless_stalled(reader.next()).await? {
        let bytes = opened.read(part).await;
        unless_stalled(writer.send(&bytes.as_ref().map(Bytes::len))).await?;
        let (mut limiter, mut rest) = (RateLimiter::new(rate), bytes.unwrap_or_default());
        while !rest.is_empty() {
            let piece = rest.split_to(PIECE_BYTES.min(rest.len()));
            unless_stalled(writer.send(&piece)).await?;
            tokio::select! {
                () = limiter.after(piece.len()) => {}
                () = writer.stopped() => return Ok(()),
            }
        }
    }
    Ok(())
}
