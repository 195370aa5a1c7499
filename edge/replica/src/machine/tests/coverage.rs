//! What an edge's catalog can answer for, around copies in place.

use foreshore_model::feed::MemberClass::Nobody;

use super::*;

fn writing(scopes: &str) -> Grant {
    let write = scopes.split_whitespace().map(|scope| scope.parse().unwrap()).collect();
    Grant { write, ..Grant::everything() }
}

/// It keeps all the data, so it does not restart the log.
fn plan_for(grant: Grant) -> CopyPlan {
    let target = ReplicationFilter {
        scopes: Scopes::all(),
        grant,
        members: Members::everyone(),
        ..ReplicationFilter::default()
    };
    let (kept, kept_members) = (Some(Scopes::all()), Members::everyone());
    CopyPlan { target, kept, kept_members, cursor: Bytes::new(), ..CopyPlan::default() }
}

fn announce(replica: &mut TestReplica, plan: CopyPlan) {
    let position = replica.replica.position;
    replica
        .feed(FeedEvent::Copy { position, plan: Box::new(plan), expected_bytes: 0, forked: false })
        .unwrap();
}

fn send(replica: &mut TestReplica, rows: Vec<Row>, until: Option<Bytes>) {
    let (position, time, rows) = (replica.replica.position, replica.time.now, rows.to_bytes());
    replica.feed(FeedEvent::Chunk { position, time, rows, until }).unwrap();
}

/// The interim grant, and whether the log may lack entries after the start.
fn covered(replica: &TestReplica) -> (Option<Grant>, bool) {
    let coverage = &replica.replica.catalog.coverage;
    (coverage.interim_grant.clone(), coverage.since.lacks_entries_after(Position::ORIGIN))
}

#[test]
fn a_wider_grant_is_covered_only_from_the_end_of_its_copy() {
    let storage = Memory::default();
    let mut replica = with_notes(&storage);
    commit(&mut replica, "a", "later");
    announce(&mut replica, plan_for(writing("a b")));
    send(&mut replica, Vec::new(), None);
    assert_eq!(covered(&replica), (None, false));

    // The second copy replaces the first, and is for the grant that the edge began with.
    announce(&mut replica, plan_for(writing("b c")));
    announce(&mut replica, plan_for(writing("a b")));
    send(&mut replica, Vec::new(), Some(Entry::Member("till").key()));
    drop(replica);
    let mut replica = open(&storage);
    assert_eq!(covered(&replica), (Some(writing("b")), false));
    assert_eq!(replica.end_feed(Scopes::all()).held.unwrap().1.grant, Grant::default());
    send(&mut replica, Vec::new(), None);
    assert_eq!(covered(&replica), (None, true));
}

#[test]
fn a_copy_of_new_members_replaces_those_and_leaves_every_other_entry() {
    let member = |name: &str| {
        (Entry::Member(name).key(), Entry::encode(&Member { name: name.into(), ..till() }))
    };
    let mut replica = with_notes(&Memory::default());
    let feed_member = |replica: &mut TestReplica, name: &str| {
        let (key, row) = member(name);
        commit_row(replica, key, str::from_utf8(&row).unwrap());
    };
    feed_member(&mut replica, "till");
    let mut plan = CopyPlan { only_new_members: true, ..plan_for(Grant::everything()) };
    plan.target.members = Members::new(Nobody, ["ann", "revoked", "till", "zoe"]);
    plan.kept_members = Members::new(Nobody, ["till"]);
    announce(&mut replica, plan);
    feed_member(&mut replica, "revoked");
    send(&mut replica, vec![member("ann")], Some(Entry::Member("b").key()));
    send(&mut replica, vec![member("zoe")], None);

    let catalog = &replica.replica.catalog;
    assert_eq!(Vec::from_iter(catalog.members.keys().cloned()), ["ann", "till", "zoe"]);
    assert!(catalog.member("zoe").is_some() && catalog.namespaces.contains_key("notes"));
    assert_eq!(covered(&replica), (None, false));
}

#[test]
fn a_gap_in_the_upstreams_log_is_passed_on() {
    let mut replica = with_notes(&Memory::default());
    commit(&mut replica, "a", "later");
    let notes = Entry::Namespace("notes").key();
    let row = replica.snapshot().get(&notes).unwrap().unwrap();
    for (rows, has_gap) in [(vec![(notes, row)], false), (Vec::new(), true)] {
        announce(&mut replica, plan_for(Grant::everything()));
        send(&mut replica, rows, None);
        assert_eq!(covered(&replica), (None, has_gap));
    }
}
