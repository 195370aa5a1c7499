//! Choosing what of a leader's appends a follower is sent.
//!
//! A message costs both cores about as much whether it holds one entry or many, and openraft makes one
//! for each new entry and another for each commit. While appends follow each other closely:
//!
//! - A commit gets no message of its own if a later one is on its way.
//! - The commit index advances once in [`GROUPING_TIME`], so the follower applies entries in groups.
//! - A follower that commits have not waited for is sent its entries in such groups too.
//!
//! The last commit of a burst is always sent at once, and every heartbeat has the newest.

use std::time::Duration;

use openraft::raft::AppendEntriesRequest;
use tokio::time::Instant;

use super::types::{Entry, LogId, Types};

pub const GROUPING_TIME: Duration = Duration::from_millis(3);

type Request = AppendEntriesRequest<Types>;

/// One stream of appends to one follower.
#[derive(Default)]
pub struct Pacer {
    unanswered: usize,
    matched: Option<LogId>,
    committed: Option<LogId>,
    entries_sent_at: Option<Instant>,
    commit_sent_at: Option<Instant>,
}

impl Pacer {
    /// What to send for `append`, if anything. The answer to the next covers one that is left out.
    pub fn pace(&mut self, mut append: Request, now: Instant) -> Option<Request> {
        let is_recent = |at: Option<Instant>| at.is_some_and(|at| now < at + GROUPING_TIME);
        let last_entry = append.entries.last().map(|entry| entry.log_id);
        let more_will_commit = append.leader_commit < last_entry.or(append.prev_log_id);
        self.committed = append.leader_commit;
        if last_entry.is_some() {
            self.entries_sent_at = Some(now);
        } else if more_will_commit && is_recent(self.entries_sent_at) {
            return None;
        }
        if last_entry.is_some() && more_will_commit && is_recent(self.commit_sent_at) {
            append.leader_commit = None;
        } else {
            self.commit_sent_at = Some(now);
        }
        self.unanswered += 1;
        Some(append)
    }

    /// `matched` is the last entry that the follower has stored, unless it refused the append.
    pub fn note_answer(&mut self, matched: Option<LogId>) {
        self.unanswered = self.unanswered.saturating_sub(1);
        self.matched = matched;
    }

    pub fn awaits_answer(&self) -> bool {
        self.unanswered > 0
    }

    /// Whether the last commit was made without this follower.
    pub fn is_spare(&self) -> bool {
        self.matched.is_some() && self.committed > self.matched
    }
}

/// Takes out the entries that the follower has `applied`. True if that leaves nothing to send.
///
/// A new leader finds where each follower's log ends by a binary search, and each step is an append of
/// a few entries. This spares all but the last steps their round trips. It takes out only entries of
/// earlier leaders. A majority for those commits nothing, so no harm is done if `applied` is wrong.
pub fn skip_applied(append: &mut Request, applied: Option<u64>) -> bool {
    let leader = append.vote.leader_id;
    let is_held =
        |entry: &Entry| entry.log_id.leader_id != leader && Some(entry.log_id.index) <= applied;
    let held = append.entries.partition_point(is_held);
    let Some(last) = append.entries.drain(..held).next_back() else { return false };
    append.prev_log_id = Some(last.log_id);
    append.entries.is_empty()
}

#[cfg(test)]
mod tests {
    use openraft::EntryPayload;

    use openraft::impls::leader_id_adv::LeaderId;

    use super::*;
    use crate::group::raft::types::Vote;

    /// This leader's entries start at 10.
    fn id(index: u64) -> LogId {
        LogId::new(LeaderId { term: if index < 10 { 1 } else { 2 }, node_id: 1 }, index)
    }

    fn append(after: u64, through: u64, committed: u64) -> Request {
        let entry = |index| Entry { log_id: id(index), payload: EntryPayload::Blank };
        Request {
            vote: Vote { leader_id: id(10).leader_id, committed: true },
            prev_log_id: Some(id(after)),
            entries: (after + 1..=through).map(entry).collect(),
            leader_commit: Some(id(committed)),
        }
    }

    /// For each append: None if it is left out, or else the commit index that it carries.
    fn paced(gap: Duration, appends: Vec<Request>) -> Vec<Option<Option<u64>>> {
        let (mut pacer, mut now) = (Pacer::default(), Instant::now());
        let pace = |append| {
            now += gap;
            Some(pacer.pace(append, now)?.leader_commit.map(|it| it.index))
        };
        appends.into_iter().map(pace).collect()
    }

    fn burst() -> Vec<Request> {
        [(10, 11, 10), (11, 12, 10), (12, 12, 11), (12, 13, 11), (13, 13, 12), (13, 13, 13)]
            .map(|(after, through, committed)| append(after, through, committed))
            .into()
    }

    #[test]
    fn a_burst_carries_few_commits_and_ends_with_the_last() {
        assert_eq!(
            paced(GROUPING_TIME / 3, burst()),
            [Some(Some(10)), Some(None), None, Some(Some(11)), None, Some(Some(13))]
        );
    }

    #[test]
    fn appends_that_are_far_apart_go_as_they_are() {
        let commits = [10, 10, 11, 11, 12, 13].map(|index| Some(Some(index)));
        assert_eq!(paced(GROUPING_TIME, burst()), commits);
    }

    #[test]
    fn a_commit_is_sent_if_it_opens_the_stream_or_no_later_one_will_come() {
        let appends = vec![append(11, 11, 10), append(11, 12, 20), append(12, 20, 20)];
        assert_eq!(paced(Duration::ZERO, appends), [10, 20, 20].map(|index| Some(Some(index))));
    }

    #[test]
    fn a_follower_is_spare_only_while_commits_pass_it() {
        let (mut pacer, now) = (Pacer::default(), Instant::now());
        pacer.pace(append(10, 11, 10), now);
        assert!(pacer.awaits_answer() && !pacer.is_spare());
        pacer.note_answer(Some(id(11)));
        assert!(!pacer.awaits_answer());
        pacer.pace(append(11, 12, 11), now);
        assert!(!pacer.is_spare());
        pacer.pace(append(12, 13, 12), now);
        assert!(pacer.is_spare());
        pacer.note_answer(Some(id(12)));
        assert!(!pacer.is_spare());
    }

    #[test]
    fn only_applied_entries_of_earlier_leaders_are_skipped() {
        for ((after, through), applied, (prev, is_done)) in [
            ((2, 6), None, (2, false)),
            ((2, 6), Some(4), (4, false)),
            ((2, 6), Some(8), (6, true)),
            ((6, 12), Some(12), (9, false)),
            ((6, 6), Some(8), (6, false)),
        ] {
            let mut append = append(after, through, 0);
            assert_eq!(skip_applied(&mut append, applied), is_done);
            assert_eq!(append.prev_log_id, Some(id(prev)));
            assert!(append.entries.iter().map(|it| it.log_id.index).eq(prev + 1..=through));
        }
    }
}
