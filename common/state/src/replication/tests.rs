//! Which members' rows an edge is sent, by its feed and by a copy.

use foreshore_model::catalog::{Member, Sharing};
use foreshore_model::codec::Decode;
use foreshore_model::commit::{Commit, Effect};
use foreshore_model::feed::MemberClass::{self, Clients, Everyone, Nobody};
use foreshore_model::splice::Outline;
use foreshore_model::{ErrorKind, Position, Priority, Role, Timestamp, limits};

use super::*;
use crate::conformance::{MemoryLog, MemorySnapshot, MemoryStore};
use crate::{Replica, Row, Store};

fn reading(scopes: &str) -> Grant {
    let read = scopes.split_whitespace().map(|scope| scope.parse().unwrap()).collect();
    Grant { read, ..Grant::default() }
}

fn filter(all: MemberClass, names: &str) -> ReplicationFilter {
    let members = Members::new(all, names.split_whitespace());
    ReplicationFilter { members, ..granted(&Scopes::all().into(), &reading("prices stock")) }
}

/// An edge of format 1 lets in whoever has the key, and as a relay passes on no list of tokens.
#[test]
fn no_edge_is_given_the_key_of_a_token_that_expires() {
    let mut member = Member::new("site".into(), Role::Client, reading("prices"), "token:a".into());
    let given = |member: &Member| -> Member {
        serde_json::from_slice(&member_rows::row_for(&filter(Clients, ""), member).unwrap())
            .unwrap()
    };
    assert_eq!(given(&member), member);
    member.tokens = member.all_tokens();
    member.tokens[0].end_by(Timestamp::MAX);
    for held in [given(&member), given(&given(&member))] {
        assert!(held.has_key("token:a") && held.expires_at().is_some());
        assert!(!Member { tokens: Vec::new(), ..held }.has_key("token:a"));
    }
}

#[derive(Default)]
struct Core {
    store: MemoryStore,
    replica: Replica,
    log: MemoryLog,
}

impl Core {
    /// The edges `ann` and `bob` and the client `tom` share `shops`. The edge `cat` does not.
    fn new() -> Self {
        let mut core = Self::default();
        core.share("prices stock/{name}/");
        for (name, role) in [("ann", Role::Edge), ("bob", Role::Edge), ("tom", Role::Client)] {
            let sharing = Sharing { name: "shops".into(), own: Grant::default() };
            core.enrol(name, role, Some(sharing));
        }
        core.enrol("cat", Role::Edge, None);
        core
    }

    fn commit(&mut self, entry: Entry, row: Option<Bytes>) -> Batch {
        let catalog = &self.replica.catalog;
        let previous = match entry {
            Entry::Grant(name) => catalog.shared_grants.get(name).map(Entry::encode),
            Entry::Member(name) => catalog.members.get(name).map(Entry::encode),
            _ => None,
        };
        let (after, time) = (self.replica.position, Timestamp::default());
        let (position, author) = (Position { seq: after.seq + 1, ..after }, "admin".into());
        let effects = vec![Effect::Member { key: entry.key(), row, previous }];
        let (mut batch, mut edits) = (Batch::starting(after, time), Vec::new());
        batch.push(Commit { position, time, author, priority: Priority::Foreground, effects });
        self.replica.apply(&batch, &mut edits).unwrap();
        self.store.write(&edits).unwrap();
        self.log.push(&batch);
        batch
    }

    fn share(&mut self, scopes: &str) -> Batch {
        self.commit(Entry::Grant("shops"), Some(Entry::encode(&reading(scopes))))
    }

    fn enrol(&mut self, name: &str, role: Role, sharing: Option<Sharing>) -> Batch {
        let (grant, shared) = (reading("prices"), sharing.map(Arc::new));
        let member = Member { shared, ..Member::new(name.into(), role, grant, name.into()) };
        let row = Entry::encode(&self.replica.catalog.resolve(&member));
        self.commit(Entry::Member(name), Some(row))
    }

    fn view(&self) -> View<MemorySnapshot> {
        View::new(self.store.snapshot().unwrap(), self.replica.clone(), self.log.commits())
    }

    /// What an edge is sent of one batch.
    fn sent(&self, filter: &ReplicationFilter, batch: &Batch) -> Vec<String> {
        let message = Message { edge: "ann", filter, copy: None, max_previous: usize::MAX };
        let outline = Outline::new(vec![batch.to_bytes()], batch.after).unwrap();
        let event =
            message.splice(&self.view(), &Vec::from_iter(outline.effects()), batch).unwrap();
        let Some(FeedEvent::Batch(sent)) = event else { return Vec::new() };
        let sent = Batch::from_bytes(sent).unwrap();
        let writes = sent.effects().filter_map(Effect::write);
        writes.map(|(key, row)| describe(key, row.as_ref())).collect()
    }
}

fn describe(key: &[u8], row: Option<&Bytes>) -> String {
    let entry = Entry::parse(key).unwrap();
    let member = row.map(|row| entry.decode::<Member>(row).unwrap());
    assert!(member.iter().all(|member| member.shared.is_none()));
    format!("{entry} {}", member.map_or("gone".into(), |member| member.grant.read.to_string()))
}

#[test]
fn a_members_change_reaches_only_the_edges_that_hold_it() {
    let mut core = Core::new();
    let [dan, tim] = [("dan", Role::Edge), ("tim", Role::Client)]
        .map(|(name, role)| core.enrol(name, role, None));
    let count = |all, names| [&dan, &tim].map(|it| core.sent(&filter(all, names), it).len());
    assert_eq!(count(Nobody, "ann"), [0, 0]);
    assert_eq!(count(Nobody, "ann dan"), [1, 0]);
    assert_eq!(count(Clients, "ann"), [0, 1]);
    assert_eq!(count(Everyone, ""), [1, 1]);
    assert_eq!([&dan, &tim].map(|it| it.effects().any(concerns_client)), [false, true]);
}

#[test]
fn a_shared_grant_changes_those_who_had_it_then_however_far_behind_the_edge_is() {
    let mut core = Core::new();
    let narrowed = core.share("stock/{name}/ hidden");
    core.commit(Entry::Member("bob"), None);
    core.enrol("dan", Role::Client, Some(Sharing { name: "shops".into(), own: Grant::default() }));
    let emptied = core.share("hidden");

    let [ann, bob, tom] = ["ann", "bob", "tom"].map(|it| format!("member/{it} stock/{it}/"));
    assert_eq!(core.sent(&filter(Everyone, ""), &narrowed), [&*ann, &*bob, &*tom]);
    assert_eq!(core.sent(&filter(Clients, "cat"), &narrowed), [&*tom]);
    assert_eq!(core.sent(&filter(Nobody, "bob cat dan"), &narrowed), [&*bob]);
    assert_eq!(core.sent(&filter(Nobody, "bob cat dan"), &emptied), ["member/dan gone"]);
    assert_eq!(core.sent(&filter(Nobody, "cat"), &emptied), [""; 0]);
    let stored = Catalog::load(&core.view().snapshot).unwrap();
    assert_eq!(stored.members["ann"].grant, reading("hidden"));
}

#[test]
fn a_change_that_no_message_could_hold_is_not_cut_short() {
    let mut core = Core::new();
    let batch = core.share("prices");
    let (view, filter) = (core.view(), filter(Everyone, ""));
    let mut expander = Expander::new(&view, &filter, false, limits::COMMIT.max - 300);
    let expanded = expander.expand("shops", batch.through, batch.effects().next().unwrap().clone());
    assert_eq!(expanded.unwrap_err().kind(), ErrorKind::HistoryLost);
}

#[test]
fn a_copy_has_the_members_of_its_filter_and_scans_no_others() {
    let mut core = Core::new();
    core.share("stock/{name}/");
    let (view, target) = (core.view(), filter(Clients, "bob cat nobody"));
    let (kept_members, cursor) = (Members::none(), Bytes::new());
    let plan = CopyPlan { target, kept_members, cursor, ..CopyPlan::default() };
    let scanned = still_to_copy(&plan, view.catalog());
    for entry in [Entry::Member("ann"), Entry::Member("bob"), Entry::Grant("shops")] {
        assert!(!scanned.iter().any(|range| range.contains(&entry.key())), "{entry}");
    }
    let due = ["member/bob stock/bob/", "member/cat prices", "member/tom stock/tom/"];
    assert_eq!(copied(&view, plan), due);
}

#[test]
fn a_copy_of_new_members_has_no_other_entry() {
    let mut core = Core::new();
    core.commit(Entry::Epoch(1), Some(Entry::encode(&Position::ORIGIN)));
    let target = filter(Clients, "ann bob cat");
    let (kept, kept_members) = (Some(target.scopes.clone()), Members::new(Clients, ["bob"]));
    let plan = CopyPlan {
        target,
        kept,
        kept_members,
        only_new_members: true,
        cursor: Bytes::new(),
        ..CopyPlan::default()
    };
    assert_eq!(copied(&core.view(), plan), ["member/ann prices, stock/ann/", "member/cat prices"]);
}

/// The rows of a whole copy, read in the smallest chunks.
fn copied(view: &View<MemorySnapshot>, mut plan: CopyPlan) -> Vec<String> {
    let mut copied = Vec::new();
    loop {
        let (rows, until) = read_chunk(view, (&plan, &mut None), 1).unwrap();
        let rows = Vec::<Row>::from_bytes(rows).unwrap();
        copied.extend(rows.iter().map(|(key, row)| describe(key, Some(row))));
        let Some(cursor) = until else { return copied };
        plan.cursor = cursor;
    }
}
