//! A batch of commits: an entry of the Raft log, a row of a commit log, a message of a feed.

use std::fmt::Debug;

use bytes::Bytes;
use foreshore_model::ErrorKind::Internal;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Batch;
use foreshore_model::feed::{Elided, FeedEvent, Members};
use foreshore_model::splice::Outline;
use foreshore_model::{Grant, Position, Scope, Scopes};
use foreshore_state::replication::{self, Message};
use foreshore_state::{Replica, Table, fields};

use crate::{Budget, Parser, accepted, samples};

pub const BATCHES: Parser = Parser { seeds, check };

/// An effect of three bytes is over a hundred in memory, in a list that grows by doubling.
pub const CODEC: Budget = Budget { fixed: 4 << 10, per_byte: 80 };

fn seeds() -> Vec<Vec<u8>> {
    samples::batches().iter().map(|batch| batch.to_bytes().into()).collect()
}

/// Holds anything in the model's codec to what all of it must do.
pub fn decoded<T: Decode + Encode + Debug + PartialEq>(input: &[u8]) -> Option<T> {
    let input = Bytes::copy_from_slice(input);
    let value = accepted(CODEC.hold(input.len(), || T::from_bytes(input.clone())), Internal)?;
    let again = value.to_bytes();
    assert!(again.len() <= input.len());
    assert_eq!(T::from_bytes(again).as_ref(), Ok(&value));
    assert!(T::from_bytes(input.slice(..input.len() - 1)).is_err(), "its end is not needed");
    assert!(T::from_bytes([&input[..], &[0]].concat().into()).is_err(), "its end is not noticed");
    Some(value)
}

fn check(input: &[u8]) -> bool {
    let Some(batch) = decoded::<Batch>(input) else { return false };
    apply(&batch);
    cut_to_a_scope(&batch, Bytes::copy_from_slice(input));
    true
}

fn apply(batch: &Batch) {
    let mut replica = Replica { position: batch.after, ..Replica::default() };
    let applied = accepted(replica.apply(batch, &mut Vec::new()), Internal);
    assert_eq!(replica.position, if applied.is_some() { batch.through } else { batch.after });
    assert!(applied.is_none() || !replica.extends(batch), "it could be applied twice");
}

/// However odd its keys, an edge is sent none but the catalog's and those stored in its scope.
fn cut_to_a_scope(batch: &Batch, encoded: Bytes) {
    let read = Scopes::from_iter([Scope::new("stock", "shop/")]);
    let mut cut = replication::granted(&Scopes::all().into(), &Grant { read, ..Grant::default() });
    cut.members = Members::everyone();
    let message = Message { edge: "edge", filter: &cut, copy: None, max_previous: 0 };
    let outline = Outline::new(vec![encoded], Position::ORIGIN).expect("it has been decoded");
    let effects = Vec::from_iter(outline.effects());
    let Some(Some(FeedEvent::Batch(sent) | FeedEvent::Elided(Elided { batch: sent, .. }))) =
        accepted(message.splice(&samples::view([]), &effects, batch), Internal)
    else {
        return;
    };
    let batch = Batch::from_bytes(sent).expect("what is spliced from a batch is a batch");
    for key in batch.effects().map(|effect| effect.key()) {
        let key = &fields::parse(key).map_or(key.clone(), |(_, item)| item);
        // The table, the namespace, four bytes of incarnation, the id.
        let is_in_scope = Table::SCOPED.iter().any(|table| table.holds(key))
            && key[1..].starts_with(b"stock\0")
            && key[11..].starts_with(b"shop/");
        assert!(is_in_scope || Table::Catalog.holds(key), "{key:?} is outside the grant");
    }
}
