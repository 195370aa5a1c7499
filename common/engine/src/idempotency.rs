//! Idempotency keys, which make a retried request take effect once.
//!
//! A request's outcome is stored in the same commit as its effects, under a hash of its author, id
//! and payload. A repeat finds that row and gets the first outcome. Outcomes are stored for a
//! limited time, so a request with an older id is refused instead of being run again.

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::units::format_duration;
use foreshore_model::{
    Call, CallOrigin, CallResult, Error, Mode, Op, Outcome, Position, Put, Receipt, RequestId,
    Result, Timestamp, UploadId, Value, Version, Write, limits,
};
use foreshore_state::outcomes::{self, Digest};
use foreshore_state::{Catalog, Snapshot};
use serde::Serialize;

use crate::{Txn, packed};

/// Identifies a request whose outcome is stored.
#[derive(Clone, Debug)]
pub struct IdempotencyKey<'a> {
    pub(crate) request: &'a RequestId,
    digest: Digest,
}

/// The outcome of a request's first attempt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoredOutcome {
    Receipt(Receipt),
    /// The result of a function call or, with an empty value, of a catalog change.
    Result(CallResult),
    /// The failure of a queued or repeated request, stored so that an attempt still in transit
    /// cannot succeed later.
    Failure(Error),
}

impl<'a> IdempotencyKey<'a> {
    pub fn new(author: &str, request: &'a RequestId, payload: &impl Serialize) -> Self {
        // Named fields, so that a field added later and left unset changes no hash.
        let mut identity = Vec::with_capacity(512);
        rmp_serde::encode::write_named(&mut identity, &(author, request, payload))
            .expect("requests are plain data");
        let mut digest = Digest::default();
        let hash = blake3::hash(&identity);
        digest.copy_from_slice(&hash.as_bytes()[..size_of::<Digest>()]);
        Self { request, digest }
    }

    /// The key of a queued call. It omits the author, because the edge may rejoin under another
    /// name.
    pub fn for_queued(origin: &'a CallOrigin) -> Self {
        Self::new("", &origin.id, &())
    }

    /// None if the call has no id.
    pub fn for_call(author: &str, call: &'a Call) -> Option<Self> {
        let payload = (&call.plugin, &call.function, &call.argument);
        Some(Self::new(author, call.request.as_ref()?, &payload))
    }

    /// None if the write has no id, or if the merge rule already makes a repeat harmless.
    pub fn for_write(author: &str, write: &'a Write, catalog: &Catalog) -> Option<Self> {
        let request = write.request.as_ref()?;
        let is_large = |op: &Op| matches!(op, Op::Put(Put { value: Value::Large(_), .. }));
        // An upload can be used once, so the repeat of a large put would be refused instead of
        // merged.
        let merges = |op: &Op| {
            let mode = catalog.find_namespace(op.ns()).map(|ns| ns.mode);
            op.timestamp().is_some() && mode == Some(Mode::Timestamp) && !is_large(op)
        };
        if matches!(request, RequestId::Generated { .. }) && write.ops.iter().all(merges) {
            return None;
        }
        if !write.ops.iter().any(is_large) {
            return Some(Self::new(author, request, &write.ops));
        }
        // A repeat uploads its large values under new ids, so only their digests are hashed.
        let mut ops = write.ops.clone();
        for op in &mut ops {
            if let Op::Put(Put { value: Value::Large(large), .. }) = op {
                large.upload = UploadId(0);
            }
        }
        Some(Self::new(author, request, &ops))
    }

    /// The stored outcome, if any. Fails if the request is so old that its outcome may have been
    /// deleted.
    pub fn recall(
        &self,
        snapshot: &impl Snapshot,
        now: Timestamp,
    ) -> Result<Option<StoredOutcome>> {
        if let Some(row) = outcomes::find(snapshot, self.request, &self.digest, now)? {
            return StoredOutcome::from_bytes(row).map(Some);
        }
        if outcomes::within_window(self.request, now) {
            return Ok(None);
        }
        if let RequestId::Queued { .. } = self.request {
            return Err(Error::outcome_unknown(format!(
                "the call was queued more than {} ago, and the core no longer knows whether it has \
                 run it; if it has not, `outbox retry` will",
                format_duration(CallOrigin::WINDOW)
            )));
        }
        Err(Error::outcome_unknown(format!(
            "the request's id was made more than {} from now, so an earlier attempt would have \
             been forgotten; it was not run again",
            format_duration(limits::GENERATED_ID_WINDOW)
        )))
    }

    /// The row key for an outcome decided at `now`.
    pub fn key(&self, now: Timestamp) -> Bytes {
        outcomes::key_for(self.request, &self.digest, now)
    }
}

impl<S: Snapshot> Txn<S> {
    /// Stores a request's outcome in this commit.
    pub fn remember(&mut self, key: &IdempotencyKey, outcome: &StoredOutcome) -> Result<()> {
        self.set_row(key.key(self.now()), Some(outcome.to_bytes()))
    }

    /// Runs `change` and stores the value that it returns. For a repeat, returns the stored value
    /// instead.
    pub fn run_idempotent(
        &mut self,
        key: Option<&IdempotencyKey>,
        change: impl FnOnce(&mut Self) -> Result<Bytes>,
    ) -> Result<CallResult> {
        if let Some(stored) = key.map_or(Ok(None), |key| key.recall(&self.rows, self.now()))? {
            return stored.into_result();
        }
        let value = change(self)?;
        let mut result = CallResult { position: self.position(), value, entry: None };
        let Some(key) = key else { return Ok(result) };
        result.position = self.version().0;
        self.remember(key, &StoredOutcome::Result(result.clone()))?;
        Ok(result)
    }
}

impl From<Receipt> for StoredOutcome {
    fn from(receipt: Receipt) -> Self {
        Self::Receipt(receipt)
    }
}

impl From<CallResult> for StoredOutcome {
    fn from(result: CallResult) -> Self {
        Self::Result(result)
    }
}

impl StoredOutcome {
    pub fn into_receipt(self) -> Result<Receipt> {
        match self {
            Self::Receipt(receipt) => Ok(receipt),
            Self::Failure(error) => Err(error),
            Self::Result(_) => Err(mismatch()),
        }
    }

    pub fn into_result(self) -> Result<CallResult> {
        match self {
            Self::Result(result) => Ok(result),
            Self::Failure(error) => Err(error),
            Self::Receipt(_) => Err(mismatch()),
        }
    }
}

fn mismatch() -> Error {
    Error::internal("the stored outcome belongs to another kind of request")
}

impl Encode for StoredOutcome {
    fn encode(&self, out: &mut Encoder) {
        match self {
            Self::Receipt(Receipt { position, version, outcomes, entry }) => {
                let outcomes: Vec<_> = outcomes.iter().cloned().map(OutcomeRow).collect();
                out.put(&0u8).put(position).put(&version.is_some()).put(&outcomes).put(entry)
            }
            Self::Result(CallResult { position, value, entry }) => {
                out.put(&1u8).put(position).put(value).put(entry)
            }
            Self::Failure(error) => out.put(&2u8).put(&packed::row(error)),
        };
    }
}

impl Decode for StoredOutcome {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(match input.take::<u8>()? {
            0 => {
                let position: Position = input.take()?;
                Self::Receipt(Receipt {
                    position,
                    version: input.take::<bool>()?.then_some(Version(position)),
                    outcomes: input
                        .take::<Vec<OutcomeRow>>()?
                        .into_iter()
                        .map(|row| row.0)
                        .collect(),
                    entry: input.take()?,
                })
            }
            1 => Self::Result(CallResult {
                position: input.take()?,
                value: input.take()?,
                entry: input.take()?,
            }),
            2 => Self::Failure(packed::read(&input.take::<Bytes>()?)?),
            tag => return Err(Decoder::unknown("stored outcome", tag)),
        })
    }
}

/// An operation's outcome in its stored encoding.
struct OutcomeRow(Outcome);

impl Encode for OutcomeRow {
    fn encode(&self, out: &mut Encoder) {
        match &self.0 {
            Outcome::Applied(time) => out.put(&0u8).put(time),
            Outcome::Superseded(time) => out.put(&1u8).put(time),
            Outcome::Queued(time) | Outcome::Buffered(time) => out.put(&2u8).put(time),
            Outcome::Rejected(error) => out.put(&3u8).put(&packed::row(error)),
        };
    }
}

impl Decode for OutcomeRow {
    fn decode(input: &mut Decoder) -> Result<Self> {
        Ok(Self(match input.take::<u8>()? {
            0 => Outcome::Applied(input.take()?),
            1 => Outcome::Superseded(input.take()?),
            2 => Outcome::Queued(input.take()?),
            3 => Outcome::Rejected(packed::read(&input.take::<Bytes>()?)?),
            tag => return Err(Decoder::unknown("outcome", tag)),
        }))
    }
}
