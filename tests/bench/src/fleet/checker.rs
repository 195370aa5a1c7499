//! What a light follower has in place of a replica. It checks each event of its feed, and keeps only
//! its position and the tallies of its items.

use std::time::Instant;

use foreshore::codec::{Decode, borrow_pairs};
use foreshore::commit::Batch;
use foreshore::feed::{CopyPlan, Elided, FeedEvent, Follow, Members, ReplicationFilter};
use foreshore::merge::{Cell, Content};
use foreshore::{Bytes, Error, Position, Result, Scopes, Value};
use foreshore_state::keys::Scoped;
use foreshore_state::{Entry, Table, fields};

use super::writer::{NS, Tally, due_time};

#[derive(Debug, Default)]
pub struct Checker {
    /// A member's name, or a user's subject.
    pub name: String,
    group: &'static str,
    pub own: Tally,
    pub shared: Tally,
    /// None until its first copy is complete.
    pub held: Option<ReplicationFilter>,
    /// The encoded size of the last batch that had a commit.
    pub batch_bytes: usize,
    position: Position,
    copy: Option<CopyPlan>,
}

fn require(is_true: bool, fault: impl FnOnce() -> String) -> Result<()> {
    if is_true { Ok(()) } else { Err(Error::internal(fault())) }
}

impl Checker {
    pub fn new(name: String, group: &'static str) -> Self {
        Self { name, group, ..Self::default() }
    }

    /// Asks for a feed that carries on from here, as an edge that serves nobody does.
    pub fn follow(&self) -> Follow {
        Follow {
            wanted: Scopes::all(),
            held: self.held.clone().map(|held| (self.position, held)),
            copying: self.copy.clone().map(|plan| (self.position, plan)),
            members: Members::none(),
            ..Follow::default()
        }
    }

    /// Fails with whatever is wrong with the event. `arrived` is told when each timed item was due.
    pub fn take(&mut self, event: FeedEvent, arrived: impl FnMut(Instant)) -> Result<()> {
        match event {
            FeedEvent::Batch(batch) | FeedEvent::Elided(Elided { batch, .. }) => {
                self.take_batch(batch, arrived)
            }
            FeedEvent::Copy { position, plan, forked, .. } => {
                require(!forked, || "it was told that the core has lost history".into())?;
                self.begin_copy(position, *plan)
            }
            FeedEvent::Chunk { position, rows, until, .. } => {
                self.take_chunk(position, &rows, until)
            }
            FeedEvent::CaughtUp { .. } => Ok(()),
        }
    }

    fn take_batch(&mut self, encoded: Bytes, mut arrived: impl FnMut(Instant)) -> Result<()> {
        let (bytes, batch) = (encoded.len(), Batch::from_bytes(encoded)?);
        let Batch { after, through, .. } = batch;
        require(batch.extends(self.position), || {
            format!("at {}, it was sent a batch from {after} to {through}", self.position)
        })?;
        let mut last = after;
        for commit in &batch.commits {
            require(last.seq < commit.position.seq && commit.position.seq <= through.seq, || {
                format!("commit {} followed {last} in a batch up to {through}", commit.position)
            })?;
            (last, self.batch_bytes) = (commit.position, bytes);
            for effect in &commit.effects {
                let Some((key, Some(row))) = effect.write() else {
                    return Err(Error::internal(format!("it was sent the removal {effect:?}")));
                };
                if let Some(due) = self.take_row(key, row.clone())? {
                    arrived(due);
                }
            }
        }
        self.position = through;
        Ok(())
    }

    fn begin_copy(&mut self, position: Position, plan: CopyPlan) -> Result<()> {
        match &self.held {
            // The log keeps all that a benchmark writes, so no item has to be sent twice.
            Some(held) => require(
                position == self.position && plan.kept.as_ref() == Some(&held.scopes),
                || format!("at {}, it was sent a copy at {position}: {plan:?}", self.position),
            )?,
            None => {
                self.position = position;
                (self.own, self.shared) = Default::default();
            }
        }
        self.copy = Some(plan);
        Ok(())
    }

    fn take_chunk(&mut self, position: Position, rows: &Bytes, until: Option<Bytes>) -> Result<()> {
        let plan = self.copy.take().ok_or_else(|| Error::internal("a chunk came with no copy"))?;
        require(position == self.position, || {
            format!("at {}, it was sent a chunk read at {position}", self.position)
        })?;
        for (key, row) in borrow_pairs(rows)? {
            self.take_row(key, rows.slice_ref(row))?;
        }
        match until {
            Some(cursor) => self.copy = Some(CopyPlan { cursor, ..plan }),
            None => self.held = Some(plan.target),
        }
        Ok(())
    }

    /// For a timed item, gives when it was due.
    fn take_row(&mut self, key: &[u8], row: Bytes) -> Result<Option<Instant>> {
        let foreign = || Error::internal(format!("it was sent the row {}", key.escape_ascii()));
        let is_own = |name: &str| name.rsplit(':').next() == Some(self.name.as_str());
        if let Some((_, item)) = fields::parse(key) {
            let id = Scoped::parse(&item)?.id;
            let is_held = id.split_once('/').is_some_and(|(it, _)| is_own(it) || it == self.group);
            return if is_held { Ok(None) } else { Err(foreign()) };
        } else if !Table::Item.holds(key) {
            return match Entry::parse(key) {
                Some(Entry::Cluster | Entry::Epoch(_) | Entry::Namespace(NS)) => Ok(None),
                Some(Entry::Member(name)) if is_own(name) => Ok(None),
                _ => Err(foreign()),
            };
        }
        let id = Scoped::parse(key)?.id;
        let tally = match id.split_once('/') {
            Some((owner, _)) if owner == self.name => &mut self.own,
            Some((owner, _)) if owner == self.group => &mut self.shared,
            _ => return Err(foreign()),
        };
        let Some(Content { value: Value::Inline(value), .. }) = Cell::from_bytes(row)?.content
        else {
            return Err(Error::internal(format!("item {id} came without its value")));
        };
        tally.add(&id, &value);
        Ok(due_time(&value))
    }
}

#[cfg(test)]
mod tests {
    use foreshore::codec::Encode;
    use foreshore::commit::{Commit, Effect};
    use foreshore::{Format, Mode, Namespace, Priority, Timestamp, Version};
    use foreshore_state::keys;

    use super::*;

    fn item(id: &str) -> Bytes {
        keys::item(&Namespace::new(NS, Mode::Serial, Format::Bytes, 1), id, b"")
    }

    /// One commit, which follows `after` and sets `key`.
    fn batch(after: u64, key: Bytes) -> FeedEvent {
        let (at, time) = (|seq| Position { seq, ..Position::ORIGIN }, Timestamp::MIN);
        let content = Some(Content { value: Value::Inline("tea".into()), vector: None });
        let row = Some(Cell { content, ..Cell::deleted(time, Version::default()) }.to_bytes());
        let mut batch = Batch::starting(at(after), time);
        batch.push(Commit {
            position: at(after + 1),
            time,
            author: "writer".into(),
            priority: Priority::Foreground,
            effects: vec![Effect::Item { key, row, previous: None }],
        });
        FeedEvent::Batch(batch.to_bytes())
    }

    #[test]
    fn a_follower_takes_what_is_its_own_and_notices_anything_else() {
        let mut checker = Checker::new("shop-1".into(), "shop");
        let own = [item("shop-1/0"), item("shop/1"), Entry::Member("shop-1").key()];
        for (after, key) in (0..).zip(own) {
            checker.take(batch(after, key), drop).unwrap();
        }
        assert_eq!([checker.own.items, checker.shared.items], [1, 1]);
        assert_ne!(checker.own, checker.shared);

        for (after, key, fault) in [
            (2, item("shop-1/2"), "a batch from"),
            (4, item("shop-1/2"), "a batch from"),
            (3, item("shop-12/2"), "shop-12/2"),
            (3, Entry::Member("shop-2").key(), "member/shop-2"),
        ] {
            let error = checker.take(batch(after, key), drop).unwrap_err();
            assert!(error.message().contains(fault), "{error}");
        }
    }
}
