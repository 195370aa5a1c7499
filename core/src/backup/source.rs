//! What a backup is read from: a checkpoint, in this process or at the other end of a stream.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::{Error, Position, Result, Timestamp};
use foreshore_net::{Channel, FrameReader, FrameWriter};
use foreshore_protocol::Secret;
use foreshore_server::{blocking, in_background};
use foreshore_state::{Replica, Store, View};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::manifest::CHUNK_BYTES;
use super::pace::Pace;
use super::segment::SEGMENT_BYTES;
use crate::node::CoreNode;
use crate::raft::{Checkpoint, StoreFile};
use crate::rocks::{RocksSnapshot, RocksStore};

const CATCH_UP_TIME: Duration = Duration::from_secs(5);
/// A part is sent in pieces, evenly spaced. Whole, it would hold up a thread that serves requests.
const PIECE_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Question {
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
    /// Whether its log leads on from `since`.
    pub has_log: bool,
    pub files: Vec<StoreFile>,
}

pub struct Offer {
    view: Arc<View<RocksSnapshot>>,
    // Last, so that the files outlive the store that has them open.
    checkpoint: Checkpoint,
}

impl Offer {
    pub async fn take(node: &CoreNode, since: Position) -> Result<(Self, Description)> {
        if node.awaits_activation() {
            return Err(Error::condition_failed(
                "this cluster was restored and may be a practice copy, whose backups would pass for \
                 the real ones; if it is the real cluster, run `cluster activate` first",
            ));
        }
        // A core that has lost its majority is the one most worth a backup.
        let is_current = node.sync(Instant::now() + CATCH_UP_TIME).await.is_ok();
        let checkpoint = node.consensus.checkpoint().await?;
        let (offer, files) = blocking(move || {
            let files = checkpoint.list()?;
            let snapshot = RocksStore::open_to_read(checkpoint.path())?.snapshot()?;
            let replica = Replica::load(&snapshot)?;
            Ok((Self { view: Arc::new(View::new(snapshot, replica)), checkpoint }, files))
        })
        .await?;
        let (authority, replica) = (&node.authority, &offer.view.replica);
        let description = Description {
            cluster: authority.fingerprint(),
            authority: authority.key(),
            position: replica.position,
            time: replica.time,
            is_current,
            has_log: log_leads_on(replica, since),
            files,
        };
        Ok((offer, description))
    }

    async fn read(&self, part: Part) -> Result<Bytes> {
        match part {
            Part::Chunk { file, offset } => {
                let read = self.checkpoint.reading(&file, offset, CHUNK_BYTES as usize);
                in_background("read", read).await
            }
            Part::Log { after } => {
                let view = self.view.clone();
                let read = move || Ok(view.log_after(after, SEGMENT_BYTES)?.to_bytes());
                in_background("read", read).await
            }
        }
    }
}

pub fn log_leads_on(replica: &Replica, from: Position) -> bool {
    replica.has_reached(from) && replica.log_floor().seq <= from.seq
}

pub enum Source {
    Here(Offer),
    There(Box<Channel>),
}

impl Source {
    pub async fn over(mut talk: Channel, since: Position) -> Result<(Self, Description)> {
        let description = talk.ask(&Question::Describe { since }).await?;
        Ok((Self::There(talk.into()), description))
    }

    /// Takes as long as `rate` bytes a second demand.
    pub async fn read(&mut self, part: Part, rate: u64) -> Result<Bytes> {
        let talk = match self {
            Self::There(talk) => talk,
            Self::Here(offer) => {
                let (mut pace, bytes) = (Pace::new(rate), offer.read(part).await?);
                pace.after(bytes.len()).await;
                return Ok(bytes);
            }
        };
        let len: usize = talk.ask(&Question::Read { part, rate }).await?;
        let mut bytes = Vec::with_capacity(len.min(CHUNK_BYTES as usize));
        while bytes.len() < len {
            let piece: Option<Bytes> = talk.reader.next().await?;
            bytes.extend_from_slice(&piece.ok_or(Error::unavailable("the core stopped sending"))?);
        }
        Ok(bytes.into())
    }
}

/// Answers an administrator's questions about one checkpoint, which lasts as long as the stream.
pub async fn serve(
    node: &CoreNode,
    reader: &mut FrameReader,
    writer: &mut FrameWriter,
) -> Result<()> {
    writer.set_priority(-1);
    let Some(Question::Describe { since }) = reader.next().await? else { return Ok(()) };
    let (offer, description) = Offer::take(node, since).await?;
    writer.send(&Result::<_>::Ok(description)).await?;
    while let Some(Question::Read { part, rate }) = reader.next().await? {
        let bytes = offer.read(part).await;
        writer.send(&bytes.as_ref().map(Bytes::len)).await?;
        let (mut pace, mut rest) = (Pace::new(rate), bytes.unwrap_or_default());
        while !rest.is_empty() {
            let piece = rest.split_to(PIECE_BYTES.min(rest.len()));
            writer.send(&piece).await?;
            tokio::select! {
                () = pace.after(piece.len()) => {}
                () = writer.stopped() => return Ok(()),
            }
        }
    }
    Ok(())
}
