//! What the leader keeps of the reports of users' edges: enough to count them, and only for as long as
//! each report stands. Nothing is stored or passed to another core, since a new leader hears from them
//! all within one interval.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use foreshore_model::feed::Quiet;
use foreshore_model::last_seen::LEVEL_LAG;
use foreshore_model::user::UserCounts;
use foreshore_model::{Report, Timestamp};

/// About 9 MB. Further users are served, and are not counted.
const MOST_USERS: usize = 200_000;

#[derive(Default)]
pub(super) struct UserReports {
    /// By the issuer's name, and a hash of the user's.
    by_issuer: HashMap<String, HashMap<u64, Summary>>,
    hasher: RandomState,
}

struct Summary {
    stands_until: Timestamp,
    is_level: bool,
    pending: u32,
    rejected: u32,
}

impl UserReports {
    pub fn take(&mut self, issuer: &str, user: &str, report: &Report, now: Timestamp) {
        let is_full = self.by_issuer.values().map(HashMap::len).sum::<usize>() >= MOST_USERS;
        let (user, users) =
            (self.hasher.hash_one(user), self.by_issuer.entry(issuer.into()).or_default());
        if is_full && !users.contains_key(&user) {
            return;
        }
        let interval = report.interval.unwrap_or_default().clamp(Report::INTERVAL, Quiet::LONGEST);
        let count = |count: u64| count.try_into().unwrap_or(u32::MAX);
        let summary = Summary {
            stands_until: now + interval + Report::INTERVAL,
            is_level: report.lag.is_some_and(|lag| lag <= LEVEL_LAG),
            pending: count(report.pending),
            rejected: count(report.rejected),
        };
        users.insert(user, summary);
    }

    pub fn drop_old(&mut self, now: Timestamp) {
        self.by_issuer.retain(|_, users| {
            users.retain(|_, summary| summary.stands_until >= now);
            users.shrink_to(2 * users.len());
            !users.is_empty()
        });
    }

    pub fn counts(&self, issuer: &str, now: Timestamp) -> UserCounts {
        let mut counts = UserCounts::default();
        let all = self.by_issuer.get(issuer).into_iter().flat_map(HashMap::values);
        for summary in all.filter(|summary| summary.stands_until >= now) {
            counts.level += u64::from(summary.is_level);
            counts.behind += u64::from(!summary.is_level);
            counts.pending += u64::from(summary.pending);
            counts.rejected += u64::from(summary.rejected);
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_user_counts_once_and_only_while_a_report_stands() {
        let report = |json: &str| serde_json::from_str::<Report>(json).unwrap();
        let behind = report(r#"{"version": "", "pending": 3, "rejected": 1, "serving": []}"#);
        let level = Report { lag: Some(Duration::ZERO), pending: 0, ..behind.clone() };
        let (mut reports, start) = (UserReports::default(), Timestamp::default());
        for (issuer, user, report) in [
            ("a", "a:ann", &behind),
            ("a", "a:ann", &level),
            ("a", "a:bob", &behind),
            ("b", "b:ann", &behind),
        ] {
            reports.take(issuer, user, report, start);
        }
        let expected = UserCounts { level: 1, behind: 1, pending: 3, rejected: 2 };
        assert_eq!(reports.counts("a", start), expected);

        let later = start + Duration::from_secs(5);
        assert_eq!(reports.counts("a", later), UserCounts::default());
        reports.drop_old(later);
        assert!(reports.by_issuer.is_empty());
    }
}
