//! A stretch of a backup's log. The input is its name, a line end, and its content, which is tried
//! both as it is and compressed.

use std::io::{self, Read};

use foreshore_model::ErrorKind::Internal;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Batch;

use crate::batches::CODEC;
use crate::core_sources::segment::{SEGMENT_BYTES, Segment};
use crate::{Budget, Parser, accepted, first_line, samples};

pub const BACKUP_SEGMENTS: Parser = Parser { seeds, check };

/// By the size of the content once it is decompressed.
const BUDGET: Budget = Budget { fixed: 256 << 10, ..CODEC };
/// No segment is this large.
const BOMB_BYTES: usize = 64 * SEGMENT_BYTES;

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (segment, packed) in samples::batches().iter().flat_map(Segment::pack).flatten() {
        let plain = segment.unpack(&packed).unwrap().to_bytes();
        seeds.extend([plain, packed].map(|it| [format!("{segment}\n").as_bytes(), &it].concat()));
    }
    seeds
}

fn check(input: &[u8]) -> bool {
    let (name, content) = first_line(input);
    let Some(segment) = Segment::parse(&String::from_utf8_lossy(name)) else { return false };
    assert_eq!(Segment::parse(&segment.to_string()).as_ref(), Some(&segment));
    let compressed = || zstd::bulk::compress(content, 1).unwrap();
    let Some(batch) = unpack(&segment, content).or_else(|| unpack(&segment, &compressed())) else {
        return false;
    };
    assert_eq!((batch.after, batch.through), (segment.after, segment.through));

    let (mut after, mut commits) = (batch.after, Vec::new());
    for (part, packed) in Segment::pack(&batch).unwrap() {
        assert!(part.continues(after), "{part} leaves a gap");
        commits.extend(part.unpack(&packed).unwrap().commits);
        after = part.through;
    }
    assert_eq!(commits, batch.commits);
    true
}

fn unpack(segment: &Segment, packed: &[u8]) -> Option<Batch> {
    let mut plain = zstd::Decoder::new(packed).unwrap().take(BOMB_BYTES as u64);
    // It counts up to any damage.
    let _ = io::copy(&mut plain, &mut io::sink());
    let (budget, len) = match BOMB_BYTES - plain.limit() as usize {
        BOMB_BYTES => (Budget { fixed: BOMB_BYTES + BUDGET.fixed, per_byte: 0 }, packed.len()),
        len => (BUDGET, len),
    };
    accepted(budget.hold(len, || segment.unpack(packed)), Internal)
}
