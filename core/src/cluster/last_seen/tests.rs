use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{
    EdgeState, ErrorKind, FeedReport, Fleet, MemberOrder, MemberPage, MemberQuery, PageToken,
    Report, Result, Role, Timestamp, limits, msgpack,
};
use foreshore_state::{Catalog, Entry};
use serde_json::json;

use super::records::Saved;
use super::{LastSeen, Listings, MemberView, Records, TICK};

const NOBODY: [&str; 0] = [];

/// One core's records, with a catalog and a clock that the test moves.
struct Core {
    records: Records,
    listings: Listings,
    catalog: Arc<Catalog>,
    seq: u64,
    now: Timestamp,
    leads: bool,
}

impl Core {
    fn new() -> Self {
        Self {
            records: Records::new("core", Saved::new()),
            listings: Listings::default(),
            catalog: Arc::default(),
            seq: 0,
            now: Timestamp::from_micros(1 << 50),
            leads: true,
        }
    }

    fn with_edges(count: usize) -> Self {
        let mut core = Self::new();
        (0..count).for_each(|number| core.enrol(&shop(number), Role::Edge, None));
        core
    }

    /// One that has applied as much, and whose clock is ahead.
    fn follower(&self) -> Self {
        let (catalog, now) = (self.catalog.clone(), self.now + 5 * TICK);
        Self { catalog, seq: self.seq, now, leads: false, ..Self::new() }
    }

    fn enrol(&mut self, name: &str, role: Role, lease: Option<u32>) {
        let (key, lease) = (self.seq.to_string(), lease.map(|ticks| ticks * TICK));
        self.store(
            json!({"name": name, "role": role, "grant": {}, "key": key, "lapses_after": lease}),
        );
    }

    fn store(&mut self, member: serde_json::Value) {
        self.seq += 1;
        let key = Entry::Member(member["name"].as_str().unwrap()).key();
        Arc::make_mut(&mut self.catalog).observe(&key, Some(&Entry::encode(&member))).unwrap();
    }

    fn revoke(&mut self, name: &str) {
        self.seq += 1;
        Arc::make_mut(&mut self.catalog).observe(&Entry::Member(name).key(), None).unwrap();
    }

    fn connect(&mut self, name: &str, is_connected: bool) {
        self.records.set_connected(name.into(), is_connected, self.now);
    }

    fn report(&mut self, edge: &str, report: Report) {
        self.records.take_report(edge, report, Report::INTERVAL, &self.catalog, self.now);
    }

    /// Returns those that have lapsed by the last of them.
    fn ticks(&mut self, count: usize) -> Vec<String> {
        let mut lapsed = Vec::new();
        for _ in 0..count {
            self.now = self.now + TICK;
            lapsed = self.records.tick(&self.catalog, self.seq, self.leads);
        }
        lapsed.iter().map(|member| member.name.clone()).collect()
    }

    fn page(&mut self, query: &MemberQuery) -> Result<MemberPage> {
        let at = MemberView { records: &self.records, catalog: &self.catalog, now: self.now };
        self.listings.page(query, at)
    }

    fn names(&mut self, query: MemberQuery) -> Vec<String> {
        self.page(&query).unwrap().members.into_iter().map(|member| member.name).collect()
    }

    fn fleet(&mut self) -> Fleet {
        let at = MemberView { records: &self.records, catalog: &self.catalog, now: self.now };
        self.listings.summary(at)
    }

    /// One message each way in session 1. Returns how many members each had.
    fn exchange_with(&mut self, leader: &mut Self) -> (usize, usize) {
        let ours = self.records.ask(1, self.seq, self.now).unwrap();
        let sent = ours.members.len();
        let theirs = leader.records.answer(ours, leader.seq, leader.now).unwrap();
        let received = theirs.members.len();
        self.records.receive(theirs, self.now).unwrap();
        (sent, received)
    }
}

fn shop(number: usize) -> String {
    format!("shop-{number:05}")
}

fn lagging(millis: u64) -> Report {
    Report {
        version: "1".into(),
        upstream: None,
        upstream_name: None,
        lag: Some(Duration::from_millis(millis)),
        pending: 0,
        rejected: 0,
        problem: None,
        serving: Vec::new(),
        interval: None,
        feeds: None,
    }
}

fn rejecting(rejected: u64) -> Report {
    Report { rejected, problem: Some("rejected".into()), ..lagging(0) }
}

fn by_lag(limit: u64) -> MemberQuery {
    MemberQuery { order: MemberOrder::Lag, limit: Some(limit), ..MemberQuery::default() }
}

#[test]
fn an_ephemeral_member_lapses_a_whole_lease_after_it_has_left() {
    let mut core = Core::new();
    core.enrol("pod", Role::Client, Some(5));
    core.connect("pod", true);
    assert_eq!(core.ticks(23), NOBODY);
    core.connect("pod", false);
    assert_eq!(core.ticks(5), NOBODY);
    assert_eq!(core.ticks(1), ["pod"]);
    // Until its removal has committed.
    assert_eq!(core.ticks(1), ["pod"]);
    core.revoke("pod");
    assert_eq!((core.ticks(1).len(), core.records.count()), (0, 0));
}

#[test]
fn a_new_leader_and_a_new_holder_of_a_name_each_start_a_whole_lease() {
    let mut core = Core { leads: false, ..Core::new() };
    core.enrol("pod", Role::Client, Some(5));
    assert_eq!(core.ticks(20), NOBODY);
    core.leads = true;
    assert_eq!(core.ticks(5), NOBODY);
    assert_eq!(core.ticks(1), ["pod"]);
    core.enrol("pod", Role::Client, Some(5));
    assert_eq!(core.ticks(5), NOBODY);
    core.enrol("pod", Role::Client, None);
    assert_eq!(core.ticks(20), NOBODY);
}

#[test]
fn a_key_that_enrols_again_between_two_ticks_has_the_lease_of_its_new_ticket() {
    let mut core = Core::new();
    for (lease, lapsed) in [(None, 0), (Some(5 * TICK), 1), (None, 0)] {
        core.revoke("pod");
        core.store(
            json!({"name": "pod", "role": "edge", "grant": {}, "key": "k", "lapses_after": lease}),
        );
        assert_eq!(core.ticks(20).len(), lapsed);
    }
}

#[test]
fn silence_and_leases_go_by_the_interval_of_the_last_report() {
    let mut core = Core::new();
    core.enrol("relay", Role::Edge, None);
    core.enrol("pod", Role::Client, Some(5));
    let report = Report { serving: vec!["pod".into(), "stranger".into()], ..lagging(0) };
    core.records.take_report("relay", report, 30 * TICK, &core.catalog, core.now);
    assert_eq!(core.records.count(), 2);
    assert_eq!(core.ticks(32), NOBODY);
    assert_eq!((core.fleet().level, core.fleet().worst_lag), (1, Some(Duration::ZERO)));
    assert_eq!(core.ticks(6), ["pod"]);
    assert_eq!((core.fleet().silent, core.fleet().worst_lag), (1, Some(38 * TICK)));
}

#[test]
fn a_quiet_edge_lags_on_every_core_for_as_long_as_its_own_owes_it_something() {
    let mut leader = Core::new();
    leader.enrol("edge", Role::Edge, None);
    leader.records.take_report("edge", lagging(0), 25 * TICK, &leader.catalog, leader.now);
    let mut follower = leader.follower();
    follower.connect("edge", true);
    follower.records.open_session(1, follower.now);
    follower.exchange_with(&mut leader);

    for (owed, level) in [(Some(2 * TICK), 0), (None, 1)] {
        follower.records.set_owed("edge", owed.map(|owed| follower.now - owed), follower.now);
        follower.exchange_with(&mut leader);
        for core in [&mut leader, &mut follower] {
            core.ticks(2);
            let (fleet, lag) = (core.fleet(), owed.map_or(Duration::ZERO, |it| it + 2 * TICK));
            assert_eq!((fleet.level, fleet.worst_lag), (level, Some(lag)));
        }
    }
}

#[test]
fn a_quiet_edge_falls_silent_in_the_usual_time_once_its_core_has_lost_it() {
    let mut leader = Core::new();
    for (name, role) in [("core", Role::Core), ("second", Role::Core), ("relay", Role::Edge)] {
        leader.enrol(name, role, None);
    }
    let edges = [("here", "core"), ("there", "second"), ("beyond", "relay")];
    for (edge, upstream) in edges {
        leader.enrol(edge, Role::Edge, None);
        let report = Report { upstream_name: Some(upstream.into()), ..lagging(0) };
        leader.records.take_report(edge, report, 25 * TICK, &leader.catalog, leader.now);
    }
    leader.ticks(5);
    assert_eq!(leader.fleet().level, 3);

    // The one behind a relay has only tried whether it could move to a core.
    let mut follower = leader.follower();
    follower.records.open_session(1, follower.now);
    for edge in ["here", "beyond"] {
        leader.connect(edge, false);
    }
    for edge in ["there", "beyond"] {
        follower.connect(edge, false);
    }
    follower.exchange_with(&mut leader);
    leader.ticks(1);
    assert_eq!((leader.fleet().level, leader.fleet().silent), (1, 2));
    assert_eq!(leader.fleet().worst_lag, Some(6 * TICK));
}

#[test]
fn a_quiet_edge_behind_a_relay_is_level_only_while_the_relay_shows_that_it_feeds_it() {
    use EdgeState::{Behind, Level, Silent};

    let fine = FeedReport { uptime: 60 * TICK, ..FeedReport::default() };
    let owing = FeedReport { owed: [("edge".to_owned(), 2 * TICK)].into(), ..fine.clone() };
    let ended = FeedReport { ended: ["edge".to_owned()].into(), ..fine.clone() };
    let restarted = FeedReport { uptime: TICK, ..fine.clone() };
    // The relay reports 5 s after the edge, and the last number is how much later the list is read.
    for (feeds, relay_lag, is_revoked, later, (state, lag)) in [
        (Some(fine.clone()), 0, false, 1, (Level, 0)),
        (Some(owing), 0, false, 1, (Behind, 3)),
        (Some(fine.clone()), 4_000, false, 1, (Behind, 4)),
        (Some(ended), 0, false, 1, (Silent, 6)),
        (Some(restarted), 0, false, 1, (Silent, 6)),
        (None, 0, false, 1, (Silent, 6)),
        (Some(fine.clone()), 0, true, 1, (Silent, 6)),
        (Some(fine), 0, false, 5, (Silent, 10)),
    ] {
        let mut core = Core::new();
        for name in ["edge", "relay"] {
            core.enrol(name, Role::Edge, None);
        }
        let report = Report { upstream_name: Some("relay".into()), ..lagging(0) };
        core.records.take_report("edge", report, 25 * TICK, &core.catalog, core.now);
        core.ticks(5);
        core.report("relay", Report { feeds: feeds.map(Box::new), ..lagging(relay_lag) });
        if is_revoked {
            core.revoke("relay");
        }
        core.ticks(later);
        let edge = core.page(&MemberQuery::default()).unwrap().members.remove(0);
        let shown = (edge.state, edge.report.unwrap().lag);
        assert_eq!(shown, (Some(state), Some(Duration::from_secs(lag))));
    }
}

#[test]
fn every_removal_from_a_large_catalog_takes_its_rejected_writes_with_it() {
    let mut core = Core::with_edges(300);
    (0..300).for_each(|number| core.report(&shop(number), rejecting(1)));
    core.ticks(1);
    for removed in 1..=300 {
        core.revoke(&shop(removed * 7 % 300));
        core.ticks(1);
        assert_eq!(core.records.rejected(), 300 - removed as u128);
    }
}

#[test]
fn a_follower_is_sent_everything_once_and_then_only_changes() {
    let mut leader = Core::with_edges(1_500);
    (0..1_500).for_each(|number| leader.report(&shop(number), rejecting(2)));
    let mut follower = leader.follower();
    follower.records.open_session(1, follower.now);
    let counts = [(); 3].map(|()| follower.exchange_with(&mut leader));
    assert_eq!(counts, [(0, 1_000), (0, 500), (0, 0)]);
    assert_eq!((follower.records.rejected(), follower.fleet().level), (3_000, 1_500));

    leader.report(&shop(7), lagging(0));
    follower.connect(&shop(8), true);
    let counts = [(); 2].map(|()| follower.exchange_with(&mut leader));
    assert_eq!((counts, follower.records.rejected()), ([(1, 1), (0, 0)], 2_998));

    follower.records.ask(1, follower.seq, follower.now).unwrap();
    let after_a_loss = follower.records.ask(1, follower.seq, follower.now).unwrap();
    assert!(leader.records.answer(after_a_loss, leader.seq, leader.now).is_err());
}

#[test]
fn a_follower_keeps_a_report_that_arrives_before_its_member() {
    let mut leader = Core::new();
    let mut follower = leader.follower();
    leader.enrol("shop", Role::Edge, None);
    leader.report("shop", rejecting(1));
    follower.records.open_session(1, follower.now);
    follower.exchange_with(&mut leader);
    follower.ticks(3);
    (follower.catalog, follower.seq) = (leader.catalog.clone(), leader.seq);
    follower.ticks(3);
    assert_eq!(follower.records.rejected(), 1);
}

#[test]
fn a_member_at_a_follower_stays_until_that_follower_falls_silent() {
    let mut leader = Core::new();
    leader.enrol("pod", Role::Client, Some(5));
    let mut follower = leader.follower();
    follower.connect("pod", true);
    follower.records.open_session(1, follower.now);
    for _ in 0..20 {
        assert_eq!(leader.ticks(1), NOBODY);
        follower.exchange_with(&mut leader);
    }
    let heard = leader.now;
    assert_eq!(leader.ticks(11), NOBODY);
    assert_eq!(leader.ticks(1), ["pod"]);
    assert_eq!(leader.records.last_seen("pod", leader.now), Some(heard));
}

/// Edges in every state, and a client.
fn mixed_fleet() -> Core {
    let mut core = Core::new();
    for name in ["behind", "copying", "level", "never", "rejecting", "silent"] {
        core.enrol(name, Role::Edge, None);
    }
    core.enrol("Client", Role::Client, None);
    core.connect("Client", true);
    core.report("silent", lagging(0));
    core.ticks(30);
    core.report("behind", Report { pending: 4, ..lagging(5_000) });
    core.report("copying", Report { lag: None, ..lagging(0) });
    core.report("level", lagging(200));
    core.report("rejecting", rejecting(3));
    core
}

#[test]
fn members_are_searched_filtered_and_put_worst_first() {
    let (mut core, all) = (mixed_fleet(), MemberQuery::default);
    let worst_first = ["never", "copying", "silent", "behind", "level", "rejecting", "Client"];
    assert_eq!(core.names(by_lag(10)), worst_first);
    let ending = MemberQuery { search: Some("ENT".into()), ..all() };
    assert_eq!(core.names(ending.clone()), ["Client", "silent"]);
    assert_eq!(core.names(MemberQuery { role: Some(Role::Edge), ..ending.clone() }), ["silent"]);
    assert_eq!(core.names(MemberQuery { connected: Some(true), ..ending }), ["Client"]);
    assert_eq!(core.names(MemberQuery { connected: Some(false), ..all() }), ["never", "silent"]);
    let behind = MemberQuery { state: Some(EdgeState::Behind), ..all() };
    assert_eq!(core.names(behind), ["behind", "copying"]);
    assert_eq!(core.names(MemberQuery { rejected: true, ..all() }), ["rejecting"]);
    assert_eq!(core.names(MemberQuery { problem: true, ..all() }), ["rejecting"]);
}

#[test]
fn members_are_listed_by_their_shared_grant() {
    let mut core = Core::with_edges(2);
    let shared = json!({"name": "tills", "own": {}});
    core.store(json!({"name": "till", "role": "edge", "grant": {}, "key": "", "shared": shared}));
    let page = core.page(&MemberQuery { grant: Some("tills".into()), ..MemberQuery::default() });
    let listed = Vec::from_iter(page.unwrap().members.into_iter().map(|it| it.shared_grant));
    assert_eq!(listed, [Some("tills".to_owned())]);
}

#[test]
fn the_summary_counts_each_state_and_each_range_of_lag() {
    let fleet = mixed_fleet().fleet();
    assert_eq!([fleet.level, fleet.behind, fleet.silent, fleet.unknown], [2, 2, 1, 1]);
    assert_eq!(
        [fleet.with_problem, fleet.with_rejected, fleet.pending, fleet.rejected],
        [1, 1, 4, 3]
    );
    assert_eq!((fleet.worst_lag, fleet.unknown_lags), (Some(30 * TICK), 2));
    assert_eq!(Vec::from_iter(fleet.lags.iter().map(|(_, count)| *count)), [1, 2, 3, 4, 4, 4, 4]);
}

#[test]
fn pages_by_lag_skip_and_repeat_nobody_while_the_lags_turn_over() {
    let mut core = Core::with_edges(100);
    let (mut query, mut listed) = (by_lag(7), Vec::new());
    for round in 0.. {
        for number in 0..100 {
            let lag = if round % 2 == 0 { 100 - number } else { number };
            core.report(&shop(number), lagging(lag as u64));
        }
        let page = core.page(&query).unwrap();
        listed.extend(page.members.into_iter().map(|member| member.name));
        let Some(next) = page.next else { break };
        query.resume = Some(next);
        core.revoke(&shop(50));
        core.ticks(1);
        // Another reader, who gets a ranking of their own.
        core.page(&by_lag(1)).unwrap();
    }
    assert_eq!(listed, Vec::from_iter((0..100).filter(|number| *number != 50).map(shop)));
}

#[test]
fn a_listing_that_cannot_go_on_says_so() {
    let mut core = Core::with_edges(3);
    let resume = core.page(&by_lag(1)).unwrap().next;
    let by_name = MemberQuery { resume: resume.clone(), ..MemberQuery::default() };
    assert_eq!(core.page(&by_name).unwrap_err().kind(), ErrorKind::Invalid);
    let cut_short = MemberQuery { resume: Some(PageToken("r1".into())), ..by_lag(1) };
    assert_eq!(core.page(&cut_short).unwrap_err().kind(), ErrorKind::Invalid);

    let second = MemberQuery { resume, ..by_lag(1) };
    assert_eq!(core.follower().page(&second).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(core.names(second.clone()), [shop(1)]);
    for _ in 0..500 {
        core.ticks(1);
        core.page(&by_lag(1)).unwrap();
    }
    assert_eq!(core.page(&second).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_page_is_bounded_whatever_edges_report() {
    let mut core = Core::with_edges(300);
    let wordy = Report { problem: Some("é".repeat(200_000)), ..lagging(0) };
    (0..300).for_each(|number| core.report(&shop(number), wordy.clone()));
    let (mut all, mut rest) = (MemberPage::default(), Some(MemberQuery::default()));
    while let Some(query) = rest {
        let page = core.page(&query).unwrap();
        assert!(msgpack::to_vec(&page).unwrap().len() < limits::PAGE_BYTES + 4_096);
        rest = all.append(page, query);
    }
    let names = Vec::from_iter(all.members.into_iter().map(|member| member.name));
    assert_eq!(names, Vec::from_iter((0..300).map(shop)));
}

#[test]
fn a_file_of_format_1_opens_and_a_rejection_is_appended_past_a_torn_line() {
    let (dir, now) = (tempfile::tempdir().unwrap(), Timestamp::from_micros(9));
    let path = dir.path().join("last-seen.json");
    let report = r#"{"version":"0.1.0","upstream":null,"upstream_name":null,"lag":{"secs":0,"nanos":5},"pending":0,"rejected":1,"problem":null,"serving":[]}"#;
    let first =
        format!(r#"{{"old":{{"time":7,"report":[6,{report}]}},"c":{{"time":8,"report":null}}}}"#);
    std::fs::write(&path, format!("{first}\n{{\"torn\":{{\"ti")).unwrap();

    let last_seen = LastSeen::open(dir.path(), "core");
    let take = |report| {
        let catalog = Catalog::default();
        last_seen.with(|records| records.take_report("new", report, 30 * TICK, &catalog, now));
    };
    take(rejecting(2));
    last_seen.append(now).unwrap();
    let appended = std::fs::read_to_string(&path).unwrap();
    assert!(appended.starts_with(&first));
    take(Report { pending: 1, ..rejecting(2) });
    last_seen.append(now).unwrap();
    assert_eq!(std::fs::read_to_string(&path).unwrap(), appended);

    let assert_is_whole = || {
        LastSeen::open(dir.path(), "core").with(|records| {
            assert_eq!((records.count(), records.rejected()), (3, 3));
            assert_eq!(records.last_seen("old", now), Some(Timestamp::from_micros(7)));
            let intervals = ["old", "new"].map(|name| records.report(name).unwrap().interval);
            assert_eq!(intervals, [Report::INTERVAL, 30 * TICK]);
        });
    };
    assert_is_whole();
    last_seen.rewrite(now).unwrap();
    assert_eq!(std::fs::read_to_string(&path).unwrap().lines().count(), 1);
    assert_is_whole();
}
