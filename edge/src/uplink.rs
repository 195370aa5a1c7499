//! What goes up the edge's line: the outbox, and reports on how the edge is doing.

use std::convert::Infallible;
use std::time::Duration;

use foreshore_model::{Error, ErrorKind, Report, Result, Status};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_server::{Node, stopping, wait_for};
use tokio::time::{Instant, sleep};

use crate::courier::{Courier, Parcel};
use crate::link::{Backoff, CONNECT_TIMEOUT};
use crate::node::EdgeNode;

/// Deliveries are about this size, unless one entry is larger.
const DELIVERY_BYTES: usize = 512 << 10;
/// A delivery gets this long, and what the slowest of links would take. A dead one ends sooner.
const DELIVERY_TIMEOUT: Duration = Duration::from_mins(1);
const SLOWEST_BYTES_PER_SECOND: usize = 1 << 10;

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

async fn deliver(node: &EdgeNode) -> Result<Infallible> {
    let (mut courier, mut backoff, started) = (Courier::default(), Backoff::FIRST, Instant::now());
    loop {
        let is_live = node.writer.standing.borrow().is_live;
        courier.review(&node.view(), is_live, started.elapsed());
        let parcel = courier.pack(&node.view(), DELIVERY_BYTES)?;
        let Some(Parcel { entries, deliveries, bytes }) = parcel else {
            wait_for(node, Instant::now() + Courier::REVIEW, |view| courier.has_news(view)).await;
            node.views().has_changed().map_err(|_| stopping())?;
            continue;
        };
        let timeout =
            DELIVERY_TIMEOUT + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        let reply = node.client.request(Request::Deliver(deliveries), Context::default(), timeout);
        let decided = reply.await.and_then(|reply| match reply {
            Reply::Delivered(decisions) => courier.delivered(entries, decisions),
            other => Err(other.unexpected()),
        });
        match decided {
            Ok(decisions) => {
                node.writer.decide(decisions).await?;
                backoff = Backoff::FIRST;
                note_hold_up(node, None);
            }
            // The upstream may be a relay that has lost the core and still feeds us.
            Err(cause) => {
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

/// The answer is the core's time, whatever relays it came through.
async fn report(node: &EdgeNode) -> Result<()> {
    let Status { version, upstream, lag, pending, rejected, problem, copy, .. } = node.status();
    if let Some(copy) = copy {
        tracing::info!("copying: {copy}");
    }
    let (mut serving, members) = (node.presence().take(), node.view().catalog().members.clone());
    serving.retain(|name| members.get(name).is_some_and(|member| member.is_ephemeral()));
    let session = node.client.session().filter(|_| upstream.is_some());
    let upstream_name = session.map(|session| session.peer().name.clone());
    let report = Request::Report(Report {
        version,
        upstream,
        upstream_name,
        lag,
        pending,
        rejected,
        problem,
        serving,
    });
    let sent = Instant::now();
    match node.client.request(report, Context::default(), CONNECT_TIMEOUT).await? {
        Reply::Time(reading) => node.clock.check(reading, sent.elapsed()),
        other => return Err(other.unexpected()),
    }
    Ok(())
}
