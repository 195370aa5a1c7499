//! Positions in the log, and the versions of items.
//!
//! A position is a sequence number and the epoch of the leader that assigned it. After a restore or
//! a recovery the same numbers are used again, and the epoch tells the two histories apart.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, Result};

/// One node's period as leader. The id is random, so that no two histories share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epoch(pub u64);

/// A place in the core's history: everything up to and including one commit.
///
/// Positions have no order of their own, because two of them may belong to different histories.
/// Pass one along as text, and let a node compare it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Position {
    #[doc(hidden)]
    pub epoch: Epoch,
    #[doc(hidden)]
    pub seq: u64,
}

impl Position {
    /// Before the first commit of any history.
    pub const ORIGIN: Self = Self { epoch: Epoch(0), seq: 0 };

    #[inline]
    fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.epoch.0) << 64 | u128::from(self.seq)).to_be_bytes()
    }

    #[inline]
    fn from_bytes(bytes: [u8; 16]) -> Self {
        let both = u128::from_be_bytes(bytes);
        Self { epoch: Epoch((both >> 64) as u64), seq: both as u64 }
    }

    fn parse(text: &str) -> Option<Self> {
        let (epoch, seq) = text.split_once('-').filter(|(epoch, _)| epoch.len() == 16)?;
        Some(Self { epoch: Epoch(u64::from_str_radix(epoch, 16).ok()?), seq: seq.parse().ok()? })
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.epoch.0, self.seq)
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
            Error::invalid(format!("{text:?} is not a position; use one from a write or `status`"))
        })
    }
}

impl Serialize for Position {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            serializer.serialize_bytes(&self.to_bytes())
        }
    }
}

impl<'de> Deserialize<'de> for Position {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct TextOrBytes;

        impl de::Visitor<'_> for TextOrBytes {
            type Value = Position;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a position or version, as text or 16 bytes")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Position, E> {
                Position::parse(text)
                    .ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
            }

            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Position, E> {
                let bytes = bytes.try_into().map_err(|_| E::invalid_length(bytes.len(), &self))?;
                Ok(Position::from_bytes(bytes))
            }
        }

        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(TextOrBytes),
            false => deserializer.deserialize_bytes(TextOrBytes),
        }
    }
}

/// Changes whenever an item does and is never reused: it names the commit that wrote the item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Version(#[doc(hidden)] pub Position);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Position::parse(text).map(Self).ok_or_else(|| {
            Error::invalid(format!("{text:?} is not a version; use one that a read returned"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_survives_text_json_and_messagepack() {
        let position = Position { epoch: Epoch(0xab), seq: 42 };
        assert_eq!(position.to_string(), "00000000000000ab-42");
        assert_eq!("00000000000000ab-42".parse(), Ok(position));
        let json = serde_json::to_string(&position).unwrap();
        assert_eq!(serde_json::from_str::<Position>(&json).unwrap(), position);
        let packed = rmp_serde::to_vec(&position).unwrap();
        assert_eq!(rmp_serde::from_slice::<Position>(&packed).unwrap(), position);
        assert!("2026-12".parse::<Position>().is_err());
    }
}
