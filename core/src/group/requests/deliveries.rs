//! Committing the writes and calls that an edge queued in its outbox.
//!
//! An edge delivers entries in order, and repeats them until it has a decision for each. So a decision
//! is final, a repeat gets the same one, and no entry commits before those ahead of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::validation::is_awaited;
use foreshore_engine::{IdempotencyKey, StoredOutcome};
use foreshore_model::catalog::Member;
use foreshore_model::{
    CallOrigin, Decided, Error, ErrorKind, Grant, QueuedCall, Receipt, RequestId, Result,
    Timestamp, Write,
};
use foreshore_protocol::{Delivery, Work};
use foreshore_server::{Caller, Lane, RequestContext};
use foreshore_state::{Catalog, Snapshot, View};
use tokio::time::Instant;

use crate::group::Group;
use crate::group::requests::calls::PendingCall;
use crate::group::sequencer::Sequencer;

/// Calls run one by one, so the edge is told of those decided so far after this long, or once their
/// results are this large.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const RESULT_BYTES: usize = 1 << 20;
/// One job is one Raft entry, and small deletes can carry large previous values.
const JOB_BYTES: usize = 1 << 20;

/// An error is a rejection.
type Decision = Result<Decided>;

/// A delivery of a write. It has an id if it has patches.
pub struct QueuedWrite {
    pub via: Vec<String>,
    pub incarnations: BTreeMap<String, u32>,
    pub write: Write,
    pub id: Option<RequestId>,
}

impl QueuedWrite {
    /// None for the delivery of a call.
    pub fn of(Delivery { via, incarnations, work }: Delivery) -> Option<Self> {
        let (write, id) = match work {
            Work::Write(write) => (write, None),
            Work::Patch { id, write } => (write, Some(id)),
            Work::Call(_) => return None,
        };
        Some(Self { via, incarnations, write, id })
    }

    /// As [`Txn::apply_as`](foreshore_engine::Txn::apply_as) takes it.
    pub fn nonce(&self) -> Option<u64> {
        if let Some(RequestId::Queued { nonce, .. }) = self.id { Some(nonce) } else { None }
    }
}

impl Group {
    /// Decides the first of `deliveries`, and as many of the rest as it can. `attribute` makes a
    /// denial name the grant that caused it, given the members that the entry came through.
    pub async fn deliver(
        self: &Arc<Self>,
        deliveries: Vec<Delivery>,
        cx: &RequestContext,
        attribute: impl Fn(Error, &[String]) -> Error,
    ) -> Result<Vec<Decision>> {
        let (started, mut result_bytes) = (Instant::now(), 0);
        let (mut left, mut decisions) = (deliveries.into_iter().peekable(), Vec::new());
        while result_bytes < RESULT_BYTES
            && started.elapsed() < ANSWER_WITHIN
            && let Some(first) = left.next()
        {
            let mut authors = vec![first.via.clone()];
            let decided = match first {
                Delivery { via, work: Work::Call(call), .. } => {
                    self.decide_call(via, call, cx).await.map(|one| vec![one])
                }
                first => {
                    let mut writes = Vec::from_iter(QueuedWrite::of(first));
                    while let Some(next) = left.next_if(|it| !matches!(it.work, Work::Call(_))) {
                        writes.extend(QueuedWrite::of(next));
                    }
                    authors = writes.iter().map(|it| it.via.clone()).collect();
                    self.decide_writes(writes, cx).await
                }
            };
            match decided {
                Ok(decided) => {
                    result_bytes += decided.iter().map(result_len).sum::<usize>();
                    let is_short = decided.len() < authors.len();
                    let decided = decided.into_iter().zip(authors);
                    decisions.extend(
                        decided.map(|(it, via)| map_errors(it, |error| attribute(error, &via))),
                    );
                    if is_short {
                        break;
                    }
                }
                Err(error) if decisions.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        Ok(decisions)
    }

    /// Decides them in order, and may leave the last undecided.
    async fn decide_writes(
        &self,
        writes: Vec<QueuedWrite>,
        cx: &RequestContext,
    ) -> Result<Vec<Decision>> {
        writes.iter().try_for_each(|it| self.check_disk_space_for(&it.write))?;
        let is_urgent = writes.iter().any(|it| it.write.priority.is_foreground());
        let lane = if is_urgent { Lane::Heavy } else { Lane::Background };
        let (started, writes) = (Instant::now(), Arc::new(writes));
        let (mut decisions, mut is_waiting) = self.submit_writes((&writes, 0), lane, cx).await?;
        while is_waiting && (decisions.is_empty() || started.elapsed() < ANSWER_WITHIN) {
            match self.decide_validated((&writes, decisions.len()), lane, cx).await {
                Ok(decision) => decisions.push(decision),
                Err(error) if decisions.is_empty() => return Err(error),
                Err(_) => break,
            }
            if decisions.len() == writes.len() {
                break;
            }
            let next = self.submit_writes((&writes, decisions.len()), lane, cx).await;
            let more;
            (more, is_waiting) = next.unwrap_or_default();
            decisions.extend(more);
        }
        Ok(decisions)
    }

    /// One job for the writes from `first` on, so that none commits without those before it. It also
    /// says whether it stopped at one that awaits validation.
    async fn submit_writes(
        &self,
        (writes, first): (&Arc<Vec<QueuedWrite>>, usize),
        lane: Lane,
        cx: &RequestContext,
    ) -> Result<(Vec<Decision>, bool)> {
        let (own, edge, writes) = (self.member().clone(), cx.caller.clone(), writes.clone());
        let evaluated = self.submit(lane, cx.deadline, move |sequencer| {
            let writes = &writes[first..];
            writes.iter().try_for_each(|it| sequencer.check_disk_space_for(&it.write))?;
            let (most, mut decisions) = (sequencer.open_bytes() + JOB_BYTES, Vec::new());
            for write in writes {
                match decide_write(sequencer, (&own, &edge), write) {
                    Err(error) if is_awaited(&error) => return Ok((decisions, true)),
                    decision => decisions.push(decision?),
                }
                if sequencer.open_bytes() >= most {
                    break;
                }
            }
            Ok((decisions, false))
        });
        evaluated.await
    }

    async fn decide_validated(
        &self,
        (writes, at): (&Arc<Vec<QueuedWrite>>, usize),
        lane: Lane,
        cx: &RequestContext,
    ) -> Result<Decision> {
        let (own, edge, writes) = (self.member().clone(), cx.caller.clone(), writes.clone());
        let queued = &writes[at];
        // If the author has just gone, the next delivery is rejected for that.
        let author = edge.on_behalf_of(&queued.via, &own, self.view().catalog());
        let author = author.map_err(|gone| Error::unavailable(gone.message()))?.member;
        let rehearsed = (author, Arc::new(queued.write.clone()), queued.nonce());
        let committing = self.commit_validated(rehearsed, (lane, cx.deadline), move |sequencer| {
            sequencer.check_disk_space_for(&writes[at].write)?;
            decide_write(sequencer, (&own, &edge), &writes[at])
        });
        committing.await
    }

    async fn decide_call(
        self: &Arc<Self>,
        via: Vec<String>,
        call: QueuedCall,
        cx: &RequestContext,
    ) -> Result<Decision> {
        let admitted =
            admit_call(&self.view(), self.now(), (self.member(), &cx.caller), (via, call));
        match admitted? {
            Admitted::Decided(decision) => Ok(decision),
            Admitted::Refused(refusal) => {
                self.check_disk_space()?;
                self.submit(Lane::Heavy, cx.deadline, |it| refusal.commit(it)).await
            }
            Admitted::ToRun(pending) => {
                Ok(self.decide(pending, Lane::Heavy, cx.deadline).await?.map(Decided::Call))
            }
        }
    }
}

/// Decides a write that `edge` has delivered to core `own`.
pub fn decide_write<S: Snapshot>(
    sequencer: &mut Sequencer<S>,
    (own, edge): (&Member, &Caller),
    QueuedWrite { via, incarnations, write, id }: &QueuedWrite,
) -> Result<Decision> {
    let author = edge.on_behalf_of(via, own, sequencer.reader().catalog).and_then(|author| {
        check_incarnations(incarnations, &author.member.grant, sequencer.reader().catalog)?;
        write.validate().map(|()| author.member)
    });
    let decision = match id {
        Some(id) => decide_patch(sequencer, (&edge.member, author), write, id),
        None => author.and_then(|author| sequencer.write(&author, write, (None, false))),
    };
    match decision {
        // A fault of the core's is no reason to reject the write, and nor is a missing verdict.
        Err(error) if error.kind() == ErrorKind::Internal || is_awaited(&error) => Err(error),
        decision => Ok(decision.map(Decided::Write)),
    }
}

/// Decides a write with patches once. `author` is an error if it may not run. As for a call, a
/// refusal is stored too, or a stray repeat could run after the edge has listed it as rejected.
fn decide_patch<S: Snapshot>(
    sequencer: &mut Sequencer<S>,
    (edge, author): (&Member, Result<Arc<Member>>),
    write: &Write,
    id: &RequestId,
) -> Result<Receipt> {
    let outcome = author.and_then(|author| {
        sequencer.transact(&author.name, write.priority, |txn| txn.write_queued(&author, write, id))
    });
    // This gives any earlier outcome, so a patch that was applied stays so, whatever became of its
    // author.
    let outcome = outcome.or_else(|refusal| {
        let key = IdempotencyKey::for_queued_write(&edge.name, id, write);
        sequencer.store_outcome(&key, Err::<Receipt, _>(refusal))?.into_receipt()
    });
    // With no room for an outcome, the rejection cannot say that the patch will never be applied.
    outcome.map_err(|error| match error.kind() {
        ErrorKind::Unavailable if !is_awaited(&error) => Error::outcome_unknown(error.message()),
        _ => error,
    })
}

/// What is left to do for a delivered call.
pub enum Admitted {
    Decided(Decision),
    Refused(Refusal),
    ToRun(PendingCall),
}

/// Why a call may not run. It is kept, or a stray repeat could run under a later grant, after the
/// edge has listed the call as rejected.
pub struct Refusal {
    /// Whose quota it counts against. The call's author may be unknown.
    edge: Arc<Member>,
    origin: CallOrigin,
    cause: Error,
}

impl Refusal {
    pub fn commit<S: Snapshot>(self, sequencer: &mut Sequencer<S>) -> Result<Decision> {
        let refusal = Err::<StoredOutcome, _>(self.cause);
        let key = IdempotencyKey::for_queued(&self.edge.name, &self.origin);
        let outcome = sequencer.store_outcome(&key, refusal)?;
        Ok(outcome.into_result().map(Decided::Call))
    }
}

/// Looks at a call that `edge` has delivered to core `own`.
pub fn admit_call<S: Snapshot>(
    view: &View<S>,
    now: Timestamp,
    (own, edge): (&Member, &Caller),
    (via, QueuedCall { call, origin }): (Vec<String>, QueuedCall),
) -> Result<Admitted> {
    // Before the grant is looked at: a call that has run stays run, whatever became of its author.
    match IdempotencyKey::for_queued(&edge.member.name, &origin).recall(&view.snapshot, now) {
        Ok(None) => {}
        Err(error) if error.kind() == ErrorKind::Internal => return Err(error),
        Err(too_old) => return Ok(Admitted::Decided(Err(too_old))),
        Ok(Some(first)) => return Ok(Admitted::Decided(first.into_result().map(Decided::Call))),
    }
    let caller = edge.on_behalf_of(&via, own, view.catalog()).and_then(|it| {
        call.validate()?;
        it.member.grant.check_call(&call.plugin).map(|()| it.member)
    });
    // Waiting for room would hold up the other members' entries in the outbox. With no outcome
    // stored, a stray repeat could yet run, so the rejection cannot say that the call never will.
    let key = IdempotencyKey::for_queued(&caller.as_ref().unwrap_or(&edge.member).name, &origin);
    if let Err(full) = key.check_quota(key.quota(&view.snapshot, now)?.used) {
        return Ok(Admitted::Decided(Err(Error::outcome_unknown(full.message()))));
    }
    Ok(match caller {
        Ok(caller) => Admitted::ToRun(PendingCall {
            caller,
            call,
            origin: Some(origin),
            heard: None,
            is_repeat: false,
            delayed: None,
        }),
        Err(cause) => Admitted::Refused(Refusal { edge: edge.member.clone(), origin, cause }),
    })
}

/// A repeated write is recognised by its stamp, which a recreated namespace no longer has.
fn check_incarnations(
    made_for: &BTreeMap<String, u32>,
    grant: &Grant,
    catalog: &Catalog,
) -> Result<()> {
    recreated_namespace(made_for, grant, catalog).map_or(Ok(()), |name| {
        Err(Error::condition_failed(format!(
            "namespace {name:?} was dropped and made again after this was queued; \
             `outbox retry` writes it to the new one"
        )))
    })
}

/// The first of these namespaces whose name now belongs to another.
pub(crate) fn recreated_namespace<'a>(
    made_for: &'a BTreeMap<String, u32>,
    grant: &Grant,
    catalog: &Catalog,
) -> Option<&'a str> {
    let is_new = |(name, incarnation): &(&String, &u32)| {
        grant.touches(name)
            && catalog.find_namespace(name).is_some_and(|ns| ns.incarnation != **incarnation)
    };
    made_for.iter().find(is_new).map(|(name, _)| &**name)
}

fn result_len(decision: &Decision) -> usize {
    match decision {
        Ok(Decided::Call(result)) => result.value.len(),
        Ok(Decided::Write(_)) => 0,
        Err(cause) => cause.message().len(),
    }
}

fn map_errors(decision: Decision, change: impl Fn(Error) -> Error) -> Decision {
    let mut decided = decision.map_err(&change)?;
    if let Decided::Write(receipt) = &mut decided {
        receipt.map_rejections(&change);
    }
    Ok(decided)
}
