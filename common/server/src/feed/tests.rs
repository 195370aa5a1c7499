use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::codec::Decode;
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::{
    FeedEvent, Follow, MemberClass, Members, Prompt, Quiet, ReplicationFilter,
};
use foreshore_model::user::{Issuer, KeySource};
use foreshore_model::{Error, ErrorKind, Grant, Position, Role, Scopes, Timestamp};
use foreshore_net::Peer;
use foreshore_state::conformance::MemorySnapshot;
use foreshore_state::{Coverage, Entry, View, replication};
use futures::executor::block_on;

use super::{Cadence, Feed, Follower, Outgoing, Room, Standing, Turn, has_forked, take_turns};
use crate::Identity;
use crate::dispatch::tests::{Rig, key, put, scopes, woken_by};

type TestFeed = Box<Feed<MemorySnapshot>>;

const AMPLE: Room = Room { bytes: usize::MAX, most: usize::MAX };

fn member(name: &str, role: Role, read: &str) -> Member {
    let (name, key) = (name.to_owned(), name.to_owned());
    let grant = Grant { read: scopes(read), ..Grant::default() };
    Member::new(name, role, grant, key)
}

fn set_member(member: &Member) -> Effect {
    let (key, row) = (Entry::Member(&member.name).key(), Some(Entry::encode(member)));
    Effect::Member { key, row, previous: None }
}

/// Edges named by their numbers. Each may read `n/all/`, and a prefix of its own.
fn fleet(count: usize) -> Rig {
    let mut rig = Rig::new(16 << 20);
    let edge = |n| member(&format!("{n}"), Role::Edge, &format!("n/all/ n/{n}/"));
    rig.commit((0..count).map(|n| set_member(&edge(n))));
    rig
}

/// The feed of an edge that has all that it should at `position`, and serves `members`.
fn resume(rig: &Rig, edge: usize, position: Position, members: Members) -> TestFeed {
    let mut follow = Follow { wanted: Scopes::all(), members, ..Follow::default() };
    let peer = Peer { name: edge.to_string(), role: Role::Edge, key: edge.to_string() };
    let own = Arc::new(member("core", Role::Core, "*"));
    let follower = Follower::new(own, Identity::Peer(peer.into()), &follow).unwrap();
    follow.held = Some((position, follower.filter(&rig.dispatcher.view()).unwrap()));
    let dispatcher = rig.dispatcher.clone();
    Feed::new(dispatcher, follower, (follow, false), usize::MAX, Box::new(|_| 0)).unwrap().into()
}

fn level(rig: &Rig, edge: usize, members: Members) -> TestFeed {
    let mut feed = resume(rig, edge, rig.position(), members);
    assert_eq!(feed.poll(AMPLE), Ok(Standing::Level));
    feed
}

fn turn_of<T>(feed: TestFeed, bytes: usize, ticket: T) -> Turn<MemorySnapshot, T> {
    Turn { feed, bytes, takes_chunk: true, frame_key: (0, true), ticket }
}

/// The batches in `messages`, which must lead on from `position` without a gap.
fn batches(messages: &[Outgoing], mut position: Position) -> Vec<Batch> {
    let mut batches = Vec::new();
    for message in messages {
        if let FeedEvent::Batch(encoded) = message.event() {
            let batch = Batch::from_bytes(encoded.clone()).unwrap();
            assert!(batch.extends(position), "{batch:?} after {position}");
            position = batch.through;
            batches.push(batch);
        }
    }
    batches
}

fn keys_in(batches: &[Batch]) -> Vec<bytes::Bytes> {
    batches.iter().flat_map(Batch::effects).map(|effect| effect.key().clone()).collect()
}

#[test]
fn a_commit_for_all_is_cut_once_and_each_edge_gets_it_from_its_own_position() {
    let mut rig = fleet(3);
    let start = rig.position();
    let mut feeds = [0, 1, 2].map(|edge| level(&rig, edge, Members::none()));
    for (id, bytes) in [("0/a", 10), ("all/small", 10), ("1/a", 10), ("all/large", 10_000)] {
        rig.commit([put(id, bytes)]);
    }
    let sent = feeds.each_mut().map(|feed| {
        assert_eq!(feed.poll(AMPLE), Ok(Standing::Level));
        feed.take_outgoing()
    });
    let due: [&[&str]; 3] = [
        &["0/a", "all/small", "all/large"],
        &["all/small", "1/a", "all/large"],
        &["all/small", "all/large"],
    ];
    for (sent, due) in sent.iter().zip(due) {
        assert_eq!(keys_in(&batches(sent, start)), Vec::from_iter(due.iter().map(|id| key(id))));
    }
    // The last edge has a header of its own on the small batch, and a mark before the large one.
    assert_eq!(sent[2].len(), 3);
    let large = sent.each_ref().map(|sent| match sent.last() {
        Some(Outgoing::Shared(cut)) => Arc::as_ptr(cut),
        _ => panic!("the large batch is not shared"),
    });
    assert_eq!(large, [large[0]; 3]);
}

#[test]
fn a_members_entry_wakes_only_its_own_feed_and_those_that_serve_it() {
    let mut rig = fleet(5);
    let none = |all| Members { all, ..Members::none() };
    let serving = [
        Members::none(),
        Members::none(),
        Members::new(MemberClass::Nobody, ["1"]),
        none(MemberClass::Clients),
        none(MemberClass::Everyone),
    ];
    let mut woken_for = |changed: Member| {
        let feeds = serving.iter().enumerate().map(|(edge, it)| level(&rig, edge, it.clone()));
        let feeds = Vec::from_iter(feeds);
        woken_by(feeds.iter().map(|feed| feed.touched()), || rig.commit([set_member(&changed)]))
    };
    assert_eq!(woken_for(member("new", Role::Edge, "n")), [4]);
    assert_eq!(woken_for(member("1", Role::Edge, "n")), [1, 2, 4]);
    assert_eq!(woken_for(member("web", Role::Client, "n")), [3, 4]);
}

#[test]
fn nothing_from_a_narrowing_on_is_sent_under_the_old_grant() {
    let mut rig = fleet(1);
    let (start, mut feed) = (rig.position(), level(&rig, 0, Members::none()));
    rig.commit([put("0/before", 10)]);
    rig.commit([set_member(&member("0", Role::Edge, "n/all/")), put("0/with", 10)]);
    rig.commit([put("0/after", 10), put("all/after", 10)]);
    assert_eq!(feed.poll(AMPLE), Ok(Standing::Behind));

    let mut waiting = vec![turn_of(feed, 1 << 20, ())];
    let mut sent = Vec::new();
    take_turns(&rig.dispatcher.view(), &mut waiting, 1 << 20, |mut turn, outcome| {
        assert_eq!((outcome, turn.feed.poll(AMPLE)), (Ok(()), Ok(Standing::Level)));
        sent = turn.feed.take_outgoing();
    });
    let due = [key("0/before"), Entry::Member("0").key(), key("all/after")];
    assert_eq!(keys_in(&batches(&sent, start)), due);
    let FeedEvent::Copy { plan, .. } = sent[1].event() else { panic!("no copy was announced") };
    assert_eq!(plan.target.scopes, scopes("n/all/"));
}

/// A change of the filter is all that has the edge's entries copied again. If it came with the chunk
/// that widens the edge's own entry, those in later chunks would stay narrow on the edge for good.
#[test]
fn an_edges_grant_widens_only_when_its_relay_has_rewritten_every_entry() {
    let (wanted, members) = (Scopes::all(), Members::everyone());
    let follow = Follow { wanted, members, ..Follow::default() };
    let peer = Peer { name: "0".into(), role: Role::Edge, key: "0".into() };
    let relay = Arc::new(member("relay", Role::Edge, "n/all/"));
    let follower = Follower::new(relay.clone(), Identity::Peer(peer.into()), &follow).unwrap();
    let replica = fleet(1).dispatcher.view().replica.clone();
    let mut view = View::without_log(MemorySnapshot::new(), replica);
    for (interim_grant, due) in [(Some(relay.grant.clone()), "n/all/"), (None, "n/all/ n/0/")] {
        let coverage = Coverage { interim_grant, ..Coverage::default() };
        Arc::make_mut(&mut view.replica.catalog).coverage = Arc::new(coverage);
        assert_eq!(follower.filter(&view).unwrap().grant.read, scopes(due));
    }
}

/// Behind a relay of format 1, an edge goes past an issuer's commit and is sent nothing of it.
#[test]
fn an_edge_that_was_never_sent_the_issuers_is_copied_the_catalog_once() {
    let mut rig = fleet(1);
    let issuer = Issuer {
        name: "idp".into(),
        issuer: "provider".into(),
        audience: "app".into(),
        source: KeySource::Fixed,
        keys: Vec::new(),
        grant: Grant::default(),
        revoked: BTreeMap::new(),
    };
    let key = Entry::Issuer("idp").key();
    rig.commit([Effect::Row { key: key.clone(), row: Some(Entry::encode(&issuer)) }]);
    let copy_for = |held: &ReplicationFilter, is_upgraded: bool| {
        let (held, members) = (Some((rig.position(), held.clone())), Members::everyone());
        let follow = Follow { wanted: Scopes::all(), held, members, ..Follow::default() };
        let peer = Peer { name: "0".into(), role: Role::Edge, key: "0".into() };
        let own = Arc::new(member("core", Role::Core, "*"));
        let mut follower = Follower::new(own, Identity::Peer(peer.into()), &follow).unwrap();
        follower.names_members = is_upgraded;
        let dispatcher = rig.dispatcher.clone();
        let feed = Feed::new(dispatcher, follower, (follow, false), usize::MAX, Box::new(|_| 0));
        feed.unwrap().take_outgoing().iter().find_map(|message| match message.event() {
            FeedEvent::Copy { plan, .. } => Some(plan.clone()),
            _ => None,
        })
    };
    let grant = member("0", Role::Edge, "n/all/ n/0/").grant;
    let granted = replication::granted(&Scopes::all().into(), &grant);
    let held = ReplicationFilter { members: Members::everyone(), ..granted };
    assert_eq!(copy_for(&held, false), None);

    let plan = copy_for(&held, true).unwrap();
    assert_eq!((&plan.kept, &plan.kept_members), (&Some(held.scopes), &held.members));
    let ranges = replication::still_to_copy(&plan, rig.dispatcher.view().catalog());
    assert!(ranges.iter().any(|range| range.contains(&key)));
    assert_eq!(copy_for(&plan.target, true), None);
}

#[test]
fn a_revocation_ends_a_feed_before_any_later_commit() {
    let mut rig = fleet(1);
    let mut feed = level(&rig, 0, Members::none());
    let revoke = Effect::Member { key: Entry::Member("0").key(), row: None, previous: None };
    rig.commit([revoke, put("0/after", 10)]);
    assert_eq!(feed.poll(AMPLE).unwrap_err().kind(), ErrorKind::Denied);
    assert!(feed.take_outgoing().is_empty());
}

/// Has `count` edges catch up, each from another position. Returns how much of the log was read.
fn catch_up(count: usize, max_bytes: usize) -> usize {
    let (mut rig, mut starts) = (fleet(100), Vec::new());
    for round in 0..100 {
        starts.push(rig.position());
        rig.commit((0..100).map(|edge| put(&format!("{edge}/{round}"), 10)));
    }
    let turn = |edge: usize| {
        let mut feed = resume(&rig, edge, starts[edge], Members::none());
        assert_eq!(feed.poll(AMPLE), Ok(Standing::Behind));
        turn_of(feed, 64 << 10, edge)
    };
    let mut waiting = Vec::from_iter((0..count).map(turn));
    let mut sent = Vec::from_iter((0..count).map(|_| Vec::<Outgoing>::new()));
    let mut read_bytes = 0;
    while !waiting.is_empty() {
        let mut again = Vec::new();
        read_bytes +=
            take_turns(&rig.dispatcher.view(), &mut waiting, max_bytes, |mut turn, outcome| {
                outcome.unwrap();
                sent[turn.ticket].extend(turn.feed.take_outgoing());
                if turn.feed.poll(AMPLE) != Ok(Standing::Level) {
                    again.push(turn);
                }
            });
        waiting.extend(again);
    }
    for (edge, sent) in sent.iter().enumerate() {
        let due = (edge..100).map(|round| key(&format!("{edge}/{round}")));
        assert_eq!(keys_in(&batches(sent, starts[edge])), Vec::from_iter(due));
    }
    read_bytes
}

#[test]
fn feeds_that_are_behind_share_one_reading_of_the_log() {
    assert_eq!(catch_up(100, usize::MAX), catch_up(1, usize::MAX));
}

#[test]
fn a_pass_that_runs_out_of_memory_leaves_no_feed_with_a_gap() {
    assert!(catch_up(20, 2_000) > catch_up(1, usize::MAX));
}

#[test]
fn a_level_feed_leaves_a_commit_that_does_not_fit_for_a_turn_and_skips_none() {
    let mut rig = fleet(1);
    let (start, mut feed) = (rig.position(), level(&rig, 0, Members::none()));
    for (id, bytes) in [("all/first", 10), ("0/large", 100_000), ("all/last", 10)] {
        rig.commit([put(id, bytes)]);
    }
    assert_eq!(feed.poll(Room { most: 32 << 10, ..AMPLE }), Ok(Standing::Behind));
    let mut sent = feed.take_outgoing();
    assert_eq!(keys_in(&batches(&sent, start)), [key("all/first")]);

    let mut waiting = vec![turn_of(feed, 1 << 20, ())];
    take_turns(&rig.dispatcher.view(), &mut waiting, 1 << 20, |mut turn, outcome| {
        outcome.unwrap();
        sent.extend(turn.feed.take_outgoing());
    });
    assert_eq!(keys_in(&batches(&sent, start)), ["all/first", "0/large", "all/last"].map(key));
}

#[test]
fn one_pass_gives_a_commit_beyond_its_memory_to_all_who_can_share_its_frame() {
    let mut rig = fleet(10);
    let start = rig.position();
    rig.commit([put("all/large", 100_000)]);
    let left_waiting = |id_of: fn(usize) -> u64| {
        let turn = |edge: usize| {
            let feed = resume(&rig, edge, start, Members::none());
            Turn { frame_key: (id_of(edge), true), ..turn_of(feed, 16 << 10, ()) }
        };
        let mut waiting = Vec::from_iter((0..10).map(turn));
        take_turns(&rig.dispatcher.view(), &mut waiting, 50_000, |mut turn, outcome| {
            outcome.unwrap();
            assert_eq!(keys_in(&batches(&turn.feed.take_outgoing(), start)), [key("all/large")]);
        });
        waiting.len()
    };
    assert_eq!([left_waiting(|_| 0), left_waiting(|edge| edge as u64)], [0, 9]);
}

/// A letter for each message: `m` for a mark, `q` for a quiet heartbeat, and `h` for any other.
fn marks_and_heartbeats(feed: &mut TestFeed) -> String {
    let letter = |message: &Outgoing| match message.event() {
        FeedEvent::CaughtUp { quiet: Some(_), .. } => 'q',
        FeedEvent::CaughtUp { .. } => 'h',
        _ => 'm',
    };
    feed.take_outgoing().iter().map(letter).collect()
}

#[test]
fn a_quiet_feed_sends_only_what_it_is_prompted_for_unless_its_edge_misses_its_time() {
    let mut rig = fleet(1);
    let (mut feed, mut cadence) = (level(&rig, 0, Members::none()), Cadence::default());
    let interval = Duration::from_secs(20);
    let (none, start) = (Prompt::default(), feed.position().seq);
    // Each step follows a commit that does not concern the edge.
    for (seconds, prompt, due, follows_the_log) in [
        (0, none, "mq", false),
        (1, none, "", false),
        (2, Prompt { heartbeat: true, ..none }, "mq", false),
        (3, Prompt { through: Some(start + 5), ..none }, "m", true),
        (4, none, "m", false),
        (23, none, "", false),
        (24, none, "mq", false),
        (25, Prompt { through: Some(u64::MAX), ..none }, "m", true),
        (55, none, "mq", false),
        (56, Prompt { steady: Some(true), ..none }, "mh", true),
        (57, Prompt { heartbeat: true, ..none }, "mh", true),
        (58, Prompt { steady: Some(false), ..none }, "mq", false),
    ] {
        rig.commit([put("other", 10)]);
        let now = Duration::from_secs(seconds);
        cadence.prompt(prompt, now);
        let quiet = || Some(Quiet { interval, wait: interval });
        let wait = cadence.poll(&mut feed, now, || None, quiet);
        assert_eq!(marks_and_heartbeats(&mut feed), due, "at {seconds}");
        let wakes_soon = wait.or_moved || wait.until < now + Duration::from_secs(1);
        assert_eq!(wakes_soon, follows_the_log, "at {seconds}");
    }
}

#[test]
fn an_untouched_feed_is_marked_at_intervals_and_a_heartbeat_follows_its_mark() {
    let mut rig = fleet(1);
    let (mut feed, mut cadence) = (level(&rig, 0, Members::none()), Cadence::default());
    let mut poll_at = |millis| {
        cadence.poll(
            &mut feed,
            Duration::from_millis(millis),
            || Some(Timestamp::default()),
            || None,
        );
        marks_and_heartbeats(&mut feed)
    };
    assert_eq!(poll_at(0), "h");
    for (millis, due) in [(10, "m"), (50, ""), (110, "m"), (950, "m"), (1_000, "mh"), (1_040, "")] {
        rig.commit([put("other", 10)]);
        assert_eq!(poll_at(millis), due, "at {millis}");
    }
}

#[test]
fn a_forked_edge_is_not_copied_from_a_node_that_is_short_of_the_cores_head() {
    let at = |seq| Position { seq, ..Position::ORIGIN };
    let head = |asked: Option<Position>| {
        ready(asked.map_or(Ok(at(7)), |_| Err(Error::history_lost("it was restored"))))
    };
    let from_a_node_at = |seq| block_on(has_forked(at(9), head, |needed| ready(needed.seq <= seq)));
    assert_eq!(from_a_node_at(6).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(from_a_node_at(7), Ok(true));
}
