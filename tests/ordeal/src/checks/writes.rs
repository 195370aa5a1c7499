//! What became of each write and queued call.

use std::collections::{BTreeMap, HashMap};

use super::{Verdict, log, state_at};
use crate::record::{Answer, CompetingWrite, Records, Sent, Space, Trace};

/// The commits that have its trace.
fn commits_of(records: &Records, sent: &Sent) -> Vec<u64> {
    let is_trace = |(id, value): &(String, Option<i64>)| match &sent.trace {
        Trace::Id(own) => own == id,
        Trace::Value(own) => Some(*own) == *value,
    };
    let commits = log(records, sent.space).iter().filter(|it| it.changes.iter().any(is_trace));
    commits.map(|commit| commit.position.seq).collect()
}

pub fn each_has_the_fate_that_it_was_promised(records: &Records) -> Verdict {
    for sent in &records.sent {
        let commits = commits_of(records, sent);
        let is_it = |(space, id): &&(Space, String)| {
            *space == sent.space && matches!(&sent.trace, Trace::Id(own) if own == id)
        };
        let rejections = records.rejected.iter().filter(is_it).count();
        let broken = match (sent.answer, commits.len() + rejections) {
            (_, 2..) => "G7: it was decided more than once",
            (Answer::Acknowledged, 0) => "G1: it was acknowledged, and is lost",
            (Answer::Refused | Answer::Failed, 1) => {
                "G2: its sender was told that it had no effect"
            }
            _ if sent.committed.is_some_and(|seq| commits != [seq]) => {
                "G1: it is not in the commit that its receipt names"
            }
            _ => continue,
        };
        return Err(format!(
            "{broken}: {sent:?}, in commits {commits:?}, rejected {rejections} times"
        ));
    }
    Ok(())
}

/// A handle waits for each answer, so its acknowledged writes commit in the order of sending.
pub fn an_outbox_keeps_its_order(records: &Records) -> Verdict {
    let mut last = HashMap::new();
    for sent in records.sent.iter().filter(|sent| sent.answer == Answer::Acknowledged) {
        if let Some(seq) = commits_of(records, sent).pop()
            && last.insert(&sent.handle, seq) > Some(seq)
        {
            return Err(format!("G1: {sent:?} has overtaken an earlier write, in commit {seq}"));
        }
    }
    Ok(())
}

pub fn the_merge_rule_picks_each_winner(records: &Records) -> Verdict {
    let mut contests = BTreeMap::<_, Vec<_>>::new();
    for sent in &records.sent {
        if let Some(rival) = &sent.rival {
            let has_arrived = !commits_of(records, sent).is_empty();
            contests.entry(&rival.id).or_default().extend(has_arrived.then_some(rival));
        }
    }
    // The later stamp, then a delete, then the greater bytes.
    let rank =
        |it: &&CompetingWrite| (it.stamp, it.value.is_none(), it.value.map(|it| it.to_string()));
    let state = state_at(log(records, Space::Notes), u64::MAX, None);
    for (id, rivals) in contests {
        let (winner, held) = (rivals.into_iter().max_by_key(rank), state.get(id).copied());
        if held != winner.and_then(|winner| winner.value) {
            return Err(format!("G3: {id} ends as {held:?}, and the winner is {winner:?}"));
        }
    }
    Ok(())
}
