//! Feeding an edge from a core or the relay, down a stream that keeps its order and may break.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;

use foreshore_model::feed::{FeedEvent, Follow};
use foreshore_model::{Error, ErrorKind, Result, Role, Timestamp};
use foreshore_server::{Cursor, FeedLimits, FeedSubscription, LogRangeCache, has_forked};
use foreshore_state::{Snapshot, View};
use tokio::sync::{mpsc, watch};

use crate::consensus::SimulatedCore;
use crate::edges::Edge;
use crate::scheduler::Host;
use crate::setting::{RELAY, identity, member};
use crate::world::World;

struct Feed {
    world: Rc<World>,
    from: Host,
    to: Host,
    /// Of the edge.
    name: String,
    stream: mpsc::Sender<Result<FeedEvent>>,
}

pub async fn open(
    world: &Rc<World>,
    (edge, from): (&Edge, Host),
    follow: Follow,
) -> Result<mpsc::Receiver<Result<FeedEvent>>> {
    if !world.carry(edge.host(), from).await {
        return Err(Error::unavailable("no answer"));
    }
    let (stream, events) = mpsc::channel(4);
    let (to, name) = (edge.host(), edge.member.name.clone());
    let feed = Feed { world: world.clone(), from, to, name, stream };
    world.spawn(from, async move |world| {
        let Err(end) = match from {
            Host::Core(voter) => {
                let (views, log_ranges) = SimulatedCore { world, voter }
                    .process(|process| (process.views.subscribe(), process.log_ranges.clone()));
                feed.run(views, &log_ranges, follow).await
            }
            _ => {
                let relay = world.edge(0);
                let views = relay.writer().expect("it is up").views.clone();
                let (name, members) = (&feed.name, &follow.members);
                relay.served.borrow_mut().add_follower(name, members, views.borrow().catalog());
                feed.run(views, &relay.log_ranges, follow).await
            }
        };
        assert_ne!(end.kind(), ErrorKind::Internal, "{end}");
        feed.stream.send(Err(end)).await.ok();
    });
    Ok(events)
}

impl Feed {
    async fn run<S: Snapshot>(
        &self,
        mut views: watch::Receiver<Arc<View<S>>>,
        log_ranges: &LogRangeCache,
        follow: Follow,
    ) -> Result<Infallible> {
        let (world, rng) = (&self.world, &self.world.rng);
        let own = match self.from {
            Host::Core(_) => member("core", Role::Core),
            _ => member(RELAY, Role::Edge),
        };
        let mut subscription =
            FeedSubscription::new(own, identity(&self.name, Role::Edge), &follow)?;
        let filter = subscription.filter(&views.borrow())?;
        let head = |within| world.ask_core(self.from, async move |seat| seat.head(within).await);
        let reaches = |position| {
            let mut views = views.clone();
            async move {
                let reached = views.wait_for(|view| view.replica.has_reached(position));
                world.within(1_000, reached).await.is_some()
            }
        };
        let unknown = follow.held.as_ref().map(|(position, _)| *position);
        let unknown = unknown.filter(|position| !views.borrow().replica.has_reached(*position));
        let forked = match unknown {
            Some(position) => has_forked(position, head, reaches).await?,
            None => false,
        };
        let message_bytes = rng.pick(&[200, 1 << 10, 1 << 20]);
        // An edge of an earlier release is sent every previous row.
        let limits = FeedLimits { message_bytes, max_previous: rng.pick(&[0, 0, 40, usize::MAX]) };
        // A copy that is under way ends with the members that it began with.
        let resumed = follow.copying.iter().map(|(_, plan)| plan.target.members.clone());
        let asked = Vec::from_iter(resumed.chain([follow.members.with(&self.name)]));
        let mut cursor = Cursor::new(&self.name, follow, filter, forked, &views.borrow(), limits);
        loop {
            let (as_of, view) = (self.fresh_as_of(), views.borrow_and_update().clone());
            if !subscription.is_current(&view) {
                cursor.retarget(subscription.filter(&view)?, &view);
            }
            let mut events = cursor.read_log(&view, log_ranges, |_| 0)?;
            let caught_up = cursor.position() == view.position();
            if caught_up && cursor.is_copying() {
                events.extend(cursor.read_chunk(&view)?);
            } else if caught_up && rng.chance(0.5) {
                events.extend(cursor.mark().into_iter().chain([FeedEvent::CaughtUp { as_of }]));
            }
            world.oracle.lock().check_may_read((&self.name, &asked), view.position(), &events);
            drop(view);
            self.send(events).await?;
            if cursor.is_copying() || !caught_up {
                world.pause(0..40).await;
            } else {
                world.within(200, views.changed()).await;
            }
        }
    }

    fn fresh_as_of(&self) -> Option<Timestamp> {
        match self.from {
            Host::Core(voter) => Some(self.world.core_clock(voter)),
            _ => self.world.edge(0).writer()?.status.borrow().fresh_as_of,
        }
    }

    async fn send(&self, events: Vec<FeedEvent>) -> Result<()> {
        for event in events {
            if let FeedEvent::Elided(elided) = &event {
                self.world.note("previous rows elided", elided.effects.len());
            }
            // A stream repairs most losses.
            let arrives = self.world.carry(self.from, self.to).await
                || self.world.carry(self.from, self.to).await;
            if !arrives || self.stream.send(Ok(event)).await.is_err() {
                return Err(Error::unavailable("the feed broke"));
            }
        }
        Ok(())
    }
}
