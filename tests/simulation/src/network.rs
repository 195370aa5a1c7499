//! Requests that are lost, late or repeated, and hosts that cannot hear each other.

use std::collections::BTreeSet;
use std::rc::Rc;

use foreshore_model::{Error, Result};
use tokio::sync::mpsc;

use crate::scheduler::Host;
use crate::world::World;

const TIMEOUT_MILLIS: u64 = 700;

#[derive(Default)]
pub struct Network {
    /// The lesser host first.
    cuts: BTreeSet<(Host, Host)>,
    /// The chance that a message is lost, and as well that it is repeated, or very late.
    pub mischief: f64,
}

impl Network {
    pub fn cut(&mut self, a: Host, b: Host) {
        self.cuts.insert((a.min(b), a.max(b)));
    }

    pub fn mend(&mut self) {
        self.cuts.clear();
    }

    pub fn joins(&self, a: Host, b: Host) -> bool {
        !self.cuts.contains(&(a.min(b), a.max(b)))
    }
}

impl World {
    fn is_mischievous(&self, kind: &'static str) -> bool {
        let strikes = self.rng.chance(self.network.borrow().mischief);
        if strikes {
            self.note(kind, "");
        }
        strikes
    }

    /// Takes one message's time. False if it never arrives.
    pub async fn carry(&self, from: Host, to: Host) -> bool {
        self.pause(if self.is_mischievous("message delayed") { 100..2500 } else { 0..8 }).await;
        self.network.borrow().joins(from, to)
            && self.is_up(to)
            && !self.is_mischievous("message lost")
    }

    /// As [`World::carry`], on a stream, which repairs most losses.
    pub async fn carry_on_stream(&self, from: Host, to: Host) -> bool {
        self.carry(from, to).await || self.carry(from, to).await
    }

    /// Has `to` run `answer`, none or more times.
    pub async fn ask<T: 'static>(
        self: &Rc<Self>,
        (from, to): (Host, Host),
        answer: impl AsyncFnOnce(Rc<Self>) -> Result<T> + Clone + 'static,
    ) -> Result<T> {
        let (reply, mut replies) = mpsc::unbounded_channel();
        for _ in 0..=usize::from(self.is_mischievous("message repeated")) {
            let (answer, reply) = (answer.clone(), reply.clone());
            let serve = async move |world: Rc<Self>| {
                let answer = answer(world.clone()).await;
                world.spawn(Host::Outside, async move |world| {
                    if world.carry(to, from).await {
                        reply.send(answer).ok();
                    }
                });
            };
            self.spawn(Host::Outside, async move |world| {
                if world.carry(from, to).await {
                    world.spawn(to, serve);
                }
            });
        }
        let answer = self.within(TIMEOUT_MILLIS, replies.recv()).await.flatten();
        answer.unwrap_or_else(|| Err(Error::outcome_unknown("no reply")))
    }
}
