//! The layout of the key space, described in `docs/internals/formats.md`.
//!
//! Keys of users' data are *scoped*: `table, namespace, 0, incarnation, id, 0, 1, rest`. A zero in
//! the id is written `0, 255`. So keys sort by id and then by `rest`, a scope is a key prefix, and
//! whether a key lies in a scope can be told from the key alone.

use std::borrow::Cow;

use bytes::{BufMut, Bytes};
use foreshore_model::commit::Effect;
use foreshore_model::{Error, Namespace, Result, Scope, Timestamp, UploadId};
use smallvec::SmallVec;

use crate::KeyRange;

const ESCAPED_ZERO: [u8; 2] = [0, 255];
const ID_END: [u8; 2] = [0, 1];
const RECORD_END: [u8; 2] = [0, 2];

/// The first byte of every key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Table {
    /// Replicated to edges, filtered by their grant.
    Catalog = 1,

    // Scoped: replicated to the edges that follow the record.
    Item = 2,
    /// Range tombstones, under the key at which they end.
    Range = 3,
    /// For a record with items stamped in the future, the latest such stamp.
    FutureStamp = 4,
    Chunk = 5,

    /// Field index entries. Each is replicated with its item.
    Field = 6,

    // Replicated among cores only. An edge stores outcomes of its own.
    Invitation = 16,
    /// Large values that no item refers to yet.
    Upload = 17,
    /// GC tasks, by due time.
    Due = 18,
    /// Tombstones by namespace and timestamp, for purging.
    TombstoneIndex = 19,
    Outcome = 20,
    /// The records that each namespace's policy has yet to process.
    CompactionQueue = 21,
    /// Writes and calls for a later time.
    Delayed = 22,
    /// Each sink's cursor and dead letters.
    Sink = 23,

    // Local to each node.
    /// The commit log of format 1, which only a migration reads.
    Log = 32,
    Meta = 33,
    Outbox = 34,
    Rejected = 35,
    /// Pending writes that did not take effect, for watches that resume.
    Undone = 36,
}

impl Table {
    pub const SCOPED: [Self; 4] = [Self::Item, Self::Range, Self::FutureStamp, Self::Chunk];

    pub fn holds(self, key: &[u8]) -> bool {
        key.first() == Some(&(self as u8))
    }

    pub fn key(self, rest: &[u8]) -> Bytes {
        [&[self as u8], rest].concat().into()
    }

    pub fn numbered(self, number: u64) -> Bytes {
        self.key(&number.to_be_bytes())
    }

    pub fn range(self) -> KeyRange {
        prefixed(self.key(&[]))
    }

    /// `key`, with its table replaced by this one.
    pub fn rekey(self, key: &[u8]) -> Bytes {
        self.key(&key[1..])
    }
}

pub fn meta_key(name: &str) -> Bytes {
    Table::Meta.key(name.as_bytes())
}

/// The number that a key from [`Table::numbered`] begins with.
pub fn number_in(key: &[u8]) -> Result<u64> {
    let digits = key.get(1..).and_then(<[u8]>::first_chunk);
    digits.map(|digits| u64::from_be_bytes(*digits)).ok_or_else(malformed)
}

/// Every key that starts with `prefix`, which starts with a table.
pub fn prefixed(prefix: Bytes) -> KeyRange {
    let last = prefix.iter().rposition(|byte| *byte != u8::MAX).expect("no table is 255");
    let mut end = prefix[..=last].to_vec();
    end[last] += 1;
    prefix..end.into()
}

/// The least key greater than `key`.
pub fn successor(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}

/// The keys that are in both ranges.
pub fn intersection(a: &KeyRange, b: &KeyRange) -> KeyRange {
    std::cmp::max(&a.start, &b.start).clone()..std::cmp::min(&a.end, &b.end).clone()
}

/// A scoped key from its id on.
pub(crate) fn after_namespace(key: &[u8]) -> &[u8] {
    let id_at = key.iter().position(|byte| *byte == 0).map(|end| end + 1 + size_of::<u32>());
    id_at.and_then(|at| key.get(at..)).unwrap_or_default()
}

/// The parts of `range` outside all of `holes`, which are ascending and disjoint.
pub fn without(mut range: KeyRange, holes: &[KeyRange]) -> Vec<KeyRange> {
    let mut parts = Vec::new();
    let first = holes.partition_point(|hole| hole.end <= range.start);
    for hole in holes[first..].iter().take_while(|hole| hole.start < range.end) {
        parts.push(range.start..hole.start.clone());
        range.start = hole.end.clone();
    }
    parts.push(range);
    parts.retain(|part| !part.is_empty());
    parts
}

/// Eight bytes that sort as times do.
pub fn sortable(time: Timestamp) -> [u8; 8] {
    (time.as_micros() ^ i64::MIN).to_be_bytes()
}

/// A key that is on the stack, unless it is long.
pub type KeyBuffer = SmallVec<[u8; 128]>;

/// Appends a key up to the end of its id, and then `room` bytes, which it returns to be filled in.
#[inline]
fn push_scope<'a>(
    key: &'a mut KeyBuffer,
    table: Table,
    ns: &Namespace,
    id: &str,
    room: usize,
) -> &'a mut [u8] {
    let (start, zeros) = (key.len(), id.bytes().filter(|byte| *byte == 0).count());
    let namespace = size_of::<Table>() + ns.name.len() + 1 + size_of_val(&ns.incarnation);
    // Sized once, since a `SmallVec` is slow to grow piece by piece.
    let len = start + namespace + id.len() + zeros + room;
    if start == 0 && len <= key.inline_size() {
        *key = KeyBuffer::from_buf_and_len([0; _], len);
    } else {
        key.resize(len, 0);
    }
    let mut out = &mut key[start..];
    out.put_u8(table as u8);
    out.put_slice(ns.name.as_bytes());
    out.put_u8(0);
    out.put_u32(ns.incarnation);
    let mut parts = id.as_bytes().splitn(zeros + 1, |byte| *byte == 0);
    out.put_slice(parts.next().unwrap_or_default());
    for part in parts {
        out.put_slice(&ESCAPED_ZERO);
        out.put_slice(part);
    }
    out
}

/// Appends what [`scoped`] returns.
#[inline]
pub fn push_scoped(key: &mut KeyBuffer, table: Table, ns: &Namespace, id: &str, rest: &[u8]) {
    let mut out = push_scope(key, table, ns, id, ID_END.len() + rest.len());
    out.put_slice(&ID_END);
    out.put_slice(rest);
}

/// The rows of the records whose ids start with `prefix`.
pub fn scope(table: Table, ns: &Namespace, prefix: &str) -> KeyRange {
    let mut key = KeyBuffer::new();
    push_scope(&mut key, table, ns, prefix, 0);
    prefixed(Bytes::copy_from_slice(&key))
}

/// The rows of a scope's records in `ns`, as ascending disjoint ranges.
pub fn within(table: Table, ns: &Namespace, records: &Scope) -> Vec<KeyRange> {
    let id = records.prefix();
    if !records.is_subtree() {
        return vec![scope(table, ns, id)];
    }
    // A range tombstone that ends with the record is stored under the key that bounds it.
    let first = scoped(table, ns, id, &[]);
    let record = first.clone()..successor(&prefixed(first).end);
    vec![record, scope(table, ns, &format!("{id}/"))]
}

/// A key under record `id`.
pub fn scoped(table: Table, ns: &Namespace, id: &str, rest: &[u8]) -> Bytes {
    let mut key = KeyBuffer::new();
    push_scoped(&mut key, table, ns, id, rest);
    Bytes::copy_from_slice(&key)
}

pub fn item(ns: &Namespace, id: &str, key: &[u8]) -> Bytes {
    scoped(Table::Item, ns, id, key)
}

/// The items of one record from key `from` up to `to`, or to the record's end.
pub fn items(ns: &Namespace, id: &str, from: &[u8], to: Option<&[u8]>) -> KeyRange {
    let end = to.map_or_else(|| prefixed(item(ns, id, &[])).end, |to| item(ns, id, to));
    item(ns, id, from)..end
}

/// The items of the record that a scoped key of any table is in, or bounds.
pub fn items_beside(key: &[u8]) -> Result<KeyRange> {
    let record = Scoped::parse(key)?.record;
    let up_to_id_end = &record[1..record.len() - ID_END.len()];
    Ok(prefixed([&[Table::Item as u8], up_to_id_end, &ID_END].concat().into()))
}

/// The prefix of one large value's chunks. `record` is the key of the record's empty-keyed item.
pub fn upload(record: &[u8], upload: UploadId) -> Bytes {
    [&[Table::Chunk as u8], &record[1..], &upload.0.to_be_bytes()].concat().into()
}

pub fn chunk(upload: &[u8], index: u32) -> Bytes {
    [upload, &index.to_be_bytes()].concat().into()
}

/// The key that a commit sets or removes to say that the record includes the patch with this nonce.
/// It is shorter than any chunk's. Its table is one that relays of any version pass on.
pub fn patch_marker(ns: &Namespace, id: &str, nonce: u64) -> Bytes {
    scoped(Table::Chunk, ns, id, &nonce.to_be_bytes())
}

/// The nonce in a key, if it is a [`patch_marker`].
pub fn patch_marked_by(key: &[u8]) -> Option<u64> {
    let rest = Table::Chunk.holds(key).then(|| Scoped::split(key))??.rest?;
    rest.try_into().ok().map(u64::from_be_bytes)
}

/// The key that a commit removes just before a range delete that is *itemised*: the commit has already
/// deleted, one by one, every item that it hides. No row ever has this key, and relays of any version
/// pass it on.
pub fn itemised_marker(ns: &Namespace, id: &str) -> Bytes {
    scoped(Table::FutureStamp, ns, id, &[0])
}

pub fn is_itemised_marker(key: &[u8]) -> bool {
    Table::FutureStamp.holds(key) && Scoped::split(key).is_some_and(|it| it.rest == Some(&[0][..]))
}

/// The key that a commit removes to say that a queued call has written to the record. No row ever has
/// this key, and relays of any version pass it on.
pub fn call_marker(ns: &Namespace, id: &str) -> Bytes {
    scoped(Table::FutureStamp, ns, id, &[1])
}

pub fn is_call_marker(key: &[u8]) -> bool {
    Table::FutureStamp.holds(key) && Scoped::split(key).is_some_and(|it| it.rest == Some(&[1][..]))
}

/// The name of the namespace in a scoped key, an index entry, or the start of a range of either.
pub fn namespace_in(key: &[u8]) -> Option<&str> {
    let name = key.get(1..)?.split(|byte| *byte == 0).next()?;
    str::from_utf8(name).ok()
}

/// The keys that an effect writes or hides.
pub fn written_by(effect: &Effect) -> KeyRange {
    match effect {
        Effect::RangeDeleted { key, end, .. } => key.clone()..end.max(key).clone(),
        _ => effect.key().clone()..successor(effect.key()),
    }
}

fn malformed() -> Error {
    Error::internal("a stored key is malformed")
}

/// The parts of a scoped key.
#[derive(Clone, Debug)]
pub struct Scoped<'a> {
    pub ns: &'a str,
    pub incarnation: u32,
    pub id: Cow<'a, str>,
    /// The key up to `rest`.
    pub record: &'a [u8],
    /// None for the key that bounds the record from above.
    pub rest: Option<&'a [u8]>,
}

impl<'a> Scoped<'a> {
    pub fn parse(key: &'a [u8]) -> Result<Self> {
        Self::split(key).ok_or_else(malformed)
    }

    /// The length of the key up to the id.
    pub fn namespace_len(&self) -> usize {
        size_of::<Table>() + self.ns.len() + 1 + size_of_val(&self.incarnation)
    }

    fn split(key: &'a [u8]) -> Option<Self> {
        let ns_end = key.iter().position(|byte| *byte == 0)?;
        let (incarnation, tail) = key[ns_end + 1..].split_first_chunk()?;
        let id_len = tail.windows(2).position(|pair| pair == ID_END || pair == RECORD_END)?;
        let (escaped, rest) = (&tail[..id_len], &tail[id_len + ID_END.len()..]);
        let mut parts = escaped.split(|byte| *byte == ESCAPED_ZERO[0]);
        let mut id = Cow::Borrowed(str::from_utf8(parts.next()?).ok()?);
        for part in parts {
            let part = str::from_utf8(part.strip_prefix(&ESCAPED_ZERO[1..])?).ok()?;
            id.to_mut().extend(["\0", part]);
        }
        Some(Self {
            ns: str::from_utf8(key.get(1..ns_end)?).ok()?,
            incarnation: u32::from_be_bytes(*incarnation),
            id,
            record: &key[..key.len() - rest.len()],
            rest: tail[id_len..].starts_with(&ID_END).then_some(rest),
        })
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Format, Mode};
    use proptest::prelude::*;

    use super::*;
    use crate::conformance::seeded;

    fn place() -> impl Strategy<Value = (String, Vec<u8>)> {
        let byte = prop::sample::select(vec![0u8, 1, 2, b'a', 255]);
        ("[\\x00\\x01\\x02aé]{1,3}", prop::collection::vec(byte, 0..3))
    }

    proptest! {
        #![proptest_config(seeded(2_000))]

        #[test]
        fn keys_keep_order_prefixes_and_content(a in place(), b in place()) {
            let ns = Namespace::new("n", Mode::Serial, Format::Json, 256);
            let (key_a, key_b) = (item(&ns, &a.0, &a.1), item(&ns, &b.0, &b.1));
            prop_assert_eq!(key_a.cmp(&key_b), a.cmp(&b));
            prop_assert_eq!(scope(Table::Item, &ns, &a.0).contains(&key_b), b.0.starts_with(&a.0));
            let record = items(&ns, &a.0, &[], None);
            prop_assert_eq!(record.contains(&key_b), a.0 == b.0);

            let parts = Scoped::parse(&key_a).unwrap();
            prop_assert_eq!((parts.ns, parts.incarnation), ("n", 256));
            prop_assert_eq!((&*parts.id, parts.rest), (&*a.0, Some(&*a.1)));
            let end = Scoped::parse(&record.end).unwrap();
            prop_assert_eq!((&*end.id, end.rest), (&*a.0, None));
        }
    }
}
