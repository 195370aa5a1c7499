//! Values over a chunk in size, which travel in pieces on a stream where they hold up nothing else.

use bytes::{Bytes, BytesMut};
use foreshore_model::{
    Error, ErrorKind, Item, LargeValue, Op, Outcome, Put, ReadLevel, Result, UploadId, Value,
    Write, limits,
};
use foreshore_protocol::{ChunkId, requests};
use futures::stream::{self, StreamExt, TryStreamExt};

use crate::Db;

const CHUNKS_IN_FLIGHT: usize = 4;

fn needs_upload(op: &Op) -> bool {
    matches!(op, Op::Put(Put { value: Value::Inline(bytes), .. }) if bytes.len() > limits::CHUNK.max)
}

impl Db {
    pub(crate) fn has_large_values(write: &Write) -> bool {
        write.ops.iter().any(needs_upload)
    }

    /// Leaves references in place of the large values. An independent write loses the operations
    /// whose values were refused; they are returned in order, with their indexes.
    pub(crate) async fn upload_large_values(
        &self,
        write: &mut Write,
    ) -> Result<Vec<(usize, Outcome)>> {
        let mut rejected = Vec::new();
        for (index, op) in write.ops.iter_mut().enumerate().filter(|(_, op)| needs_upload(op)) {
            let Op::Put(put) = op else { continue };
            let Value::Inline(bytes) = &put.value else { continue };
            match self.upload(&put.ns, &put.id, bytes.clone()).await {
                Ok(value) => put.value = value,
                Err(error)
                    if write.independent
                        && matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Denied) =>
                {
                    rejected.push((index, Outcome::Rejected(error)));
                }
                Err(error) => return Err(error),
            }
        }
        rejected.iter().rev().for_each(|(index, _)| drop(write.ops.remove(*index)));
        Ok(rejected)
    }

    /// Stages `bytes` for one put to a record, if they are too many to go with it.
    pub(crate) async fn upload(&self, ns: &str, id: &str, bytes: Bytes) -> Result<Value> {
        limits::VALUE.check(bytes.len())?;
        if bytes.len() <= limits::CHUNK.max {
            return Ok(Value::Inline(bytes));
        }
        let (upload, mut hasher) = (UploadId(rand::random()), blake3::Hasher::new());
        let chunks = (0..bytes.len().div_ceil(limits::CHUNK.max)).map(|index| {
            let start = index * limits::CHUNK.max;
            let piece = bytes.slice(start..bytes.len().min(start + limits::CHUNK.max));
            hasher.update(&piece);
            let chunk = ChunkId { ns: ns.into(), id: id.into(), upload, index: index as u32 };
            self.send(requests::PutChunk { chunk, bytes: piece })
        });
        stream::iter(chunks)
            .buffer_unordered(CHUNKS_IN_FLIGHT)
            .try_for_each(async |_| Ok(()))
            .await
            .map_err(Error::into_not_written)?;
        let digest = Bytes::copy_from_slice(hasher.finalize().as_bytes());
        let value = LargeValue { upload, len: bytes.len() as u64, digest };
        let verifying = self.with_timeout(self.timeout + value.verification_time());
        verifying
            .send(requests::FinishUpload { ns: ns.into(), id: id.into(), value: value.clone() })
            .await
            .map_err(Error::into_not_written)?;
        Ok(Value::Large(value))
    }

    /// Fills in an item's value, if it is a large one.
    pub(crate) async fn fetch(&self, ns: &str, item: &mut Item) -> Result<()> {
        let Some(large) = item.large.take() else { return Ok(()) };
        // The chunks were committed before the item, so any node that showed the item has them.
        let db = self.with_read_level(ReadLevel::Local);
        let request = |index| {
            db.send(requests::GetChunk(ChunkId {
                ns: ns.into(),
                id: item.id.clone(),
                upload: large.upload,
                index,
            }))
        };
        let mut chunks =
            stream::iter(0..large.chunk_count()).map(request).buffered(CHUNKS_IN_FLIGHT);
        let mut value = BytesMut::with_capacity(limits::VALUE.max.min(large.len as usize));
        let mut hasher = blake3::Hasher::new();
        while let Some(chunk) = chunks.try_next().await? {
            let chunk = chunk.ok_or_else(|| {
                Error::history_lost(format!(
                    "the large value of {:?} has been replaced, and is no longer kept",
                    item.id
                ))
            })?;
            hasher.update(&chunk);
            value.extend_from_slice(&chunk);
        }
        drop(chunks);
        if hasher.finalize() != large.digest[..] {
            return Err(Error::internal(format!("the large value of {:?} is damaged", item.id)));
        }
        item.value = value.freeze();
        Ok(())
    }
}
