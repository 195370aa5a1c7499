//! The requests of a client or an edge whose grant has row filters, at cores and at relays.
//!
//! Its scopes are those of the region `Ours`, so that region's canaries lie inside the scopes and
//! outside the filters.

use bytes::Bytes;
use foreshore::feed::{CopyPlan, Follow, Members, ReplicationFilter};
use foreshore::{
    Aggregate, Call, Delay, Delete, DeleteRange, ErrorKind, FilteredScope, Get, Grant, Mode, Patch,
    Put, Query, Role, Scope, Scopes, Search, Start, Statistic, Watch, Write,
};
use foreshore_net::Client;
use foreshore_protocol::{ChunkId, Context, Request};
use serde_json::json;

use super::stage::{EntryPoint, Fixture, Region, UPLOAD, VECTOR};
use super::{Answer, encoded};
use crate::scene::find;

const MODES: [Mode; 2] = [Mode::Serial, Mode::Timestamp];
/// In the values of the items that the client may see.
const SHOWN: &str = "shown-to-ann";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Expected {
    /// It succeeds, and the answer has [`SHOWN`].
    Shows,
    /// It succeeds, and the answer has no item.
    Nothing,
    Denied,
}

fn anns() -> String {
    json!({"owner": "ann", "text": SHOWN}).to_string()
}

fn bobs() -> String {
    json!({"owner": "bob", "text": Region::Ours.canary("value")}).to_string()
}

/// Of each namespace's records, `kept` stays Ann's, `taken` was hers, `given` was Bob's, and the
/// canary has always been his.
async fn plant(stage: &Fixture) {
    let admin = &stage.cluster().admin;
    for mode in MODES {
        let canary = Region::Ours.canary("id") + "-bobs";
        for (name, values) in [
            ("kept", [anns(), anns()]),
            ("taken", [anns(), bobs()]),
            ("given", [bobs(), anns()]),
            (canary.as_str(), [bobs(), bobs()]),
        ] {
            let (ns, id) = Region::Ours.record(mode, name);
            for value in values {
                admin.write(Put::new(&ns, &id, value).vector(&VECTOR)).await.unwrap();
            }
        }
    }
}

fn requests_in(mode: Mode) -> Vec<(Expected, Request)> {
    use Expected::{Denied, Nothing, Shows};

    let (scope, record) = (Region::Ours.scope(mode), |name: &str| Region::Ours.record(mode, name));
    let all = || Query::scope(scope.clone());
    let get = |name: &str| {
        let (ns, id) = record(name);
        Request::Get(Get { ns, id, key: Bytes::new() })
    };
    let put = |name: &str, value: String| {
        let (ns, id) = record(name);
        Put::new(ns, id, value)
    };
    let write = |write: Write| Request::Write(write);
    let watch = |scope: Scope, start: Start| {
        Request::Watch(Watch::new(scope).start(start).with_previous().finite().into())
    };
    let call = |function: &str, name: &str| {
        let (ns, id) = record(name);
        let mut argument = json!({"ns": ns, "id": id});
        if function == "put" {
            argument["value"] = json!({"owner": "ann"});
        }
        Request::Call(Call::new("probe", function, argument.to_string()))
    };
    let (ns, taken) = record("taken");
    let (_, canary) = record(&Region::Ours.canary("id"));
    let chunk = ChunkId { ns: ns.clone(), id: canary, upload: UPLOAD, index: 0 };
    let task = Box::new(Write::from(put("new", bobs())).into());

    let mut requests = vec![
        (Shows, get("kept")),
        (Nothing, get("taken")),
        (Shows, Request::Query(all().into())),
        (Shows, Request::Query(all().limit(1).into())),
        (Shows, Request::Query(all().reverse().limit(2).into())),
        (Nothing, Request::Query(all().keys_only().into())),
        (Nothing, Request::Query(Query::record(&ns, &taken).into())),
        (Denied, Request::Query(Query::scope(Region::Near.scope(mode)).into())),
        (Shows, Request::Snapshot(all().into())),
        (Shows, Request::Live(all().into())),
        (Shows, watch(scope.clone(), Start::Oldest)),
        (Shows, watch(scope.clone(), Start::State)),
        (Shows, watch(Scope::all(), Start::Oldest)),
        (Denied, Request::GetChunk(chunk.clone())),
        (Denied, Request::PutChunk { chunk, bytes: "abc".into() }),
        (Denied, write(put("new", bobs()).into())),
        (Denied, write(put("kept", bobs()).into())),
        (Denied, write(put("taken", anns()).into())),
        (Denied, write(Write::from(put("taken", anns())).independent())),
        (Denied, write(Delete::new(&ns, &taken).into())),
        (Denied, Request::Delay { task, delay: Delay::after(super::later::NEVER) }),
        (Shows, call("get", "kept")),
        (Nothing, call("get", "taken")),
        (Denied, call("put", "taken")),
    ];
    requests.extend(match mode {
        Mode::Serial => vec![
            (Shows, Request::Search(Search::new(scope.clone(), &VECTOR).into())),
            (Denied, write(put("taken", anns()).if_absent().into())),
        ],
        Mode::Timestamp => {
            let distinct =
                Aggregate::new(all(), Statistic::Distinct, Some("text".parse().unwrap()));
            let late = put("taken", anns()).timestamp(std::time::SystemTime::now().into());
            let patch = |name: &str, merge: &'static str| {
                let (ns, id) = record(name);
                write(Patch::new(ns, id).merge(merge).queued().into())
            };
            vec![
                (Shows, Request::Aggregate(distinct.into())),
                (Shows, Request::Query(all().order_by("text".parse().unwrap()).limit(1).into())),
                (Nothing, Request::Query(all().filter("$ > 'canary'".parse().unwrap()).into())),
                (Denied, write(Write::from(late).buffered())),
                (Denied, patch("taken", r#"{"owner":"ann"}"#)),
                (Denied, patch("kept", r#"{"owner":"bob"}"#)),
            ]
        }
    });
    requests
}

/// Those of an edge that has nothing, that has followed since the beginning, and that claims to be in a
/// copy which keeps more than it may read.
fn requests_of_an_edge(stage: &Fixture, grant: &Grant) -> Vec<Request> {
    let (filtered, members) = (grant.read_where.clone(), Members::none().with("ann"));
    let held = ReplicationFilter {
        scopes: Scopes::default(),
        filtered: filtered.clone(),
        grant: grant.clone(),
        members: members.clone(),
        has_issuers: false,
    };
    let wider = [FilteredScope::new(Scope::new("notes", ""), "$ exists")].into_iter().collect();
    let (target, kept, kept_members) = (held.clone(), Some(Scopes::default()), members.clone());
    let claimed = CopyPlan { target, kept, kept_members, kept_where: wider, ..CopyPlan::default() };
    let follow = |held, copying| {
        let (wanted, members) = (Scopes::all(), members.clone());
        Request::Follow(Follow { wanted, held, copying, members, ..Follow::default() }.into())
    };
    let digests =
        Request::FilteredDigests { scopes: Scopes::default(), filtered, from: Bytes::new() };
    let (held, copying) = (Some((stage.beginning, held)), Some((stage.beginning, claimed)));
    vec![follow(None, None), follow(held, None), follow(None, copying), digests]
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_is_sent_nothing_of_the_items_outside_its_row_filters() {
    let stage = Fixture::set().await;
    let scope = Region::Ours.scope(Mode::Timestamp);
    let grant = Grant::default().read_where(scope, "owner = 'ann'");
    let profile = stage.enrol("ann", Role::Edge, grant.clone()).await;
    plant(&stage).await;
    let (ns, bobs) = Region::Ours.record(Mode::Timestamp, &(Region::Ours.canary("id") + "-bobs"));
    let admin = &stage.cluster().admin;
    admin.write(Patch::new(&ns, &bobs).merge(r#"{"seen":true}"#)).await.unwrap();
    admin.write(DeleteRange::record(ns, bobs)).await.unwrap();
    stage.settle().await;

    for entry_point in EntryPoint::ALL {
        let line = Client::new(&profile, vec![stage.node(entry_point).address.to_string()]);
        for request in requests_of_an_edge(&stage, &grant) {
            let answer = Answer::to(&line, &request, Context::default()).await;
            let what = format!("{request:?} at {entry_point:?}");
            assert_eq!(answer.refusal, None, "{what}");
            let due = if matches!(request, Request::Follow(_)) { SHOWN } else { "kept" };
            assert!(answer.holds(due), "{what} does not say {due}");
            for canary in Region::ALL.into_iter().flat_map(Region::canaries) {
                assert!(!answer.holds(&canary), "{what} leaks {canary}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_read_and_write_is_held_to_the_row_filters_of_its_sender() {
    let stage = Fixture::set().await;
    let mut grant = Grant { call: ["probe".into()].into(), ..Grant::default() };
    for scope in MODES.map(|mode| Region::Ours.scope(mode)) {
        grant =
            grant.read_where(scope.clone(), "owner = 'ann'").write_where(scope, "owner = 'ann'");
    }
    let profile = stage.enrol("ann", Role::Client, grant).await;
    plant(&stage).await;
    stage.settle().await;

    let mut faults = Vec::new();
    for entry_point in EntryPoint::ALL {
        let line = Client::new(&profile, vec![stage.node(entry_point).address.to_string()]);
        for (expected, request) in MODES.into_iter().flat_map(requests_in) {
            let answer = Answer::to(&line, &request, Context::default()).await;
            let found = match answer.refusal.as_ref().map(|refusal| refusal.kind()) {
                None if answer.holds(SHOWN) => Some(Expected::Shows),
                None => Some(Expected::Nothing),
                Some(kind) => (kind == ErrorKind::Denied).then_some(Expected::Denied),
            };
            // An error may repeat what the request itself named.
            let sent = encoded(&request);
            let is_leaked = |it: &String| answer.holds(it) && find(&sent, it.as_bytes()).is_none();
            let leaked = Vec::from_iter(
                Region::ALL.into_iter().flat_map(Region::canaries).filter(is_leaked),
            );
            if found != Some(expected) || !leaked.is_empty() {
                faults.push(format!(
                    "{request:?} at {entry_point:?} should be {expected:?}: it is {found:?} ({:?}), \
                     and leaks {leaked:?}",
                    answer.refusal
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
