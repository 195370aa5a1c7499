use foreshore_simulation::{Components, run};

/// A seed takes another course whenever the code changes, so a fault that one has found is kept as a
/// test of its own.
const SEEDS: std::ops::Range<u64> = 0..30;

/// More are run while something has yet to happen, so that no range of seeds has to be chosen.
const MOST_SEEDS: usize = 400;

/// A run without these would show little.
const MUST_HAPPEN: &[&str] = &[
    "batch fenced",
    "call conflicted",
    "call queued",
    "claims changed",
    "condition failed",
    "copy after a fork",
    "copy apart",
    "copy held up by a patch",
    "copy in place",
    "core crashed",
    "core's clock jumped",
    "dead letters replayed",
    "delayed call run",
    "edge cloned",
    "edge lost power in a write",
    "edge reported damage",
    "edge's clock jumped",
    "edge's disk filled",
    "edge's file rotted",
    "edge's position restored",
    "endpoint gone",
    "feed went quiet",
    "filter changed in place",
    "filtered write denied",
    "filtered write made",
    "former leader asked",
    "grant changed",
    "live query showed a pending write",
    "marks asked for",
    "message delayed",
    "message lost",
    "message repeated",
    "message shared",
    "outbox full",
    "partition",
    "patch answered",
    "patch queued",
    "policy step taken",
    "post refused",
    "post too large",
    "post unanswered",
    "previous rows elided",
    "queued write beaten by an eviction",
    "quiet edges kept their bounds",
    "rejected entry dismissed",
    "rows swept",
    "served members changed",
    "shared grant changed",
    "snapshot rewound",
    "state file compacted",
    "stray attempt refused",
    "task cancelled",
    "token expired",
    "token renewed",
    "turns taken together",
    "uncommitted entries lost",
    "user's edge fed by the relay",
    "user's edge lost power",
    "validation conflicted",
    "validation refused",
    "write queued while expired",
    "write stamped past an eviction",
];

#[test]
fn the_guarantees_hold_through_every_kind_of_fault() {
    let (components, mut unseen) = (Components::load(), MUST_HAPPEN.to_vec());
    for seed in (SEEDS.start..).take(MOST_SEEDS) {
        if seed >= SEEDS.end && unseen.is_empty() {
            break;
        }
        let report = run(seed, &components, false).unwrap_or_else(|broken| {
            panic!("{broken}\nreplay it with `./x simulate --seed {seed} --trace`")
        });
        unseen.retain(|kind| !report.tally.contains_key(kind));
    }
    assert!(unseen.is_empty(), "no seed brought about {unseen:?}");
}

#[test]
fn one_seed_replays_one_run_exactly() {
    let components = Components::load();
    let [first, again, other] = [100, 100, 101].map(|seed| run(seed, &components, false).unwrap());
    assert_eq!(first, again);
    assert_ne!(first.digest, other.digest);
}
