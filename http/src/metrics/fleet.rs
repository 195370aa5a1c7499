//! The metrics of edges: totals for all of them, and series that name a bounded number.
//!
//! In a fleet of ordinary size every edge is named. In a larger one only the worst are, and never one
//! that is doing well: the lags of those differ by chance, so each scrape would name others, and in
//! time all. The edges that are not named share a series with no label. So an alert on
//! `edge_lag_seconds` fires, and a sum over `edge_pending` is right, at any size.

use std::collections::BTreeMap;
use std::time::Duration;

use foreshore_model::{
    EdgeState, Fleet, MemberOrder, MemberPage, MemberQuery, MemberStatus, Report, Result, Role,
};
use foreshore_protocol::requests;

use super::scrape::{Labels, Scrape};
use crate::port::PortState;

/// The largest fleet in which every edge is named.
const ALL_NAMED: u64 = 1_000;
/// How many of a larger one are named for their lag, and how many for their rejected writes.
const WORST_NAMED: usize = 100;

/// The edges that have series of their own.
struct Named {
    edges: BTreeMap<String, Option<Report>>,
    /// The greatest lag among the others, if there are any.
    others_lag: Option<f64>,
}

impl Named {
    fn none(fleet: &Fleet) -> Self {
        let worst = seconds(fleet.worst_lag.filter(|_| fleet.unknown_lags == 0));
        Self { edges: BTreeMap::new(), others_lag: (fleet.edges() > 0).then_some(worst) }
    }

    fn all(edges: Vec<MemberStatus>) -> Self {
        Self { edges: edges.into_iter().map(|it| (it.name, it.report)).collect(), others_lag: None }
    }

    /// `by_lag` has the worst edges, and at least one more than may be named. Its order can be a few
    /// seconds old, so an edge that is level may come before others that are not.
    fn worst(mut by_lag: Vec<MemberStatus>, rejecting: Vec<MemberStatus>) -> Self {
        let mut others = by_lag.split_off(by_lag.len().min(WORST_NAMED));
        others.extend(by_lag.extract_if(.., |edge| edge.state == Some(EdgeState::Level)));
        by_lag.extend(rejecting);
        let others_lag = others.iter().map(|edge| lag(edge.report.as_ref())).reduce(f64::max);
        Self { others_lag, ..Self::all(by_lag) }
    }

    async fn read(port: &PortState, fleet: &Fleet) -> Result<Self> {
        let edges = |order, limit| MemberQuery {
            role: Some(Role::Edge),
            order,
            limit: Some(limit),
            ..MemberQuery::default()
        };
        if fleet.edges() <= ALL_NAMED {
            let all = list(port, edges(MemberOrder::Name, ALL_NAMED)).await?;
            if all.next.is_none() {
                return Ok(Self::all(all.members));
            }
        }
        let by_lag = list(port, edges(MemberOrder::Lag, WORST_NAMED as u64 + 1)).await?;
        let rejecting =
            MemberQuery { rejected: true, ..edges(MemberOrder::Name, WORST_NAMED as u64) };
        let rejecting = match fleet.with_rejected {
            0 => Vec::new(),
            _ => list(port, rejecting).await?.members,
        };
        Ok(Self::worst(by_lag.members, rejecting))
    }

    /// One part of each report, and what that leaves of the fleet's `total`.
    fn counts(&self, part: fn(&Report) -> u64, total: u64) -> Vec<(Labels, f64)> {
        let (mut series, mut rest) = (Vec::new(), total);
        for (name, report) in &self.edges {
            if let Some(count) = report.as_ref().map(part) {
                series.push((label(name), count as f64));
                rest = rest.saturating_sub(count);
            }
        }
        series.extend(self.others_lag.map(|_| (Labels::new(), rest as f64)));
        series
    }
}

async fn list(port: &PortState, query: MemberQuery) -> Result<MemberPage> {
    let (mut all, mut rest) = (MemberPage::default(), Some(query));
    while let Some(query) = rest {
        rest = all.append(port.send(requests::ListMembers(query.clone().into())).await?, query);
    }
    Ok(all)
}

fn label(edge: &str) -> Labels {
    vec![("edge", edge.into())]
}

/// An alert on the lag must also fire for an edge that cannot tell it, or has never reported.
fn seconds(lag: Option<Duration>) -> f64 {
    lag.map_or(f64::INFINITY, |lag| lag.as_secs_f64())
}

fn lag(report: Option<&Report>) -> f64 {
    seconds(report.and_then(|report| report.lag))
}

pub(super) async fn add_fleet(
    scrape: &mut Scrape,
    port: &PortState,
    fleet: &Fleet,
    shows_names: bool,
) {
    let named = if shows_names { Named::read(port, fleet).await.ok() } else { None };
    add_edges(scrape, fleet, &named.unwrap_or_else(|| Named::none(fleet)));
    add_totals(scrape, fleet);
}

fn add_edges(scrape: &mut Scrape, fleet: &Fleet, named: &Named) {
    let lags = named.edges.iter().map(|(name, report)| (label(name), lag(report.as_ref())));
    let lags = lags.chain(named.others_lag.map(|lag| (Labels::new(), lag)));
    scrape.gauge("edge_lag_seconds", "An edge's lag, or infinity if it is not known", lags);
    let pending = named.counts(|it| it.pending, fleet.pending);
    scrape.gauge("edge_pending", "The entries in an edge's outbox", pending);
    let rejected = named.counts(|it| it.rejected, fleet.rejected);
    scrape.gauge("edge_rejected", "The entries on its rejected list", rejected);
}

fn add_totals(scrape: &mut Scrape, fleet: &Fleet) {
    let states = [
        (EdgeState::Level, fleet.level),
        (EdgeState::Behind, fleet.behind),
        (EdgeState::Silent, fleet.silent),
        (EdgeState::Unknown, fleet.unknown),
    ];
    let states = states.map(|(state, count)| (vec![("state", state.to_string())], count as f64));
    scrape.gauge("fleet_edges", "The edges in each state", states);
    // Not a histogram, whose counts may only rise.
    let lags = fleet
        .lags
        .iter()
        .map(|(bound, count)| (vec![("at_most", bound.as_secs_f64().to_string())], *count as f64));
    scrape.gauge("fleet_edges_by_lag", "The edges whose lag is at most so many seconds", lags);
    let worst = fleet.worst_lag.map(|lag| (Labels::new(), lag.as_secs_f64()));
    scrape.gauge("fleet_worst_lag_seconds", "The greatest of the lags that are known", worst);
    for (name, help, count) in [
        ("fleet_edges_with_problem", "The edges that report a problem", fleet.with_problem),
        ("fleet_edges_with_rejected", "The edges that hold rejected writes", fleet.with_rejected),
        ("fleet_pending", "The entries in all edges' outboxes", fleet.pending),
        ("fleet_rejected", "The entries on all their rejected lists", fleet.rejected),
    ] {
        scrape.gauge(name, help, [(Labels::new(), count as f64)]);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edge(number: u64, lag: u64, rejected: u64) -> MemberStatus {
        let status = json!({
            "name": format!("shop-{number}"),
            "role": "edge",
            "grant": {},
            "state": if lag > 1 { "behind" } else { "level" },
            "report": {
                "version": "1",
                "lag": {"secs": lag, "nanos": 0},
                "pending": 1,
                "rejected": rejected,
                "serving": [],
            },
        });
        serde_json::from_str(&status.to_string()).unwrap()
    }

    /// The value of each series of a metric, by its labels.
    fn series(fleet: &Fleet, named: &Named, metric: &str) -> BTreeMap<String, f64> {
        let (mut scrape, name) = (Scrape::default(), format!("foreshore_{metric}"));
        add_edges(&mut scrape, fleet, named);
        let text = scrape.into_text();
        let samples = text.lines().filter_map(|line| line.strip_prefix(&name)?.rsplit_once(' '));
        samples.map(|(labels, value)| (labels.into(), value.parse().unwrap())).collect()
    }

    #[test]
    fn in_a_large_fleet_the_worst_are_named_and_the_rest_share_a_series() {
        let fleet = Fleet { behind: 10_000, pending: 10_000, rejected: 7, ..Fleet::default() };
        let by_lag = (0..=100).map(|number| edge(number, 500 - number, 0)).collect();
        let named = Named::worst(by_lag, vec![edge(0, 500, 0), edge(9_999, 2, 3)]);

        let lags = series(&fleet, &named, "edge_lag_seconds");
        assert_eq!((lags.len(), lags[r#"{edge="shop-0"}"#], lags[""]), (102, 500.0, 400.0));
        assert_eq!(series(&fleet, &named, "edge_pending").values().sum::<f64>(), 10_000.0);
        let rejected = series(&fleet, &named, "edge_rejected");
        assert_eq!((rejected[r#"{edge="shop-9999"}"#], rejected[""]), (3.0, 4.0));
    }

    #[test]
    fn in_a_large_fleet_an_edge_that_is_level_is_not_named() {
        let fleet = Fleet { level: 9_999, behind: 1, ..Fleet::default() };
        // The first has caught up since the order was fixed.
        let named = Named::worst(vec![edge(1, 1, 0), edge(0, 9, 0), edge(2, 0, 0)], Vec::new());
        let expected = [(String::new(), 1.0), (r#"{edge="shop-0"}"#.to_owned(), 9.0)];
        assert_eq!(series(&fleet, &named, "edge_lag_seconds"), BTreeMap::from(expected));
    }

    #[test]
    fn with_no_names_one_unknown_lag_makes_the_series_infinite() {
        let known = Fleet { level: 1, worst_lag: Some(Duration::from_secs(1)), ..Fleet::default() };
        assert_eq!(Named::none(&known).others_lag, Some(1.0));
        let unknown = Fleet { unknown: 1, unknown_lags: 1, ..known };
        assert_eq!(Named::none(&unknown).others_lag, Some(f64::INFINITY));
        assert_eq!(Named::none(&Fleet::default()).others_lag, None);
    }
}
