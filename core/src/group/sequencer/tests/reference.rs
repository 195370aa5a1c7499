//! What a namespace should hold, worked out the slow and obvious way: it forgets nothing, sweeps
//! nothing, and shares no code with the engine.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{
    Condition, DeleteRange, ErrorKind, Expiry, Item, Mode, Op, Outcome, Put, Rule, Timestamp,
    Value, Version,
};

use super::strategies::KEYS;

#[derive(Clone, Debug)]
pub struct Reference {
    pub name: &'static str,
    pub mode: Mode,
    ttl: Option<Duration>,
    max_future: Duration,
    purge_after: Option<Duration>,
    /// The winning put or delete of each item. A delete is an item that expired at the dawn of time.
    winners: BTreeMap<(String, Bytes), Item>,
    ranges: Vec<(DeleteRange, Timestamp)>,
}

fn rank(item: &Item) -> impl Ord + use<> {
    let vector = item.vector.as_ref().map(|vector| vector.packed().clone());
    let expiry = item.expires_at.unwrap_or(Timestamp::MAX);
    (item.timestamp, Reverse(expiry), item.value.clone(), vector)
}

pub fn covers(range: &DeleteRange, id: &str, key: &[u8]) -> bool {
    range.id == id && range.from <= key && range.to.as_ref().is_none_or(|to| to > key)
}

impl Reference {
    pub fn new(name: &'static str, mode: Mode, rules: &[Rule]) -> Self {
        let (winners, ranges, max_future) = Default::default();
        let mut this =
            Self { name, mode, ttl: None, max_future, purge_after: None, winners, ranges };
        for rule in rules {
            match *rule {
                Rule::Ttl(ttl) => this.ttl = ttl,
                Rule::MaxFuture(ahead) => this.max_future = ahead,
                Rule::PurgeAfter(age) => this.purge_after = age,
                _ => panic!("the reference does not know that rule"),
            }
        }
        this
    }

    /// Whether the sweeper may in the end leave nothing but the visible items.
    pub fn forgets_deletes(&self) -> bool {
        self.mode == Mode::Serial || self.purge_after.is_some()
    }

    pub fn items(&self, now: Timestamp) -> Vec<Item> {
        self.winners.values().filter(|item| self.is_visible(item, now)).cloned().collect()
    }

    pub fn get(&self, id: &str, key: &Bytes, now: Timestamp) -> Option<&Item> {
        self.winners.get(&(id.into(), key.clone())).filter(|item| self.is_visible(item, now))
    }

    fn is_visible(&self, item: &Item, now: Timestamp) -> bool {
        item.expires_at.is_none_or(|end| end > now)
            && self.tombstone(&item.id, &item.key) < Some(item.timestamp)
    }

    fn tombstone(&self, id: &str, key: &[u8]) -> Option<Timestamp> {
        self.ranges.iter().filter(|(range, _)| covers(range, id, key)).map(|(_, at)| *at).max()
    }

    /// Why the operation cannot go ahead, if it cannot.
    pub fn refusal(&self, op: &Op, now: Timestamp) -> Option<ErrorKind> {
        let present = self.get(op.id(), op.key(), now).map(|item| item.version);
        let holds = op.condition().is_none_or(|condition| match condition {
            Condition::Absent => present.is_none(),
            Condition::Version(wanted) => present == Some(wanted),
        });
        let in_window = op.timestamp().is_none_or(|time| {
            time <= now + self.max_future && self.purge_after.is_none_or(|age| time >= now - age)
        });
        match self.mode {
            Mode::Serial => (!holds).then_some(ErrorKind::ConditionFailed),
            Mode::Timestamp => (!in_window).then_some(ErrorKind::Invalid),
        }
    }

    /// Whether the item stands as this very operation left it, or would have once expired. Such a
    /// repeat may be called applied however old it is.
    pub fn is_repeat(&self, op: &Op, now: Timestamp) -> bool {
        let winner = self.winners.get(&(op.id().into(), op.key().clone()));
        let new = op.timestamp().map(|time| self.item(op, time, Version::default()));
        let left = |item: &Item| match item.expires_at {
            Some(end) if end <= now => rank(&item.clone().without_content()),
            _ => rank(item),
        };
        !matches!(op, Op::DeleteRange(_))
            && winner.zip(new).is_some_and(|(winner, new)| left(winner) == left(&new))
    }

    /// Takes an accepted operation, stamped `time`, and says how it should have ended.
    pub fn apply(&mut self, op: &Op, time: Timestamp, version: Version) -> Outcome {
        if let Op::DeleteRange(range) = op {
            if self.mode == Mode::Serial {
                self.winners.retain(|(id, key), _| !covers(range, id, key));
                return Outcome::Applied(time);
            }
            let within = KEYS.into_iter().filter(|key| covers(range, &range.id, key));
            let least = within.map(|key| self.tombstone(&range.id, key)).min().flatten();
            self.ranges.push((range.clone(), time));
            return least
                .filter(|at| *at > time)
                .map_or(Outcome::Applied(time), Outcome::Superseded);
        }
        let (new, place) = (self.item(op, time, version), (op.id().into(), op.key().clone()));
        let (old, tombstone) = (self.winners.get(&place), self.tombstone(op.id(), op.key()));
        let order =
            old.filter(|_| self.mode == Mode::Timestamp).map(|old| rank(&new).cmp(&rank(old)));
        if tombstone >= Some(time) || order.is_some_and(|order| order.is_lt()) {
            return Outcome::Superseded(old.map(|old| old.timestamp).max(tombstone).unwrap());
        }
        if order.is_none_or(|order| order.is_gt()) {
            self.winners.insert(place, new);
        }
        Outcome::Applied(time)
    }

    fn item(&self, op: &Op, timestamp: Timestamp, version: Version) -> Item {
        let (id, key) = (op.id().into(), op.key().clone());
        let item = Item { id, key, timestamp, version, ..Item::default() };
        let Op::Put(Put { value: Value::Inline(value), vector, expiry, .. }) = op.clone() else {
            return Item { expires_at: Some(Timestamp::MIN), ..item };
        };
        let expires_at = match expiry {
            Some(Expiry::After(ttl)) => Some(timestamp + ttl),
            Some(Expiry::At(end)) => Some(end),
            Some(Expiry::Never) => None,
            None => self.ttl.map(|ttl| timestamp + ttl),
        };
        Item { value, vector, expires_at, ..item }
    }
}
