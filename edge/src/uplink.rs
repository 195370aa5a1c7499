//! What goes up the edge's line: the outbox, and reports on how the edge is doing.

use std::convert::Infallible;
use std::time::Duration;

use foreshore_model::{Error, ErrorKind, Report, Result, Status};
use foreshore_serve::{Node, stopping, wait_for};
use foreshore_state::Table;
use foreshore_wire::{Context, Delivery, Reply, Request, Work};
use tokio::time::{Instant, sleep};

use crate::link::{Backoff, CONNECT_TIMEOUT};
use crate::node::EdgeNode;
use crate::writer::rows_after;

/// Deliveries are about this size, unless one entry is larger.
const DELIVERY_BYTES: usize = 512 << 10;
/// A delivery gets this long, and what the slowest of links would take. A dead one ends sooner.
const DELIVERY_TIMEOUT: Duration = Duration::from_mins(1);
const SLOWEST_BYTES_PER_SECOND: usize = 1 << 10;
/// Decided entries that have not retired by now were decided in a history that has since been lost.
const RESEND_AFTER: Duration = Duration::from_secs(10);

pub(crate) async fn run(node: &EdgeNode) -> Result<Infallible> {
    // Nothing is delivered with stamps from a clock that the core has not checked.
    let mut backoff = Backoff::FIRST;
    while let Err(cause) = report(node).await {
        if cause.kind() == ErrorKind::Denied {
            return Err(cause);
        }
        backoff.wait(&cause).await;
    }
    node.writer.correct_stamps().await?;
    let reporting = async {
        loop {
            sleep(Report::INTERVAL).await;
            // A report that is lost is soon out of date anyway.
            if let Some(denial) =
                report(node).await.err().filter(|it| it.kind() == ErrorKind::Denied)
            {
                return Err(denial);
            }
        }
    };
    tokio::select! {
        ended = deliver(node) => ended,
        ended = reporting => ended,
    }
}

/// Sends the outbox from its oldest entry. One delivery is in flight at a time, which keeps the order.
async fn deliver(node: &EdgeNode) -> Result<Infallible> {
    let (mut sent_through, mut backoff) = (0, Backoff::FIRST);
    loop {
        let (entries, deliveries, bytes) = next_delivery(node, sent_through)?;
        if entries.is_empty() {
            let oldest = node.view().pending.span().map(|entries| *entries.start());
            let has_news = |view: &foreshore_state::View<_>| {
                view.pending.span().is_some_and(|it| *it.end() > sent_through)
            };
            if wait_for(node, Instant::now() + RESEND_AFTER, has_news).await.is_none() {
                node.views().has_changed().map_err(|_| stopping())?;
                let is_stuck = node
                    .view()
                    .pending
                    .span()
                    .is_some_and(|entries| Some(*entries.start()) == oldest);
                if is_stuck && node.writer.standing.borrow().is_live {
                    sent_through = 0;
                }
            }
            continue;
        }
        let timeout =
            DELIVERY_TIMEOUT + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        match node.client.request(Request::Deliver(deliveries), Context::default(), timeout).await {
            Ok(Reply::Delivered(decisions)) if (1..=entries.len()).contains(&decisions.len()) => {
                let last = entries[decisions.len() - 1];
                node.writer.decide(entries.into_iter().zip(decisions).collect()).await?;
                (sent_through, backoff) = (last, Backoff::FIRST);
                note_hold_up(node, None);
            }
            // The upstream may be a relay that has lost the core and still feeds us.
            failure => {
                let cause = failure.map_or_else(|cause| cause, Reply::unexpected);
                note_hold_up(node, Some(cause.clone().context("the outbox is held up")));
                backoff.wait(&cause).await;
            }
        }
    }
}

/// Without a feed, that is the greater problem.
fn note_hold_up(node: &EdgeNode, cause: Option<Error>) {
    let mut link = node.link.lock();
    if link.upstream.is_some() {
        link.problem = cause;
    }
}

fn next_delivery(node: &EdgeNode, after: u64) -> Result<(Vec<u64>, Vec<Delivery>, usize)> {
    let (view, mut bytes) = (node.view(), 0);
    let (mut entries, mut deliveries) = (Vec::new(), Vec::new());
    for row in rows_after(&view.snapshot, Table::Outbox, after) {
        let (entry, queued) = row?;
        bytes += queued.weight();
        if bytes > DELIVERY_BYTES && !entries.is_empty() {
            break;
        }
        entries.push(entry);
        let work = queued.call.map_or(Work::Write(queued.write), Work::Call);
        deliveries.push(Delivery { via: queued.via, incarnations: queued.incarnations, work });
    }
    Ok((entries, deliveries, bytes))
}

/// The answer is the core's time, whatever relays it came through.
async fn report(node: &EdgeNode) -> Result<()> {
    let Status { version, upstream, lag, pending, rejected, problem, copy, .. } = node.status();
    if let Some(copy) = copy {
        tracing::info!("copying: {copy}");
    }
    let (mut serving, members) = (node.presence().take(), node.view().catalog().members.clone());
    serving.retain(|name| members.get(name).is_some_and(|member| member.is_ephemeral()));
    let report =
        Request::Report(Report { version, upstream, lag, pending, rejected, problem, serving });
    let sent = Instant::now();
    match node.client.request(report, Context::default(), CONNECT_TIMEOUT).await? {
        Reply::Time(reading) => node.clock.check(reading, sent.elapsed()),
        other => return Err(other.unexpected()),
    }
    Ok(())
}
