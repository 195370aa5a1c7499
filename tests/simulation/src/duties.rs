//! The leader's background duties, on the core's own code: delayed tasks, and a sink.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_core::machines::{
    Backlog, Endpoint, Leader, Log, Sequencer, WebhookMessage, due_call, fire_writes, run_sink,
};
use foreshore_engine::delayed::List;
use foreshore_engine::sink::{Failure, FailureKind};
use foreshore_model::{ErrorKind, Position, Result, Timestamp};
use foreshore_server::{Dispatcher, Lane};
use foreshore_state::View;

use crate::consensus::SimulatedCore;
use crate::rows::Rows;
use crate::setting::SINK;

/// The cause of a post that the endpoint never answered.
pub const OUTAGE: &str = "post unanswered";

impl Leader for SimulatedCore {
    type Snapshot = Rows;

    fn latest(&self) -> Arc<View<Rows>> {
        self.view()
    }

    fn dispatcher(&self) -> Arc<Dispatcher<Rows>> {
        self.process(|process| process.feeds.dispatcher.clone())
    }

    fn clock(&self) -> Timestamp {
        self.world.core_clock(self.voter)
    }

    async fn commit<T: Send + 'static>(
        &self,
        _: Lane,
        work: impl FnOnce(&mut Sequencer<Rows>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.sequence(work).await
    }

    /// Slowly, so that what it has read is often stale by the time that it is used.
    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(Arc<View<Rows>>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let found = work(self.view());
        self.world.pause(0..60).await;
        found
    }

    async fn pause(&self, duration: Duration) {
        self.world.scheduler.sleep(duration.min(Duration::from_secs(1))).await;
    }

    async fn await_commit(&self, _: Position, _: Duration) {
        self.world.pause(50..400).await;
    }
}

fn tolerate<T>(outcome: Result<T>) {
    if let Err(error) = outcome {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
    }
}

pub async fn keep_firing(seat: SimulatedCore) {
    let mut from = Bytes::new();
    loop {
        seat.world.pause(50..400).await;
        if seat.world.believes_it_leads(seat.voter) {
            tolerate(fire_writes(&seat, &mut from, &Backlog::default()).await);
            tolerate(fire_calls(&seat).await);
        } else {
            from = Bytes::new();
        }
    }
}

/// It offers the first few whether or not they are due, which is for the sequencer to say.
async fn fire_calls(seat: &SimulatedCore) -> Result<()> {
    let slots: Result<Vec<_>> = List::Calls.slots(&seat.view(), Bytes::new()).take(3).collect();
    for slot in slots? {
        if let Some(asked) = due_call(seat, slot).await? {
            seat.world.note("delayed call run", seat.decide(asked).await?.is_ok());
        }
    }
    Ok(())
}

impl Endpoint for SimulatedCore {
    async fn post(&self, letter: &WebhookMessage) -> Result<(), Failure> {
        let world = &self.world;
        let happens = |chance| !world.is_winding_down.get() && world.rng.chance(chance);
        world.pause(1..100).await;
        for (chance, kind, cause) in [
            (0.2, FailureKind::Unavailable, OUTAGE),
            (0.1, FailureKind::Refused, "post refused"),
            (0.1, FailureKind::TooLarge, "post too large"),
            (0.01, FailureKind::Gone, "endpoint gone"),
        ] {
            if happens(chance) {
                world.note(cause, &letter.id);
                return Err(Failure::new(kind, cause));
            }
        }
        world.oracle.lock().receive(&letter.body);
        world.note("post received", &letter.id);
        if happens(0.3) { Err(Failure::new(FailureKind::Unavailable, OUTAGE)) } else { Ok(()) }
    }

    fn report(&self, _: Option<&str>) {}
}

pub async fn keep_posting(seat: SimulatedCore) {
    let current = || {
        seat.view()
            .catalog()
            .sinks
            .get(SINK)
            .cloned()
            .filter(|_| seat.world.believes_it_leads(seat.voter))
    };
    loop {
        seat.world.pause(100..300).await;
        let Some(sink) = current() else { continue };
        let outdated = async {
            while current().as_ref() == Some(&sink) {
                seat.world.pause(100..300).await;
            }
        };
        tokio::select! {
            biased;
            () = outdated => {}
            stopped = run_sink(&seat, &seat, &sink) => tolerate(stopped),
        }
    }
}
