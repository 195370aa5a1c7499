//! Pages of members, and the summary of the fleet.
//!
//! A listing by name resumes at a name. Lags change between two pages, so a listing that resumed at a
//! lag would skip some members and repeat others. Its first page therefore makes a **ranking**: every
//! member, in the order of that moment. Later pages go on through the same ranking, and show what is
//! true of each member when they are read. Rankings are kept within a bound, and a listing that has
//! lost its own fails.
//!
//! A ranking and a summary each visit every member. So each is reused for a time that grows with the
//! number of members, and a console that asks every second takes the same small share of a processor
//! whatever that number is.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::last_seen::ReceivedReport;
use foreshore_model::limits::PAGE_BYTES;
use foreshore_model::{
    EdgeState, Error, Fleet, MemberOrder, MemberPage, MemberQuery, MemberStatus, PageToken, Report,
    Result, Role, Timestamp, msgpack,
};
use foreshore_state::Catalog;

use super::records::Records;

const REUSE_PER_MEMBER: Duration = Duration::from_micros(200);
const LONGEST_REUSE: Duration = Duration::from_secs(5);
/// How long a ranking is kept after its last page was read.
const RANKING_IDLE: Duration = Duration::from_mins(10);
/// The members in all rankings together, at 8 bytes each, and the least that one ranking counts for.
const RANKED_MEMBERS: usize = 500_000;
const LEAST_RANKING: usize = 1_000;

const LAG_BOUNDS: [Duration; 7] = [
    Duration::from_millis(100),
    Duration::from_secs(1),
    Duration::from_secs(10),
    Duration::from_mins(1),
    Duration::from_mins(10),
    Duration::from_hours(1),
    Duration::from_hours(24),
];

#[derive(Default)]
pub struct Listings {
    /// The one that was last read is at the back.
    rankings: VecDeque<Ranking>,
    /// With the times at which it may be reused.
    summary: Option<(Range<Timestamp>, Fleet)>,
}

struct Ranking {
    /// Random, so that a token from another core or an earlier run matches none.
    id: u64,
    members: Vec<Arc<Member>>,
    catalog: Arc<Catalog>,
    /// When a new listing may start with it.
    fresh: Range<Timestamp>,
    read_at: Timestamp,
}

/// All that a listing reads, at one moment.
#[derive(Clone, Copy)]
pub struct MemberView<'a> {
    pub records: &'a Records,
    pub catalog: &'a Arc<Catalog>,
    pub now: Timestamp,
}

/// A member, and how it is doing if it is an edge.
struct Row<'a> {
    member: &'a Member,
    report: Option<&'a Report>,
    state: Option<EdgeState>,
    lag: Option<Duration>,
}

/// Where a page starts.
enum Cursor {
    Name(String),
    Rank { ranking: u64, index: u64 },
}

impl Cursor {
    fn to_token(&self) -> PageToken {
        let bytes = match self {
            Self::Name(name) => format!("n{name}").into_bytes(),
            Self::Rank { ranking, index } => b"r"
                .iter()
                .copied()
                .chain(ranking.to_be_bytes())
                .chain(index.to_be_bytes())
                .collect(),
        };
        PageToken(bytes.into())
    }

    fn parse(token: &PageToken) -> Option<Self> {
        match token.0.split_first()? {
            (b'n', name) => str::from_utf8(name).ok().map(|name| Self::Name(name.into())),
            (b'r', rest) => {
                let (ranking, index) = rest.split_first_chunk()?;
                let index = u64::from_be_bytes(index.try_into().ok()?);
                Some(Self::Rank { ranking: u64::from_be_bytes(*ranking), index })
            }
            _ => None,
        }
    }
}

impl Listings {
    pub fn page(&mut self, query: &MemberQuery, at: MemberView<'_>) -> Result<MemberPage> {
        let (ranking, first) = match (query.order, query.resume.as_ref().map(Cursor::parse)) {
            (MemberOrder::Name, None) => return at.page_by_name(query, ""),
            (MemberOrder::Name, Some(Some(Cursor::Name(name)))) => {
                return at.page_by_name(query, &name);
            }
            (MemberOrder::Lag, None) => {
                (self.take(|it| it.is_fresh(at)).unwrap_or_else(|| at.rank()), 0)
            }
            (MemberOrder::Lag, Some(Some(Cursor::Rank { ranking, index }))) => {
                (self.take(|it| it.id == ranking).ok_or_else(ranking_lost)?, index)
            }
            _ => return Err(Error::invalid("this is no token of a list of members in that order")),
        };
        let rest = (0u64..).zip(&ranking.members).skip(first.try_into().unwrap_or(usize::MAX));
        let current = rest
            .filter_map(|(index, member)| Some((index, &**at.catalog.members.get(&member.name)?)));
        let page = at.fill(query, current, |index| Cursor::Rank { ranking: ranking.id, index });
        self.keep(Ranking { read_at: at.now, ..ranking });
        page
    }

    pub fn summary(&mut self, at: MemberView<'_>) -> Fleet {
        self.summary.take_if(|(fresh, _)| !fresh.contains(&at.now));
        self.summary.get_or_insert_with(|| (at.reuse_period(), at.summarise())).1.clone()
    }

    pub fn drop_idle_rankings(&mut self, now: Timestamp) {
        while self.rankings.front().is_some_and(|it| now.since(it.read_at) > RANKING_IDLE) {
            self.rankings.pop_front();
        }
    }

    fn take(&mut self, is_wanted: impl Fn(&Ranking) -> bool) -> Option<Ranking> {
        let index = self.rankings.iter().rposition(is_wanted)?;
        self.rankings.remove(index)
    }

    fn keep(&mut self, ranking: Ranking) {
        let weight = |ranking: &Ranking| ranking.members.len().max(LEAST_RANKING);
        let mut total = self.rankings.iter().map(weight).sum::<usize>() + weight(&ranking);
        while total > RANKED_MEMBERS
            && let Some(oldest) = self.rankings.pop_front()
        {
            total -= weight(&oldest);
        }
        self.rankings.push_back(ranking);
    }
}

impl Ranking {
    fn is_fresh(&self, at: MemberView<'_>) -> bool {
        self.fresh.contains(&at.now) && self.catalog.members.ptr_eq(&at.catalog.members)
    }
}

fn ranking_lost() -> Error {
    Error::not_found(
        "this list by lag has expired, or another core leads; start it again, or list by name",
    )
}

impl<'a> MemberView<'a> {
    fn reuse_period(self) -> Range<Timestamp> {
        let members = u32::try_from(self.catalog.members.len()).unwrap_or(u32::MAX);
        self.now..self.now + LONGEST_REUSE.min(REUSE_PER_MEMBER * members)
    }

    fn row(self, member: &'a Member) -> Row<'a> {
        if member.role != Role::Edge {
            return Row { member, report: None, state: None, lag: None };
        }
        let received = self.records.report(&member.name);
        let (state, lag) =
            received.map_or((EdgeState::Unknown, None), |it| self.assess(&member.name, it));
        Row { member, report: received.map(|it| &*it.report), state: Some(state), lag }
    }

    fn assess(self, edge: &str, received: &ReceivedReport) -> (EdgeState, Option<Duration>) {
        match received.report.upstream_name.as_deref() {
            Some(gone) if !self.catalog.members.contains_key(gone) => {
                received.assess_unfed(self.now)
            }
            upstream => match upstream.and_then(|name| self.records.report(name)) {
                Some(relay) => received.assess_behind(edge, relay, self.now),
                None => received.assess(self.now),
            },
        }
    }

    /// An edge goes by its reports, since its connection may be to a relay.
    fn is_connected(self, row: &Row<'_>) -> bool {
        match row.state {
            Some(state) => state.is_connected(),
            None => self.records.is_connected(&row.member.name),
        }
    }

    fn has_problem(self, row: &Row<'_>) -> bool {
        row.report.is_some_and(|it| it.problem.is_some())
            || row.member.warns_at().is_some_and(|start| start <= self.now)
    }

    /// `search` is the query's, in lower case.
    fn matches(self, query: &MemberQuery, search: Option<&str>, row: &Row<'_>) -> bool {
        query.role.is_none_or(|role| role == row.member.role)
            && query.grant.as_deref().is_none_or(|name| row.member.shared_grant() == Some(name))
            && query.state.is_none_or(|state| Some(state) == row.state)
            && (!query.problem || self.has_problem(row))
            && (!query.rejected || row.report.is_some_and(|it| it.rejected > 0))
            && query.connected.is_none_or(|wanted| wanted == self.is_connected(row))
            && search.is_none_or(|text| row.member.name.to_lowercase().contains(text))
    }

    fn status(self, row: &Row<'_>) -> MemberStatus {
        let member = row.member;
        MemberStatus {
            name: member.name.clone(),
            role: member.role,
            grant: member.grant.clone(),
            shared_grant: member.shared_grant().map(String::from),
            lapses_after: member.lapses_after,
            is_bearer: member.is_bearer(),
            manages: member.manages,
            expires_at: member.expires_at(),
            last_seen: self.records.last_seen(&member.name, self.now),
            connected: self.is_connected(row),
            state: row.state,
            report: row.report.map(|report| Report { lag: row.lag, feeds: None, ..report.clone() }),
        }
    }

    fn page_by_name(self, query: &MemberQuery, first: &str) -> Result<MemberPage> {
        let rest = self.catalog.members.iter_from(first);
        let rest = rest.map(|(name, member)| (name, &**member));
        self.fill(query, rest, |name| Cursor::Name(name.clone()))
    }

    /// Makes a page of the first `candidates` that match. Each comes with its place in the order.
    fn fill<P>(
        self,
        query: &MemberQuery,
        candidates: impl Iterator<Item = (P, &'a Member)>,
        cursor: impl FnOnce(P) -> Cursor,
    ) -> Result<MemberPage> {
        let search = query.search.as_deref().map(str::to_lowercase);
        let (mut members, mut encoded) = (Vec::new(), Vec::new());
        for (place, member) in candidates {
            let row = self.row(member);
            if !self.matches(query, search.as_deref(), &row) {
                continue;
            }
            if encoded.len() >= PAGE_BYTES || query.limit == Some(members.len() as u64) {
                return Ok(MemberPage { members, next: Some(cursor(place).to_token()) });
            }
            let status = self.status(&row);
            msgpack::append(&mut encoded, &status)
                .map_err(|cause| Error::internal(format!("cannot encode a member: {cause}")))?;
            members.push(status);
        }
        Ok(MemberPage { members, next: None })
    }

    fn rank(self) -> Ranking {
        let mut members = Vec::from_iter(self.catalog.members.values().cloned());
        // The sort is stable, so equals stay in order of name.
        members.sort_by_cached_key(|member| {
            let Row { state, lag, .. } = self.row(member);
            Reverse(state.map(|state| (lag.unwrap_or(Duration::MAX), state)))
        });
        let (catalog, fresh) = (self.catalog.clone(), self.reuse_period());
        Ranking { id: rand::random(), members, catalog, fresh, read_at: self.now }
    }

    fn summarise(self) -> Fleet {
        let lags = LAG_BOUNDS.map(|bound| (bound, 0)).into();
        let mut fleet = Fleet { lags, ..Fleet::default() };
        for member in self.catalog.members.values() {
            let Row { report, state: Some(state), lag, .. } = self.row(member) else { continue };
            match state {
                EdgeState::Level => fleet.level += 1,
                EdgeState::Behind => fleet.behind += 1,
                EdgeState::Silent => fleet.silent += 1,
                EdgeState::Unknown => fleet.unknown += 1,
            }
            if let Some(report) = report {
                fleet.with_problem += u64::from(report.problem.is_some());
                fleet.with_rejected += u64::from(report.rejected > 0);
                fleet.pending = fleet.pending.saturating_add(report.pending);
                fleet.rejected = fleet.rejected.saturating_add(report.rejected);
            }
            fleet.worst_lag = fleet.worst_lag.max(lag);
            fleet.unknown_lags += u64::from(lag.is_none());
            for (bound, count) in &mut fleet.lags {
                *count += u64::from(lag.is_some_and(|lag| lag <= *bound));
            }
        }
        fleet
    }
}
