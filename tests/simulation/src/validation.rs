//! Writes to a namespace that has a schema and a validator, and the leader's rehearsals of them.

use std::sync::Arc;

use foreshore_core::machines::{Log, Sequencer};
use foreshore_engine::validation::is_awaited;
use foreshore_model::admin::NewNamespace;
use foreshore_model::catalog::Member;
use foreshore_model::{Delete, DeleteRange, Mode, Op, Put, Result, Rule, Scope, Write};
use foreshore_state::{Reader, Snapshot};

use crate::consensus::SimulatedCore;
use crate::oracle::items_in;
use crate::rows::Rows;
use crate::sessions::lone_id;
use crate::setting::SHOPS;
use crate::world::World;

/// Timestamp mode. Each item has a whole number `n`, and no two have the same.
pub const SEATS: &str = "seats";
/// The validator's plugin.
pub const UNIQUE: &str = "unique";

pub fn seats() -> NewNamespace {
    let schema = r#"{"required":["n"],"properties":{"n":{"type":"integer"}}}"#;
    NewNamespace::new(SEATS)
        .mode(Mode::Timestamp)
        .rule(Rule::Schema(Some(schema.parse().unwrap())))
        .rule(Rule::Validator(Some(UNIQUE.into())))
}

/// There are few numbers, so that writes often want the same.
pub fn some_write(world: &World) -> Write {
    let rng = &world.rng;
    let op = |_| -> Op {
        let (id, key) = (format!("{}0", rng.pick(&SHOPS)), rng.pick(&["", "k", "l", "m"]));
        match rng.below(8) {
            0 => Put::new(SEATS, id, r#"{"n":"one"}"#).key(key).into(),
            1 => Delete::new(SEATS, id).key(key).into(),
            2 | 3 => DeleteRange::record(SEATS, id).into(),
            _ => Put::new(SEATS, id, format!(r#"{{"n":{}}}"#, rng.below(2))).key(key).into(),
        }
    };
    let ops = Vec::from_iter((0..rng.pick(&[1, 1, 2])).map(op));
    Write { ops, request: Some(lone_id(world)), ..Write::new() }
}

/// Every state fits the schema, and has what the validator read still true.
pub fn check_seats(reader: &Reader<impl Snapshot>) {
    if reader.catalog.find_namespace(SEATS).is_none() {
        return;
    }
    let mut taken = Vec::new();
    for item in items_in(reader, &Scope::new(SEATS, "")) {
        let (value, at) = (item.json::<serde_json::Value>().unwrap(), reader.position);
        let n = value["n"].as_i64();
        assert!(n.is_some(), "G2: at {at}, {value} has got past the schema");
        assert!(!taken.contains(&n), "G2: at {at}, a validator has let two items be {value}");
        taken.push(n);
    }
}

impl SimulatedCore {
    /// As [`Self::sequence`], for work that evaluates `write`, which may await validation. `author` is
    /// an error if the work will refuse it.
    pub async fn sequence_write<T: Send + 'static>(
        &self,
        (author, write, nonce): (Result<Arc<Member>>, &Write, Option<u64>),
        work: impl Fn(&mut Sequencer<Rows>) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let (world, mut validation) = (&self.world, None);
        // The author's grant may have changed, and then the sender has to try again.
        for attempt in 0..5 {
            let (work, verdicts) = (work.clone(), validation.take());
            match self.sequence(move |it| it.validated(verdicts.as_ref(), work)).await {
                Err(error) if is_awaited(&error) => {}
                decided => return decided,
            }
            let Ok(author) = &author else { break };
            if attempt > 0 {
                world.note("validation conflicted", attempt);
            }
            let by = (author.clone(), world.core_clock(self.voter));
            let rehearsed = world
                .components
                .plugins
                .validate(self.view(), by, |txn| txn.apply_as(author, write, nonce).map(drop))?;
            if rehearsed.verdicts.by_digest.values().any(Result::is_err) {
                world.note("validation refused", rehearsed.position);
            }
            validation = Some(rehearsed);
            world.pause(0..200).await;
        }
        Err(foreshore_engine::validation::awaited())
    }
}
