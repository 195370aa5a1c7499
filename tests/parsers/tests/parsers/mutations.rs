//! Each check, on its seeds and on a fixed set of small changes to them.

use std::cell::Cell;

use foreshore_parsers::*;
use foreshore_state::conformance::seeded;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;

/// Of the changed inputs, at least this percentage is accepted, and at least this is refused.
const LEAST_SHARE: u32 = 5;
/// The edges of numbers and lengths, and the punctuation of the text formats.
const BOUNDARY_BYTES: &[u8] = b"\0\x01\x02\x7f\x80\xfe\xff\r\n \"',.-09[]{}()\\";

#[derive(Clone, Debug)]
enum Edit {
    Set(u8),
    Flip(u8),
    Insert(u8),
    Remove(usize),
    /// Inserts this many bytes from another place.
    Repeat(Index, usize),
    Truncate,
}

impl Edit {
    fn apply(&self, input: &mut Vec<u8>, at: usize) {
        match *self {
            Self::Set(byte) => input[at] = byte,
            Self::Flip(bit) => input[at] ^= 1 << bit,
            Self::Insert(byte) => input.insert(at, byte),
            Self::Remove(len) => drop(input.drain(at..input.len().min(at + len))),
            Self::Repeat(from, len) => {
                let part =
                    Vec::from_iter(input[from.index(input.len())..].iter().take(len).copied());
                input.splice(at..at, part);
            }
            Self::Truncate => input.truncate(at),
        }
    }
}

fn edit() -> impl Strategy<Value = Edit> {
    let byte = || prop_oneof![any::<u8>(), select(BOUNDARY_BYTES)];
    prop_oneof![
        6 => byte().prop_map(Edit::Set),
        6 => (0..8u8).prop_map(Edit::Flip),
        1 => byte().prop_map(Edit::Insert),
        1 => (1..9usize).prop_map(Edit::Remove),
        1 => (any::<Index>(), 1..17usize).prop_map(|(from, len)| Edit::Repeat(from, len)),
        1 => Just(Edit::Truncate),
    ]
}

fn mutate(Parser { seeds, check }: Parser, cases: u32) {
    let originals = seeds();
    assert!(originals == seeds(), "the seeds differ from run to run");
    for seed in &originals {
        assert!(check(seed), "the seed {} is refused", seed.escape_ascii());
    }
    let edits = prop::collection::vec((any::<Index>(), edit()), 1..=3);
    let inputs = (select(originals), edits).prop_map(|(mut input, edits)| {
        for (place, edit) in edits {
            if let len @ 1.. = input.len() {
                edit.apply(&mut input, place.index(len));
            }
        }
        bytes::Bytes::from(input)
    });
    let accepted = Cell::new(0);
    let outcome = TestRunner::new(seeded(cases)).run(&inputs, |input| {
        accepted.set(accepted.get() + u32::from(check(&input)));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    let share = 100 * accepted.get() / cases;
    println!("{share}% were accepted");
    assert!((LEAST_SHARE..=100 - LEAST_SHARE).contains(&share));
}

macro_rules! mutations {
    ($($name:ident: $parser:ident, $cases:literal;)*) => {$(
        #[test]
        fn $name() {
            mutate($parser, $cases);
        }
    )*};
}

mutations! {
    frames: FRAMES, 2_000;
    messages: MESSAGES, 2_000;
    batches: BATCHES, 2_000;
    raft_records: RAFT_RECORDS, 2_000;
    stored_items: STORED_ITEMS, 2_000;
    tickets: TICKETS, 2_000;
    tokens: TOKENS, 1_000;
    key_sets: KEY_SETS, 1_000;
    page_tokens: PAGE_TOKENS, 2_000;
    filters: FILTERS, 2_000;
    text_forms: TEXT_FORMS, 2_000;
    vector_segments: VECTOR_SEGMENTS, 1_000;
    text_segments: TEXT_SEGMENTS, 1_000;
    backup_segments: BACKUP_SEGMENTS, 1_000;
    import_rows: IMPORT_ROWS, 1_000;
    import_vectors: IMPORT_VECTORS, 1_000;
}
