//! The memory of a node's live queries, and each member's share of it.
//!
//! A fixed share would be too small for a member that is alone, or too large among many. So it is a
//! *dynamic threshold*: a member may hold a multiple of what is still free. However much one takes,
//! some is left, and those that hold the most are the first to be refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use foreshore_model::{Error, LiveUpdate, Result};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

/// All of a node's live queries may hold this much, however small its memory budget.
const LEAST_BUDGET: usize = 32 << 20;
/// A member may hold this many times what is free.
const SHARE_OF_FREE: usize = 3;
/// The same for the node's own application, which is most often the only one.
const OWN_SHARE_OF_FREE: usize = 15;
/// A quarter of the budget is kept for reservations up to this size. Otherwise a few members' large
/// queries, whose readers may have stopped, could make all the others fail.
const SMALL_QUERY: usize = 256 << 10;

pub(super) struct LiveBudget {
    usage: Mutex<Usage>,
    max: usize,
}

#[derive(Default)]
struct Usage {
    total: usize,
    /// Only those that hold some.
    by_member: BTreeMap<Option<Arc<str>>, usize>,
}

impl LiveBudget {
    pub fn new(bytes: u64) -> Arc<Self> {
        let max = bytes.try_into().unwrap_or(usize::MAX).max(LEAST_BUDGET);
        Arc::new(Self { usage: Mutex::default(), max })
    }

    /// An empty reservation in the share of a member or a user, or with None, of the node itself.
    pub fn reserve_for(self: &Arc<Self>, member: Option<&str>) -> Reservation {
        Reservation { budget: self.clone(), member: member.map(Arc::from), bytes: 0 }
    }
}

/// A part of the budget, which is given back when this is dropped.
pub(super) struct Reservation {
    budget: Arc<LiveBudget>,
    member: Option<Arc<str>>,
    bytes: usize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Only growth can be refused, and then nothing changes.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let (mut usage, max) = (self.budget.usage.lock(), self.budget.max);
        let total = usage.total - self.bytes + bytes;
        let held = usage.by_member.get(&self.member).copied().unwrap_or(0) - self.bytes + bytes;
        if bytes > self.bytes {
            let share = if self.member.is_some() { SHARE_OF_FREE } else { OWN_SHARE_OF_FREE };
            if held > max.saturating_sub(total).saturating_mul(share) {
                return Err(refusal("this caller's live queries"));
            }
            if bytes > SMALL_QUERY && total > max / 4 * 3 {
                return Err(refusal("the node's large live queries"));
            }
        }
        (usage.total, self.bytes) = (total, bytes);
        if held == 0 {
            usage.by_member.remove(&self.member);
        } else {
            usage.by_member.insert(self.member.clone(), held);
        }
        Ok(())
    }

    /// Joins a query's updates into a stream, and holds room for each until the next is asked for.
    /// That is how long its frame waits for a reader that has stalled.
    pub fn hold_each(
        mut self,
        first: LiveUpdate,
        later: BoxStream<'static, Result<LiveUpdate>>,
    ) -> Result<BoxStream<'static, Result<LiveUpdate>>> {
        self.resize(first.weight())?;
        let later = stream::try_unfold((self, later), next_held);
        Ok(stream::iter([Ok(first)]).chain(later).boxed())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0).ok();
    }
}

type Holding = (Reservation, BoxStream<'static, Result<LiveUpdate>>);

async fn next_held((mut unsent, mut updates): Holding) -> Result<Option<(LiveUpdate, Holding)>> {
    unsent.resize(0)?;
    let Some(update) = updates.try_next().await? else { return Ok(None) };
    unsent.resize(update.weight())?;
    Ok(Some((update, (unsent, updates))))
}

fn refusal(whose: &str) -> Error {
    Error::unavailable(format!(
        "{whose} hold all the memory that they may; \
         close some, lower their limits, or raise the node's memory budget"
    ))
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Item, LiveChange, Position};
    use futures::FutureExt;

    use super::*;

    /// As many reservations of this size as the member is given.
    fn fill(budget: &Arc<LiveBudget>, member: &str, bytes: usize) -> Vec<Reservation> {
        let reserve = || {
            let mut reservation = budget.reserve_for(Some(member));
            reservation.resize(bytes).ok().map(|()| reservation)
        };
        std::iter::from_fn(reserve).collect()
    }

    #[test]
    fn each_member_gets_three_quarters_of_what_the_others_have_left() {
        let budget = LiveBudget::new(0);
        let mut held = ["ann", "bob", "idp:cy"].map(|member| fill(&budget, member, 16 << 10));
        assert_eq!(held.each_ref().map(Vec::len), [1_536, 384, 96]);

        // One that is over its share may shrink, and may not grow again.
        held[0][0].resize(1).unwrap();
        assert!(held[0][0].resize(2).unwrap_err().message().contains("this caller's"));
        assert_eq!(held[0][0].bytes(), 1);

        drop(held);
        let usage = budget.usage.lock();
        assert_eq!((usage.total, usage.by_member.len()), (0, 0));
    }

    #[test]
    fn the_nodes_own_application_gets_nearly_all() {
        let budget = LiveBudget::new(0);
        let reserve = || {
            let mut reservation = budget.reserve_for(None);
            reservation.resize(32 << 10).ok().map(|()| reservation)
        };
        let own = Vec::from_iter(std::iter::from_fn(reserve));
        assert_eq!((own.len(), fill(&budget, "ann", 32 << 10).len()), (960, 48));
    }

    #[test]
    fn large_queries_leave_room_for_small_ones() {
        let budget = LiveBudget::new(0);
        let large = ["ann", "bob"].map(|member| fill(&budget, member, 1 << 20));
        assert_eq!(large.each_ref().map(Vec::len), [24, 0]);
        assert_eq!(fill(&budget, "bob", SMALL_QUERY).len(), 24);
    }

    #[test]
    fn an_update_counts_until_the_next_is_asked_for_and_one_that_does_not_fit_is_an_error() {
        let update = |bytes: usize| {
            let item = Item { value: vec![0; bytes].into(), ..Item::default() };
            let changes = vec![LiveChange::Insert { index: 0, item }];
            LiveUpdate { position: Position::ORIGIN, changes }
        };
        let budget = LiveBudget::new(0);
        let used = || budget.usage.lock().total;
        let open = |first: usize, second: usize| {
            let later = stream::iter([Ok(update(second))]).chain(stream::pending());
            budget.reserve_for(Some("ann")).hold_each(update(first), later.boxed())
        };

        let mut updates = open(5_000, 300).unwrap();
        for bytes in [5_000, 300] {
            assert_eq!(updates.try_next().now_or_never(), Some(Ok(Some(update(bytes)))));
            assert!((bytes..bytes + 200).contains(&used()), "{} for {bytes}", used());
        }
        assert!(updates.next().now_or_never().is_none());
        assert_eq!(used(), 0);

        assert!(open(LEAST_BUDGET, 1).is_err());
        let outcomes = open(1, LEAST_BUDGET).unwrap().map(|it| it.is_ok()).collect::<Vec<_>>();
        assert_eq!((outcomes.now_or_never(), used()), (Some(vec![true, false]), 0));
    }
}
