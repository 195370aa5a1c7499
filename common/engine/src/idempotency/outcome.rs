//! What a request's first attempt came to, and how that is stored.

use bytes::Bytes;
use foreshore_model::codec::{Decode, Decoder, Encode, Encoder};
use foreshore_model::{CallResult, Error, Outcome, Position, Receipt, Result, Version};

use crate::packed;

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
