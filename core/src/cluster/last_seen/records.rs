//! What this core knows of each member, and how events change it.
//!
//! A member that is connected to any core counts as seen at this moment, so nothing is written for
//! it until it leaves. Every change to a record goes through `Records::note`, which queues it for the
//! other cores and for the file.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::last_seen::{Activity, Exchange, ReceivedReport};
use foreshore_model::{Error, Report, Result, Role, Timestamp};
use foreshore_state::Catalog;
use serde::{Deserialize, Serialize};

use super::Name;
use super::leases::Leases;
use super::session::Session;

pub const TICK: Duration = Duration::from_secs(1);

/// After this much silence from another core, the members that were connected to it count as gone.
const SESSION_TIMEOUT: Duration = Duration::from_secs(5);
/// How much of a report's text is kept. An edge could send megabytes.
const PROBLEM_BYTES: usize = 2048;
const LABEL_BYTES: usize = 256;

/// Records as the file holds them.
pub type Saved = HashMap<Name, Record>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// When it was last seen, apart from the connections that are open.
    time: Option<Timestamp>,
    report: Option<ReceivedReport>,
    /// The uptime until which a report, its own or a relay's, shows that it is connected.
    #[serde(skip)]
    reported_until: Duration,
}

impl Record {
    fn rejected(&self) -> Option<u64> {
        self.report.as_ref().map(|it| it.report.rejected)
    }
}

/// Where news of a member came from.
#[derive(Clone, Copy)]
enum Source {
    Here,
    /// Another core, which had applied the commits up to `seq`.
    Session {
        id: u64,
        seq: u64,
    },
}

#[derive(Default)]
pub struct Records {
    own_name: String,
    records: HashMap<Name, Record>,
    connected_here: HashSet<Name>,
    /// The quiet edges that this core owes something, and since when.
    owed_here: HashMap<Name, Timestamp>,
    sessions: HashMap<u64, Session>,
    leases: Leases,
    /// Counted in ticks, so that neither a frozen core nor a jump of its clock ages anyone.
    uptime: Duration,
    /// As it was at the last tick.
    catalog: Arc<Catalog>,
    /// New records, each with the commit by which its member must be in the catalog.
    unconfirmed: Vec<(Name, u64)>,
    /// The sum over all reports.
    rejected: u128,
    /// Rises with each change.
    version: u64,
    /// Those to save at once: each is new, or its rejected writes have changed.
    urgent: HashSet<Name>,
}

/// Reading.
impl Records {
    pub fn count(&self) -> usize {
        self.records.len()
    }

    pub fn rejected(&self) -> u128 {
        self.rejected
    }

    pub fn report(&self, name: &str) -> Option<&ReceivedReport> {
        self.records.get(name)?.report.as_ref()
    }

    pub fn last_seen(&self, name: &str, now: Timestamp) -> Option<Timestamp> {
        if self.has_connection(name) { Some(now) } else { self.records.get(name)?.time }
    }

    /// To a core, or by a recent report, to a relay.
    pub fn is_connected(&self, name: &str) -> bool {
        self.has_connection(name)
            || self.records.get(name).is_some_and(|it| it.reported_until > self.uptime)
    }

    /// The core that feeds an edge, by its last report. None if a relay does.
    fn core_of(&self, edge: &str) -> Option<Arc<Member>> {
        let upstream = self.report(edge)?.report.upstream_name.as_ref()?;
        self.catalog.members.get(upstream).filter(|it| it.role == Role::Core).cloned()
    }

    fn has_connection(&self, name: &str) -> bool {
        self.connected_here.contains(name)
            || self.sessions.values().any(|session| session.connected.contains(name))
            || name == self.own_name
    }
}

/// Events on this core.
impl Records {
    pub fn new(own_name: &str, saved: Saved) -> Self {
        let mut records = Self { own_name: own_name.into(), ..Self::default() };
        for (name, Record { time, mut report, .. }) in saved {
            if let Some(received) = &mut report {
                shorten(Arc::make_mut(&mut received.report));
            }
            records.note(&name, time, report, Source::Here);
            records.end_quiet(&name, own_name);
        }
        Self { version: 0, urgent: HashSet::new(), ..records }
    }

    pub fn set_connected(&mut self, name: Name, is_connected: bool, now: Timestamp) {
        self.note(&name, Some(now), None, Source::Here);
        if !is_connected {
            self.end_quiet(&name, &self.own_name.clone());
        }
        set(&mut self.connected_here, name, is_connected);
    }

    /// For an edge that has no connection to `core`. If it was fed from there, its silence is no
    /// longer that of a quiet feed, and so its last report counts only for the usual time.
    fn end_quiet(&mut self, edge: &str, core: &str) {
        if let Some(received) = self.records.get_mut(edge).and_then(|it| it.report.as_mut())
            && received.report.upstream_name.as_deref() == Some(core)
        {
            received.interval = Report::INTERVAL;
        }
    }

    /// Says since when this core has owed a quiet edge something, or that it owes nothing.
    pub fn set_owed(&mut self, edge: &str, since: Option<Timestamp>, now: Timestamp) {
        match since {
            Some(since) => self.owed_here.insert(edge.into(), since),
            None => self.owed_here.remove(edge),
        };
        self.note(edge, Some(now), None, Source::Here);
        self.amend_report(edge, since);
    }

    fn amend_report(&mut self, edge: &str, owed_since: Option<Timestamp>) {
        if let Some(received) = self.records.get_mut(edge).and_then(|it| it.report.as_mut()) {
            received.owed_since = owed_since;
        }
    }

    /// `interval` is how soon the edge is to report again.
    pub fn take_report(
        &mut self,
        edge: &str,
        mut report: Report,
        interval: Duration,
        catalog: &Catalog,
        now: Timestamp,
    ) {
        let served = std::mem::take(&mut report.serving);
        shorten(&mut report);
        if let Some(feeds) = &mut report.feeds {
            // So all relays' reports together have each member about once.
            let is_fed = |name: &str| {
                self.report(name).is_some_and(|it| it.report.upstream_name.as_deref() == Some(edge))
            };
            feeds.owed.retain(|name, _| is_fed(name));
            feeds.ended.retain(|name| is_fed(name));
        }
        let owed_since = self.owed_here.get(edge).copied();
        let received = ReceivedReport { time: now, report: Arc::new(report), interval, owed_since };
        let until = self.next_tick().saturating_add(received.lifetime());
        self.note(edge, Some(now), Some(received), Source::Here).reported_until = until;
        for name in served {
            if self.records.contains_key(&*name) || catalog.members.contains_key(&name) {
                let record = self.note(&name, Some(now), None, Source::Here);
                record.reported_until = record.reported_until.max(until);
            }
        }
    }

    /// Counts a tick. `catalog` is that of commit `seq`. A core that may not remove members renews
    /// every lease, and any other returns the members that have lapsed.
    pub fn tick(&mut self, catalog: &Arc<Catalog>, seq: u64, may_remove: bool) -> Vec<Arc<Member>> {
        self.uptime += TICK;
        self.close_silent_sessions();
        self.follow_catalog(catalog, seq);
        if !self.connected_here.is_empty() || !self.sessions.is_empty() {
            // The times of those who are connected have moved on.
            self.version += 1;
        }
        if !may_remove {
            self.leases.renew_all(self.next_tick());
            return Vec::new();
        }
        if self.sessions.values().any(|session| session.is_incomplete) {
            return Vec::new();
        }
        let mut lapsed = Vec::new();
        for name in self.leases.ended(self.uptime) {
            match self.is_connected(&name) {
                true => self.leases.renew(&name, self.uptime),
                false => lapsed.extend(catalog.members.get(&name).cloned()),
            }
        }
        lapsed
    }

    /// An event between two ticks is counted from the later, so that no lease is cut short.
    fn next_tick(&self) -> Duration {
        self.uptime + TICK
    }

    fn note(
        &mut self,
        name: &str,
        seen: Option<Timestamp>,
        report: Option<ReceivedReport>,
        source: Source,
    ) -> &mut Record {
        let (told_by, seq) = match source {
            Source::Here => (None, 0),
            Source::Session { id, seq } => (Some(id), seq),
        };
        let name = match self.records.get_key_value(name) {
            Some((name, _)) => name.clone(),
            None => {
                let name = Name::from(name);
                self.unconfirmed.push((name.clone(), seq));
                name
            }
        };
        self.version += 1;
        self.leases.renew(&name, self.next_tick());
        for (_, session) in self.sessions.iter_mut().filter(|(id, _)| Some(**id) != told_by) {
            session.note_change(name.clone());
        }
        let record = self.records.entry(name.clone()).or_default();
        let (was_seen, rejected) = (record.time.is_some(), record.rejected());
        // Another core's news may be older than this one's.
        record.time = if told_by.is_some() { record.time.max(seen) } else { seen };
        if report.is_some() {
            record.report = report;
        }
        if (record.time.is_some(), record.rejected()) != (was_seen, rejected) {
            self.rejected -= u128::from(rejected.unwrap_or(0));
            self.rejected += u128::from(record.rejected().unwrap_or(0));
            self.urgent.insert(name);
        }
        record
    }

    fn follow_catalog(&mut self, catalog: &Arc<Catalog>, seq: u64) {
        let before = std::mem::replace(&mut self.catalog, catalog.clone());
        for change in changed_members(&before, catalog) {
            match change {
                [Some(old), Some(new)]
                    if old.key == new.key && old.lapses_after == new.lapses_after => {}
                [_, Some(new)] => self.add(new),
                [Some(old), None] => self.forget(&old.name),
                [None, None] => {}
            }
        }
        for (name, due) in std::mem::take(&mut self.unconfirmed) {
            match (catalog.members.contains_key(&name), due <= seq) {
                (true, _) => {}
                (false, true) => self.forget(&name),
                (false, false) => self.unconfirmed.push((name, due)),
            }
        }
    }

    /// Its name may have been another's until a moment ago.
    fn add(&mut self, member: &Member) {
        match member.lapses_after {
            Some(length) => self.leases.grant(&member.name, length, self.uptime),
            None => self.leases.remove(&member.name),
        }
        if member.role != Role::Edge {
            self.forget_report(&member.name);
        }
    }

    fn forget(&mut self, name: &str) {
        self.forget_report(name);
        self.records.remove(name);
        self.leases.remove(name);
        self.version += 1;
    }

    fn forget_report(&mut self, name: &str) {
        if let Some(received) = self.records.get_mut(name).and_then(|it| it.report.take()) {
            self.rejected -= u128::from(received.report.rejected);
            self.version += 1;
        }
    }
}

/// The exchange with other cores. `seq` is this core's newest commit.
impl Records {
    /// On a follower.
    pub fn open_session(&mut self, id: u64, now: Timestamp) {
        let connected = self.connected_here.iter().cloned().collect();
        self.sessions.insert(id, Session::new(connected, (self.uptime, now)));
    }

    /// On a follower: its next message.
    pub fn ask(&mut self, id: u64, seq: u64, now: Timestamp) -> Result<Exchange> {
        let mut message = self.next_message(id, seq, now)?;
        message.members.iter_mut().for_each(|member| member.report = None);
        Ok(message)
    }

    /// On the leader.
    pub fn answer(&mut self, theirs: Exchange, seq: u64, now: Timestamp) -> Result<Exchange> {
        let id = theirs.session;
        if theirs.number == 0 && !self.sessions.contains_key(&id) {
            let everybody = self.records.keys().cloned().collect();
            self.sessions.insert(id, Session::new(everybody, (self.uptime, now)));
        }
        self.receive(theirs, now)?;
        self.next_message(id, seq, now)
    }

    pub fn receive(&mut self, theirs: Exchange, now: Timestamp) -> Result<()> {
        let Exchange { session: id, number, time, seq, members, has_more } = theirs;
        let session = self.sessions.get_mut(&id).filter(|session| session.messages == number);
        let session = session.ok_or_else(session_ended)?;
        session.messages += 1;
        (session.heard, session.is_incomplete) = ((self.uptime, now), has_more);
        for member in &members {
            set(&mut session.connected, member.name.as_str().into(), member.is_connected);
        }
        // The clocks of two cores may differ by more than a report's lifetime.
        let by_own_clock = |then: Timestamp| now - time.since(then);
        for Activity { name, is_connected, last_seen, owed_since, report } in members {
            // From the leader, the report that comes with this has the last word.
            if !self.has_connection(&name)
                && let Some(core) = self.core_of(&name)
            {
                self.end_quiet(&name, &core.name);
            }
            if is_connected {
                self.amend_report(&name, owed_since.map(by_own_clock));
            }
            let report = report.map(|it| ReceivedReport {
                time: by_own_clock(it.time),
                owed_since: it.owed_since.map(by_own_clock),
                ..it
            });
            self.note(&name, last_seen.map(by_own_clock), report, Source::Session { id, seq });
        }
        Ok(())
    }

    fn next_message(&mut self, id: u64, seq: u64, now: Timestamp) -> Result<Exchange> {
        let session = self.sessions.get_mut(&id).ok_or_else(session_ended)?;
        let ((names, has_more), number) = (session.take_changes(), session.messages);
        session.messages += 1;
        let activity = |name: Name| Activity {
            name: name.to_string(),
            is_connected: self.connected_here.contains(&name),
            last_seen: self.last_seen(&name, now),
            owed_since: self.owed_here.get(&name).copied(),
            report: self.report(&name).cloned(),
        };
        let members = names.into_iter().map(activity).collect();
        Ok(Exchange { session: id, number, time: now, seq, members, has_more })
    }

    fn close_silent_sessions(&mut self) {
        let uptime = self.uptime;
        let silent = self.sessions.extract_if(|_, it| uptime - it.heard.0 > SESSION_TIMEOUT);
        for (id, session) in Vec::from_iter(silent) {
            for name in &session.connected {
                self.note(name, Some(session.heard.1), None, Source::Session { id, seq: 0 });
            }
        }
    }
}

/// Saving.
impl Records {
    pub fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    pub fn take_urgent(&mut self, now: Timestamp) -> Saved {
        let urgent = std::mem::take(&mut self.urgent);
        urgent.into_iter().filter_map(|name| self.to_save(name, now)).collect()
    }

    /// Every record and their version, unless that is `saved`.
    pub fn take_all(&mut self, saved: u64, now: Timestamp) -> Option<(u64, Saved)> {
        if self.version == saved {
            return None;
        }
        self.urgent.clear();
        let all = self.records.keys().filter_map(|name| self.to_save(name.clone(), now));
        Some((self.version, all.collect()))
    }

    fn to_save(&self, name: Name, now: Timestamp) -> Option<(Name, Record)> {
        let record =
            Record { time: self.last_seen(&name, now), ..self.records.get(&name)?.clone() };
        Some((name, record))
    }
}

fn session_ended() -> Error {
    Error::unavailable("a message about members was lost, so its session has ended")
}

fn set(names: &mut HashSet<Name>, name: Name, is_in: bool) {
    if is_in {
        names.insert(name);
    } else {
        names.remove(&name);
    }
}

fn shorten(report: &mut Report) {
    let cut = |text: &mut String, bytes: usize| {
        text.truncate(text.floor_char_boundary(bytes));
        text.shrink_to(bytes);
    };
    cut(&mut report.version, LABEL_BYTES);
    for label in report.upstream.iter_mut().chain(&mut report.upstream_name) {
        cut(label, LABEL_BYTES);
    }
    if let Some(problem) = &mut report.problem {
        cut(problem, PROBLEM_BYTES);
    }
}

/// Each member that differs between two catalogs, as it is in each. For the others it compares only
/// two pointers. imbl's own `diff` misses a change that follows a node which both maps share.
fn changed_members<'a>(old: &'a Catalog, new: &'a Catalog) -> Vec<[Option<&'a Arc<Member>>; 2]> {
    let mut changes = Vec::new();
    if old.members.ptr_eq(&new.members) {
        return changes;
    }
    let (mut old, mut new) = (old.members.values().peekable(), new.members.values().peekable());
    loop {
        let order = match (old.peek(), new.peek()) {
            (Some(a), Some(b)) if Arc::ptr_eq(a, b) => {
                old.next();
                new.next();
                continue;
            }
            (Some(a), Some(b)) => a.name.cmp(&b.name),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (None, None) => return changes,
        };
        changes.push([old.next_if(|_| order.is_le()), new.next_if(|_| order.is_ge())]);
    }
}
