//! Every kind of request, by every kind of holder, at cores and at relays.
//!
//! Canaries lie outside each grant, and every byte that a holder is sent is searched for them.

mod attempts;
mod catalog;
mod filtered;
mod issuers;
mod later;
mod reads;
mod served;
mod shared;
mod stage;
mod table;
mod upkeep;
mod users;
mod withheld;
mod writes;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use foreshore::feed::FeedEvent;
use foreshore::{Error, ErrorKind, Event, Outcome, Position, Result, Scope, Start, Watch};
use foreshore_net::{Channel, Client};
use foreshore_protocol::{Context, Reply, Request, Topic};
use foreshore_tests::{WAIT_LIMIT, eventually};
use futures::StreamExt;
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use self::attempts::{Attempt, Cell, Proof};
use self::stage::{EntryPoint, Fixture, HOLDERS, Region, is_cleared};
use self::table::Row;
use crate::scene::find;

#[tokio::test(flavor = "multi_thread")]
async fn every_request_is_held_to_the_role_and_the_grant_of_its_sender() {
    let (stage, prepared) = (Fixture::set().await, RefCell::default());
    let (mut allowed, mut refused) = (Vec::new(), Vec::new());
    let mut numbers = 100..;
    for row in table::CHANGES.iter().chain(table::REQUESTS) {
        let shared = numbers.next().unwrap();
        for entry_point in EntryPoint::ALL {
            let marks = if entry_point.is_a_core() { row.at_a_core } else { row.at_a_relay };
            assert_eq!(marks.len(), HOLDERS.len(), "{}", row.label);
            for (holder, mark) in HOLDERS.chars().zip(marks.chars()).chain(row.of_users(marks)) {
                let cell = |number| Cell {
                    stage: &stage,
                    holder,
                    entry_point,
                    number,
                    prepared: &prepared,
                };
                match mark {
                    '-' => refused.push((row, cell(shared), ErrorKind::Denied)),
                    '.' => refused.push((row, cell(shared), ErrorKind::Invalid)),
                    '?' => refused.push((row, cell(shared), ErrorKind::NotFound)),
                    '~' => refused.push((row, cell(shared), ErrorKind::Unavailable)),
                    _ if mark == holder => allowed.push((row, cell(numbers.next().unwrap()))),
                    _ => panic!("{} has {mark} in the place of {holder}", row.label),
                }
            }
        }
    }
    let mut results = Results::default();
    // The core keeps its refusal of a queued call, in a commit that changes nothing else.
    let (kept, unkept): (Vec<_>, Vec<_>) =
        refused.iter().partition(|(row, ..)| row.label.starts_with("deliver_a_call"));
    // A standby asks the leader about a peer that it does not know, and gives up if the leader is flooded.
    let (revoked, current): (Vec<_>, Vec<_>) =
        unkept.into_iter().partition(|(_, cell, _)| "xX".contains(cell.holder));
    for cells in [revoked, current] {
        let moved = try_the_refused(&stage, &cells, &mut results).await;
        assert_eq!(moved.start, moved.end, "a refused request made a commit");
    }
    let moved = try_the_refused(&stage, &kept, &mut results).await;
    let since = Watch::new(Scope::all()).start(Start::After(moved.start)).finite();
    let events: Vec<_> = stage.cluster().admin.watch(since).await.unwrap().collect().await;
    assert!(events.iter().all(|it| matches!(it, Ok(Event::Progress(_)))), "{events:?}");
    for (row, cell) in &allowed {
        try_one_allowed(row, cell, &mut results).await;
    }
    println!("{} cells succeed, and {} are refused", allowed.len(), refused.len());
    assert!(results.faults.is_empty(), "{}", results.faults.join("\n"));
    let planted = BTreeSet::from_iter(Region::ALL.into_iter().flat_map(Region::canaries));
    assert_eq!(results.canaries_seen, planted, "a canary that nobody can see guards nothing");
}

/// All at once, between two looks at the core's position.
async fn try_the_refused(
    stage: &Fixture,
    cells: &[&(&Row, Cell<'_>, ErrorKind)],
    results: &mut Results,
) -> Range<Position> {
    let mut attempts = Vec::new();
    for (row, cell, _) in cells {
        attempts.push((row.attempt)(cell).await);
    }
    stage.settle().await;
    let before = quiet_head(stage).await;
    let sending = cells.iter().zip(&attempts).map(|((_, cell, _), attempt)| send(cell, attempt));
    let answers = join_all(sending).await;
    for (((row, cell, kind), attempt), answer) in cells.iter().zip(&attempts).zip(answers) {
        results.search(row, cell, attempt, &answer);
        if answer.refusal.as_ref().map(Error::kind) != Some(*kind) {
            results.note(row, cell, format!("should be {kind:?}, and is {:?}", answer.refusal));
        }
    }
    stage.settle().await;
    for entry_point in [EntryPoint::Relay, EntryPoint::OuterRelay] {
        let rejected = stage.ask(entry_point, Request::Outbox { rejected: true, after: 0 }).await;
        if rejected != Reply::Outbox(Vec::new().into()) {
            results.faults.push(format!("{entry_point:?} queued a refused request: {rejected:?}"));
        }
    }
    before..head(stage).await
}

async fn try_one_allowed<'a>(row: &Row, cell: &'a Cell<'a>, results: &mut Results) {
    let (stage, attempt) = (cell.stage, (row.attempt)(cell).await);
    let before = head(stage).await;
    let answer = send(cell, &attempt).await;
    results.search(row, cell, &attempt, &answer);
    if let Some(refusal) = answer.refusal {
        return results.note(row, cell, format!("is refused: {refusal:?}"));
    }
    let (entry_point, check, text) = match attempt.proof {
        Proof::Says(text) if text.is_empty() || answer.holds(&text) => return,
        Proof::Says(text) => return results.note(row, cell, format!("does not say {text:?}")),
        Proof::Commits(text) => {
            let since = Watch::new(Scope::all()).start(Start::After(before)).finite();
            (EntryPoint::Leader, Request::Watch(since.into()), text)
        }
        Proof::Then(entry_point, check, text) => (entry_point, *check, text),
    };
    eventually(&format!("{} takes effect", describe(row, cell)), async || {
        let answer = Answer::to(stage.line('o', entry_point), &check, Context::default()).await;
        (answer.refusal.is_none() && answer.holds(&text)).then_some(())
    })
    .await;
}

/// The core's position, once no sink is about to commit its cursor. A sink does that soon after the
/// cursor falls into the older half of the log.
async fn quiet_head(stage: &Fixture) -> Position {
    eventually("the sinks have saved their cursors", async || {
        let sinks = stage.cluster().admin.sinks().await.unwrap();
        let head = head(stage).await;
        sinks.iter().all(|sink| sink.position.seq >= head.seq / 2).then_some(head)
    })
    .await
}

async fn head(stage: &Fixture) -> Position {
    match stage.ask(EntryPoint::Leader, Request::Head { within: None }).await {
        Reply::Position(position) => position,
        other => panic!("{other:?}"),
    }
}

async fn send(cell: &Cell<'_>, attempt: &Attempt) -> Answer {
    let context = Context { via: attempt.via.clone(), ..Context::default() };
    Answer::to(cell.stage.line(cell.holder, cell.entry_point), &attempt.request, context).await
}

fn describe(row: &Row, cell: &Cell) -> String {
    format!("{} by {} at {:?}", row.label, cell.holder, cell.entry_point)
}

fn encoded(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(message).unwrap()
}

#[derive(Default)]
struct Results {
    faults: Vec<String>,
    /// By those who may see them.
    canaries_seen: BTreeSet<String>,
}

impl Results {
    fn note(&mut self, row: &Row, cell: &Cell, fault: String) {
        self.faults.push(format!("{} {fault}", describe(row, cell)));
    }

    /// An error may repeat what the request itself named.
    fn search(&mut self, row: &Row, cell: &Cell, attempt: &Attempt, answer: &Answer) {
        let sent = encoded(&attempt.request);
        for region in Region::ALL {
            let is_news = |it: &String| answer.holds(it) && find(&sent, it.as_bytes()).is_none();
            for canary in region.canaries().into_iter().filter(is_news) {
                if is_cleared(cell.holder, cell.entry_point, region) {
                    self.canaries_seen.insert(canary);
                } else {
                    self.note(row, cell, format!("leaks {canary}"));
                }
            }
        }
    }
}

/// All that a node sent back for one request.
#[derive(Default)]
struct Answer {
    bytes: Vec<u8>,
    refusal: Option<Error>,
}

impl Answer {
    async fn to(line: &Client, request: &Request, context: Context) -> Self {
        let mut answer = Self::default();
        answer.refusal = answer.gather(line, request.clone(), context).await.err();
        answer.bytes.extend(encoded(&answer.refusal));
        answer
    }

    fn holds(&self, text: &str) -> bool {
        find(&self.bytes, text.as_bytes()).is_some()
    }

    async fn gather(&mut self, line: &Client, request: Request, context: Context) -> Result<()> {
        if let Request::OpenChannel(topic) = request {
            return self.open_channel(line.open_channel(topic, WAIT_LIMIT).await?, topic).await;
        }
        if request.takes_over_its_stream() {
            let mut replies = line.subscribe(request, context, WAIT_LIMIT).await?;
            while let Some(reply) = replies.next().await? {
                self.bytes.extend(encoded(&reply));
                if matches!(reply, Reply::Feed(FeedEvent::CaughtUp { .. }) | Reply::Live(_)) {
                    break;
                }
            }
            return Ok(());
        }
        let reply = line.request(request, context, WAIT_LIMIT).await?;
        self.bytes.extend(encoded(&reply));
        match reply {
            Reply::Delivered(mut decisions) => decisions.remove(0).map(drop),
            Reply::Receipt(mut receipt) => match receipt.outcomes.remove(0) {
                Outcome::Rejected(cause) => Err(cause),
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    async fn open_channel(&mut self, mut talk: Channel, topic: Topic) -> Result<()> {
        #[derive(Serialize)]
        #[serde(rename_all = "snake_case")]
        enum Question {
            Describe { since: Position },
        }
        #[derive(Deserialize)]
        struct Description {
            cluster: String,
        }
        if topic == Topic::Raft {
            // A core that is willing to listen ends the stream without a word when this side does.
            talk.writer.finish();
            return talk.reader.next::<Result<()>>().await?.unwrap_or(Ok(()));
        }
        let Description { cluster } =
            talk.request(&Question::Describe { since: Position::ORIGIN }).await?;
        self.bytes.extend(cluster.bytes());
        Ok(())
    }
}
