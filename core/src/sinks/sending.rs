//! One sink's work: send, wait, try again, and note how far it has come.
//!
//! The cursor is committed after what it covers has been delivered or kept, so a new leader may
//! repeat messages, and never skips one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::Txn;
use foreshore_engine::sink::{Progress, dead_letters};
use foreshore_model::commit::Effect;
use foreshore_model::{Position, Priority, Result, Sink, Timestamp};
use foreshore_serve::Lane;
use foreshore_state::Table;

use super::letters::{self, Letter};
use crate::leader::Leader;
use crate::sequencer::{Rows, SYSTEM};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Lets changes gather, so that a busy scope costs a message for many commits.
const LINGER: Duration = Duration::from_millis(10);

/// While a sink is behind, its cursor is committed this often.
const BUSY_NOTES: Duration = Duration::from_secs(1);
/// That of a quiet scope must keep within the log too, without each note being news for the next.
const QUIET_COMMITS: u64 = 256;
const QUIET_NOTES: Duration = Duration::from_hours(1);

pub trait Endpoint {
    /// Fails with the reason, for people.
    fn post(&self, letter: &Letter) -> impl Future<Output = Result<(), String>>;
}

struct Sending<'a, L, E> {
    leader: &'a L,
    endpoint: &'a E,
    sink: &'a Arc<Sink>,
}

/// Goes on until the sink is dropped, or this core cannot commit.
pub async fn keep_sending<L: Leader, E: Endpoint>(
    leader: &L,
    endpoint: &E,
    sink: &Arc<Sink>,
) -> Result<Infallible> {
    let sending = Sending { leader, endpoint, sink };
    // Through the sequencer, since a new leader's view may be behind.
    let progress = sending.update(|_, progress| Ok(progress.clone())).await?;
    if progress.replayed < sink.replays {
        sending.replay().await?;
    }
    let (mut position, mut noted) = (progress.position, (progress.position, leader.clock()));
    let mut has_sent = false;
    let mut owed = progress.owes_gap.then(|| letters::gap(sink, position, position));
    loop {
        let own = sink.clone();
        let mail = match owed.take() {
            Some(gap) => gap,
            None => leader.read(move |view| letters::next(&view, &own, position)).await?,
        };
        for letter in &mail.letters {
            sending.deliver_or_keep(letter).await?;
        }
        (position, has_sent) = (mail.through, has_sent || !mail.letters.is_empty());
        let (head, floor) = {
            let view = leader.latest();
            (view.position(), view.replica.log_floor())
        };
        let (is_level, is_ageing) =
            (head == position, noted.0.seq < floor.seq.midpoint(position.seq));
        if mail.is_gap || is_worth_noting(noted, (position, leader.clock()), has_sent || is_ageing)
        {
            (noted, has_sent) =
                ((sending.note(position, is_level, mail.is_gap).await?, leader.clock()), false);
        }
        if is_level {
            leader
                .await_commit(
                    position,
                    if has_sent || is_ageing { BUSY_NOTES } else { QUIET_NOTES },
                )
                .await;
            leader.pause(LINGER).await;
        }
    }
}

fn is_worth_noting(
    (noted, then): (Position, Timestamp),
    (position, now): (Position, Timestamp),
    is_pressing: bool,
) -> bool {
    // A clock that has been set back must not put it off.
    let age = now.since(then).max(then.since(now));
    let has_news = is_pressing || position.seq >= noted.seq + QUIET_COMMITS;
    age >= if has_news { BUSY_NOTES } else { QUIET_NOTES }
}

impl<L: Leader, E: Endpoint> Sending<'_, L, E> {
    async fn commit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Txn<&Rows<L::Snapshot>>, &Sink) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let sink = self.sink.clone();
        self.leader
            .commit(Lane::Heavy, move |sequencer| {
                sequencer.transact(SYSTEM, Priority::Background, |txn| work(txn, &sink))
            })
            .await
    }

    async fn update<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Sink, &mut Progress) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.commit(|txn, sink| txn.update_sink(sink, |_, progress| change(sink, progress))).await
    }

    /// Commits the cursor, and returns it. If nothing has happened since `position` but bookkeeping, it
    /// is put at this very commit. Otherwise a quiet log could be trimmed past it, and cause a gap.
    async fn note(&self, position: Position, is_level: bool, is_gap: bool) -> Result<Position> {
        let sink = self.sink.clone();
        let noted = self.leader.commit(Lane::Heavy, move |sequencer| {
            let is_own =
                |it: &Effect| matches!(it, Effect::Row { key, .. } if Table::Sink.holds(key));
            let since = if is_level { sequencer.effects_since(position)? } else { None };
            let is_quiet = since.is_some_and(|effects| effects.iter().all(is_own));
            sequencer.transact(SYSTEM, Priority::Background, |txn| {
                txn.update_sink(&sink, |txn, progress| {
                    progress.position = if is_quiet { txn.version().0 } else { position };
                    progress.gaps += u64::from(is_gap);
                    progress.owes_gap &= !is_gap;
                    Ok(progress.position)
                })
            })
        });
        noted.await
    }

    /// Makes the sink's attempts, and fails with the last one's reason.
    async fn deliver(&self, letter: &Letter, pause: &mut Duration) -> Result<(), String> {
        let mut attempts = self.sink.settings.attempts;
        loop {
            let outcome = self.endpoint.post(letter).await;
            attempts -= 1;
            if outcome.is_ok() || attempts == 0 {
                return outcome;
            }
            self.back_off(pause).await;
        }
    }

    async fn back_off(&self, pause: &mut Duration) {
        self.leader.pause(*pause).await;
        *pause = LONGEST_PAUSE.min(2 * *pause);
    }

    async fn deliver_or_keep(&self, letter: &Letter) -> Result<()> {
        let mut pause = FIRST_PAUSE;
        while let Err(cause) = self.deliver(letter, &mut pause).await {
            let Letter { id, body } = letter.clone();
            let is_kept =
                self.commit(|txn, sink| txn.add_dead_letter(sink, id, body, cause)).await?;
            self.back_off(&mut pause).await;
            if is_kept {
                break;
            }
        }
        Ok(())
    }

    /// Oldest first, and no further than one that fails again.
    async fn replay(&self) -> Result<()> {
        'letters: loop {
            let sink = self.sink.clone();
            let letters = self.leader.read(move |view| dead_letters(&view, &sink, 0)).await?;
            if letters.is_empty() {
                break;
            }
            for dead in letters {
                let letter = Letter { id: dead.id.clone(), body: dead.body.clone() };
                if self.deliver(&letter, &mut { FIRST_PAUSE }).await.is_err() {
                    break 'letters;
                }
                self.commit(move |txn, sink| txn.remove_dead_letter(sink, &dead)).await?;
            }
        }
        self.update(|sink, progress| {
            progress.replayed = sink.replays;
            Ok(())
        })
        .await
    }
}
