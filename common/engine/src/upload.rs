//! Uploads of large values, in three stages:
//!
//! - [`Txn::put_chunk`] commits the chunks one at a time. No item refers to them yet.
//! - The core runs [`check_upload`] on the whole value, and marks the upload as finished.
//! - A put claims the finished upload, and the value appears atomically.
//!
//! Until that put, a GC task is scheduled to free the upload, so an abandoned one cleans itself up.

use std::io::{self, Read};
use std::time::Duration;

use bytes::{Buf, Bytes};
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::{
    Error, Format, LargeValue, Namespace, Result, Timestamp, UploadId, json, limits,
};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Direction, Reader, Snapshot, Table};

use crate::Txn;
use crate::gc::GcTask;
use crate::prepare::not_json;

/// An upload is freed after this long without activity.
pub(crate) const ABANDONED_AFTER: Duration = Duration::from_mins(10);

/// When the upload will be freed and, once it is finished, the value that it holds.
type State = (Timestamp, Option<LargeValue>);

/// The keys of one upload.
struct Upload {
    chunks: Bytes,
    state: Bytes,
}

impl Upload {
    fn new(record: &[u8], id: UploadId) -> Self {
        let chunks = keys::upload(record, id);
        Self { state: Table::Upload.rekey(&chunks), chunks }
    }

    fn for_item(key: &[u8], value: &LargeValue) -> Result<Self> {
        Ok(Self::new(Scoped::parse(key)?.record, value.upload))
    }

    /// The task frees the state first, so that a half-freed upload cannot be finished.
    fn task(&self) -> GcTask {
        GcTask::Free([&self.state, &self.chunks].map(|key| keys::prefixed(key.clone())).into())
    }

    fn state(&self, snapshot: &impl Snapshot) -> Result<Option<State>> {
        snapshot.get(&self.state)?.map(State::from_bytes).transpose()
    }
}

fn gone() -> Error {
    Error::invalid(
        "the upload is unfinished, already used or was abandoned; upload the value again",
    )
}

impl<S: Snapshot> Txn<S> {
    /// Stores one chunk. A chunk never changes, so reads get the bytes that [`check_upload`]
    /// checked.
    pub fn put_chunk(
        &mut self,
        ns: &str,
        id: &str,
        upload: UploadId,
        index: u32,
        bytes: Bytes,
    ) -> Result<()> {
        limits::ID.check(id.len())?;
        limits::CHUNK.check(bytes.len())?;
        limits::VALUE.check((index as usize + 1).saturating_mul(limits::CHUNK.max))?;
        let upload = Upload::new(&keys::item(self.catalog().namespace(ns)?, id, &[]), upload);
        let key = keys::chunk(&upload.chunks, index);
        let state = upload.state(&self.rows)?;
        let is_open = match (self.rows.get(&key)?, &state) {
            (Some(stored), _) if stored == bytes => return Ok(()),
            (Some(_), _) => false,
            (None, Some((_, finished))) => finished.is_none(),
            (None, None) => self
                .rows
                .first(keys::prefixed(upload.chunks.clone()), Direction::Forward)?
                .is_none(),
        };
        if !is_open {
            return Err(Error::invalid("this upload id is taken; draw a new one"));
        }
        self.renew_upload(&upload, state, None)?;
        self.set_row(key, Some(bytes))
    }

    /// Marks an upload as finished. It must have passed [`check_upload`] in namespace `ns`.
    pub fn finish_upload(&mut self, ns: &Namespace, id: &str, value: LargeValue) -> Result<()> {
        let upload = Upload::new(&keys::item(ns, id, &[]), value.upload);
        let state = upload.state(&self.rows)?.ok_or_else(gone)?;
        self.renew_upload(&upload, Some(state), Some(value))
    }

    fn renew_upload(
        &mut self,
        upload: &Upload,
        old: Option<State>,
        finished: Option<LargeValue>,
    ) -> Result<()> {
        if let Some((due, _)) = old {
            self.set_row(upload.task().due_key(due), None)?;
        }
        let due = self.now() + ABANDONED_AFTER;
        self.schedule(due, &upload.task())?;
        self.set_row(upload.state.clone(), Some((due, finished).to_bytes()))
    }

    pub(crate) fn check_upload_finished(&self, item: &[u8], value: &LargeValue) -> Result<()> {
        let finished =
            Upload::for_item(item, value)?.state(&self.rows)?.and_then(|(_, finished)| finished);
        if finished.as_ref() == Some(value) { Ok(()) } else { Err(gone()) }
    }

    /// Transfers the chunks to the item at `item`. They are freed when the item is replaced.
    pub(crate) fn claim_upload(&mut self, item: &[u8], value: &LargeValue) -> Result<()> {
        let upload = Upload::for_item(item, value)?;
        let (due, _) = upload.state(&self.rows)?.ok_or_else(gone)?;
        self.set_row(upload.task().due_key(due), None)?;
        self.set_row(upload.state, None)
    }
}

/// Reads a whole upload, a chunk at a time, to check its length, its digest and its format.
pub fn check_upload<S: Snapshot>(
    reader: &Reader<S>,
    ns: &Namespace,
    id: &str,
    value: &LargeValue,
) -> Result<()> {
    limits::VALUE.check(value.len.try_into().unwrap_or(usize::MAX))?;
    let record = keys::item(ns, id, &[]);
    let (mut hasher, mut left) = (blake3::Hasher::new(), value.len);
    let mismatch =
        || Error::invalid("the uploaded chunks do not add up to the value's length and digest");
    for chunk in reader.chunks(&record, value) {
        let chunk = chunk?;
        if chunk.len() as u64 != left.min(limits::CHUNK.max as u64) {
            return Err(mismatch());
        }
        left -= chunk.len() as u64;
        hasher.update(&chunk);
    }
    if value.len == 0 || hasher.finalize() != value.digest[..] {
        return Err(mismatch());
    }
    if ns.format == Format::Json {
        let text = Concatenation { chunks: reader.chunks(&record, value), current: Bytes::new() };
        json::validate_reader(text).map_err(|error| not_json(ns, error))?;
    }
    Ok(())
}

struct Concatenation<I> {
    chunks: I,
    current: Bytes,
}

impl<I: Iterator<Item = Result<Bytes>>> Read for Concatenation<I> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current =
                self.chunks.next().transpose().map_err(io::Error::other)?.unwrap_or_default();
        }
        (&mut self.current).reader().read(into)
    }
}
