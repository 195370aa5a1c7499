//! Sending a checkpoint's files to a core that the log no longer reaches.

use std::fs::File;
use std::io::Write;

use foreshore_model::{Error, Result};
use foreshore_net::{Channel, FrameReader};
use foreshore_server::blocking;

use super::folders::Checkpoint;
use super::message::{Piece, Row, RpcHeader};
use super::types::Vote;
use crate::files::{self, failed};

const PIECE_BYTES: usize = 1 << 20;

/// Returns the receiver's vote.
pub async fn send(
    mut channel: Channel,
    header: &RpcHeader,
    checkpoint: &Checkpoint,
) -> Result<Vote> {
    let sending = async {
        channel.writer.set_priority(-1);
        channel.writer.send(header).await?;
        let listed = checkpoint.list()?;
        channel.writer.send(&listed.iter().map(|file| file.len).sum::<u64>()).await?;
        for file in listed {
            channel.writer.send(&Piece::File(file.name.clone())).await?;
            for offset in (0..file.len).step_by(PIECE_BYTES) {
                let bytes = blocking(checkpoint.reading(&file.name, offset, PIECE_BYTES)).await?;
                channel.writer.send(&Piece::Bytes(bytes)).await?;
            }
        }
        Ok(())
    };
    match sending.await {
        Err(own) if !Error::is_transient(&own) => Err(own),
        // A receiver that has stopped reading has answered why.
        _ => channel.request(&Piece::End).await.map(|Row(vote)| vote),
    }
}

/// Fills `into`, and syncs it. `check_size` may refuse the snapshot by its bytes.
pub async fn receive(
    reader: &mut FrameReader,
    into: &Checkpoint,
    check_size: impl FnOnce(u64) -> Result<()>,
) -> Result<()> {
    let cut_short = || Error::unavailable("a snapshot was cut short");
    check_size(reader.next().await?.ok_or_else(cut_short)?)?;
    let mut current = None::<File>;
    loop {
        let (piece, dir) = (reader.next().await?.ok_or_else(cut_short)?, into.path().to_owned());
        let is_last = matches!(piece, Piece::End);
        let writing = move || {
            let unwritten = || failed("write a snapshot to", &dir);
            if let (Piece::Bytes(bytes), Some(mut file)) = (&piece, current.as_ref()) {
                return file.write_all(bytes).map(|()| current).map_err(unwritten());
            }
            current.iter().try_for_each(File::sync_all).map_err(unwritten())?;
            match piece {
                Piece::File(name) => File::create_new(Checkpoint::file_in(&dir, &name)?)
                    .map(Some)
                    .map_err(unwritten()),
                _ => files::sync(&dir).map(|()| None),
            }
        };
        current = blocking(writing).await?;
        if is_last {
            return Ok(());
        }
    }
}
