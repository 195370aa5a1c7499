//! The bytes of one record.
//!
//! ```text
//! flags (1) | kind (1) | length (4) | payload's CRC-32 (4) | header's CRC-32 (4) | payload
//! ```
//!
//! The header's checksum also covers the record's address and its segment's salt. So a search for
//! the next record after damage cannot be misled by a user's value that looks like one.

use std::ops::Range;

use bytes::Bytes;

/// An offset in the log. Only a truncation lets one be used twice.
pub type Address = u64;

pub(super) const HEADER_BYTES: usize = 14;
const CHECKED_BYTES: usize = HEADER_BYTES - size_of::<u32>();

/// Set in every header, so that a search passes quickly over zeros and most other bytes.
const FIXED_BITS: u8 = 0xb4;
const BEGINS_WRITE: u8 = 1;
const ENDS_WRITE: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Where it lies, header included.
    pub span: Range<Address>,
    /// For the log's owner to define.
    pub kind: u8,
    /// A slice of all that was read with it. Copy it to keep it.
    pub payload: Bytes,
}

#[derive(Clone, Copy)]
pub(super) struct Header {
    pub begins_write: bool,
    pub ends_write: bool,
    pub kind: u8,
    pub length: u32,
    pub checksum: u32,
}

fn checksum(checked: &[u8], address: Address, salt: u32) -> [u8; 4] {
    let mut crc = crc32fast::Hasher::new_with_initial(salt);
    crc.update(&address.to_le_bytes());
    crc.update(checked);
    crc.finalize().to_le_bytes()
}

impl Header {
    pub fn encode(self, address: Address, salt: u32) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        bytes[0] = FIXED_BITS
            | if self.begins_write { BEGINS_WRITE } else { 0 }
            | if self.ends_write { ENDS_WRITE } else { 0 };
        bytes[1] = self.kind;
        bytes[2..6].copy_from_slice(&self.length.to_le_bytes());
        bytes[6..10].copy_from_slice(&self.checksum.to_le_bytes());
        let own = checksum(&bytes[..CHECKED_BYTES], address, salt);
        bytes[CHECKED_BYTES..].copy_from_slice(&own);
        bytes
    }

    /// None unless `bytes` start with an intact header that was written at `address`.
    pub fn decode(bytes: &[u8], address: Address, salt: u32) -> Option<Self> {
        let (checked, own) = bytes.first_chunk::<HEADER_BYTES>()?.split_at(CHECKED_BYTES);
        let flags = checked[0];
        if flags & !(BEGINS_WRITE | ENDS_WRITE) != FIXED_BITS
            || own != checksum(checked, address, salt)
        {
            return None;
        }
        Some(Self {
            begins_write: flags & BEGINS_WRITE != 0,
            ends_write: flags & ENDS_WRITE != 0,
            kind: checked[1],
            length: u32::from_le_bytes(*checked[2..].first_chunk()?),
            checksum: u32::from_le_bytes(*checked[6..].first_chunk()?),
        })
    }

    pub fn record_bytes(self) -> usize {
        HEADER_BYTES + self.length as usize
    }

    /// The record that this header begins at `offset` of `bytes`, if it is all there and intact.
    pub fn record(self, bytes: &Bytes, offset: usize, address: Address) -> Option<Record> {
        let payload = offset + HEADER_BYTES..offset + self.record_bytes();
        (crc32fast::hash(bytes.get(payload.clone())?) == self.checksum).then(|| Record {
            span: address..address + self.record_bytes() as u64,
            kind: self.kind,
            payload: bytes.slice(payload),
        })
    }
}
