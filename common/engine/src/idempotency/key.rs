//! What identifies a request, and the row of a request that has one of its own.

use std::sync::OnceLock;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::session::SessionId;
use foreshore_model::units::format_duration;
use foreshore_model::{
    Call, CallOrigin, Error, Mode, Op, Put, RequestId, Result, Timestamp, UploadId, Value, Write,
    limits, msgpack, user,
};
use foreshore_state::outcomes::{self, Digest};
use foreshore_state::{Catalog, Snapshot};
use serde::Serialize;

use super::StoredOutcome;

/// Identifies a request whose outcome is stored.
#[derive(Clone, Debug)]
pub struct IdempotencyKey<'a> {
    /// Whose quota the outcome counts against.
    pub(super) author: &'a str,
    pub(super) request: &'a RequestId,
    /// For a generated id: its session, and its number there.
    pub(super) session: Option<(SessionId, u32)>,
    /// Set if the request came as numbered in its session.
    pub(super) heard: Option<u32>,
    pub(super) payload: Payload<'a>,
}

/// Writes and calls are hashed only when they turn out to need a row of their own.
#[derive(Clone, Debug)]
pub(super) enum Payload<'a> {
    Hashed(Digest),
    Write(&'a Write, OnceLock<Digest>),
    Call(&'a Call, OnceLock<Digest>),
}

fn hash(author: &str, request: &RequestId, payload: &impl Serialize) -> Digest {
    // Named fields, so that a field added later and left unset changes no hash.
    let mut identity = Vec::with_capacity(512);
    msgpack::append(&mut identity, &(author, request, payload)).expect("requests are plain data");
    *blake3::hash(&identity).as_bytes().first_chunk().expect("a hash is longer than a digest")
}

/// The author's name as the hash of a queued request has it. A member's is left out, because its edge
/// may rejoin under another. A user's edge never does, and anyone may be able to become a user.
fn queued_by(author: &str) -> &str {
    if user::is_name(author) { author } else { "" }
}

fn is_large(op: &Op) -> bool {
    matches!(op, Op::Put(Put { value: Value::Large(_), .. }))
}

fn hash_write(author: &str, request: &RequestId, write: &Write) -> Digest {
    if !write.ops.iter().any(|op| is_large(op) || matches!(op, Op::Patch(_))) {
        return hash(author, request, &write.ops);
    }
    let mut ops = write.ops.clone();
    for op in &mut ops {
        match op {
            // A repeat uploads its large values under new ids, so only their digests are hashed.
            Op::Put(Put { value: Value::Large(large), .. }) => large.upload = UploadId(0),
            // These depend on the route, which a repeat need not share.
            Op::Patch(patch) => (patch.queue, patch.if_exists) = (false, false),
            _ => {}
        }
    }
    hash(author, request, &ops)
}

impl<'a> IdempotencyKey<'a> {
    /// The key of a request that is never numbered in a session.
    pub fn new(author: &'a str, request: &'a RequestId, payload: &impl Serialize) -> Self {
        let payload = Payload::Hashed(hash(author, request, payload));
        Self { author, request, session: None, heard: None, payload }
    }

    fn in_session(author: &'a str, request: &'a RequestId, payload: Payload<'a>) -> Self {
        Self { author, request, session: SessionId::of(request), heard: None, payload }
    }

    /// The key of a queued call. It is the same for every member, and each user has another.
    pub fn for_queued(author: &'a str, origin: &'a CallOrigin) -> Self {
        Self { author, ..Self::new(queued_by(author), &origin.id, &()) }
    }

    /// As [`Self::for_queued`], for a write with patches. Other edges learn its id's nonce from the
    /// feed, so its operations are hashed too.
    pub fn for_queued_write(author: &'a str, id: &'a RequestId, write: &Write) -> Self {
        Self { author, ..Self::new(queued_by(author), id, &write.ops) }
    }

    /// The key of a queued write whose `id` is made from its stamps, and so is not unique. The same
    /// write to a namespace that has been made again is no repeat.
    pub(crate) fn for_stamped(
        author: &'a str,
        id: &'a RequestId,
        write: &Write,
        catalog: &Catalog,
    ) -> Self {
        let incarnation = |op: &Op| catalog.find_namespace(op.ns()).map(|ns| ns.incarnation);
        let incarnations = Vec::from_iter(write.ops.iter().map(incarnation));
        Self::new(author, id, &(&write.request, &write.ops, &write.stamps, incarnations))
    }

    /// None if the call has no id.
    pub fn for_call(author: &'a str, call: &'a Call) -> Option<Self> {
        Some(Self::in_session(author, call.request.as_ref()?, Payload::Call(call, OnceLock::new())))
    }

    /// None if the write has no id, or if the merge rule already makes a repeat harmless.
    pub fn for_write(author: &'a str, write: &'a Write, catalog: &Catalog) -> Option<Self> {
        let request = write.request.as_ref()?;
        // An upload can be used once, so the repeat of a large put would be refused instead of
        // merged.
        let merges = |op: &Op| {
            op.timestamp().is_some()
                && !is_large(op)
                && catalog.find_namespace(op.ns()).is_some_and(|ns| ns.mode == Mode::Timestamp)
        };
        if matches!(request, RequestId::Generated { .. }) && write.ops.iter().all(merges) {
            return None;
        }
        Some(Self::in_session(author, request, Payload::Write(write, OnceLock::new())))
    }

    /// Takes the `heard` that came with the request. One that is past the request's own number is
    /// ignored, as if the request had come by a route that drops it.
    pub fn numbered(self, heard: Option<u32>) -> Self {
        let is_possible = |heard: &u32| self.session.as_ref().is_some_and(|it| *heard <= it.1);
        Self { heard: heard.filter(is_possible), ..self }
    }

    fn digest(&self) -> &Digest {
        let Self { author, request, .. } = *self;
        match &self.payload {
            Payload::Hashed(digest) => digest,
            Payload::Write(write, digest) => {
                digest.get_or_init(|| hash_write(author, request, write))
            }
            Payload::Call(Call { plugin, function, argument, .. }, digest) => {
                digest.get_or_init(|| hash(author, request, &(plugin, function, argument)))
            }
        }
    }

    pub(crate) fn short_digest(&self) -> u64 {
        (u128::from_be_bytes(*self.digest()) >> 64) as u64
    }

    /// The key of the request's own row, for an outcome decided at `now`.
    pub fn key(&self, now: Timestamp) -> Bytes {
        outcomes::key_for(self.request, self.digest(), now)
    }

    pub(super) fn find_own_row(
        &self,
        snapshot: &impl Snapshot,
        now: Timestamp,
    ) -> Result<Option<StoredOutcome>> {
        let row = outcomes::find(snapshot, self.request, self.digest(), now)?;
        row.map(StoredOutcome::from_bytes).transpose()
    }

    /// Fails if the request is so old that its outcome may have been deleted.
    pub(super) fn check_age(&self, now: Timestamp) -> Result<()> {
        if outcomes::within_window(self.request, now) {
            return Ok(());
        }
        if let RequestId::Queued { .. } = self.request {
            return Err(Error::outcome_unknown(format!(
                "it was queued more than {} ago, and the core no longer knows whether it has run \
                 it; if it has not, `outbox retry` will",
                format_duration(CallOrigin::WINDOW)
            )));
        }
        Err(Error::outcome_unknown(format!(
            "the request's id was made more than {} from now, so an earlier attempt would have \
             been forgotten; it was not run again",
            format_duration(limits::GENERATED_ID_WINDOW)
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Digests are part of stored keys, so the bytes that are hashed may never change.
    #[test]
    fn a_digest_is_the_blake3_hash_of_these_bytes() {
        let created = Timestamp::from_micros(1);
        let write = Write::from(Put::new("n", "i", "v")).request_id("r");
        let request = Some(RequestId::Generated { created, nonce: 256 });
        let call = Call { request, ..Call::new("p", "f", "1") };
        let queued = RequestId::Queued { created, nonce: 2 };
        let cases: [(_, &[u8]); 3] = [
            (
                IdempotencyKey::for_write("ann", &write, &Catalog::default()).unwrap(),
                b"\x93\xa3ann\x81\xa5named\xa1r\
                  \x91\x81\xa3put\x83\xa2ns\xa1n\xa2id\xa1i\xa5value\x81\xa6inline\xc4\x01v",
            ),
            (
                IdempotencyKey::for_call("ann", &call).unwrap(),
                b"\x93\xa3ann\x81\xa9generated\x82\xa7created\x01\xa5nonce\xcd\x01\x00\
                  \x93\xa1p\xa1f\xc4\x011",
            ),
            (
                IdempotencyKey::new("", &queued, &()),
                b"\x93\xa0\x81\xa6queued\x82\xa7created\x01\xa5nonce\x02\xc0",
            ),
        ];
        for (key, hashed) in cases {
            assert_eq!(key.digest(), &blake3::hash(hashed).as_bytes()[..16], "{key:?}");
        }
    }

    #[test]
    fn a_queued_id_is_shared_between_members_and_with_no_user() {
        let now = Timestamp::from_micros(1);
        let origin = CallOrigin::new(now, Default::default(), 2);
        let write = Write::from(Put::new("n", "i", "v"));
        let authors = ["till", "till-again", "idp:ann", "idp:bob"];
        let calls = authors.map(|author| IdempotencyKey::for_queued(author, &origin));
        let writes = authors.map(|it| IdempotencyKey::for_queued_write(it, &origin.id, &write));
        for keys in [calls, writes] {
            let [till, rejoined, ann, bob] = keys.map(|key| key.key(now));
            assert_eq!(till, rejoined);
            assert!(ann != till && bob != till && ann != bob);
        }
    }
}
