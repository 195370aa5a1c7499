//! A stream of appends to one follower. Each goes without waiting for the answer to the last.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_net::{Channel, FrameReader, FrameWriter, Session};
use futures::future::{BoxFuture, Fuse};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use openraft::raft::{AppendEntriesRequest, StreamAppendResult};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::message::{Append, Appended};
use super::pacing::{GROUPING_TIME, Pacer};
use super::types::Types;

/// A core whose disk hangs keeps its connection, and openraft would keep the log for it for ever.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

type Requests = BoxStream<'static, AppendEntriesRequest<Types>>;
type Answer = StreamAppendResult<Types>;

struct Replication {
    reader: FrameReader,
    sending: Fuse<BoxFuture<'static, Result<()>>>,
    pacer: Arc<Mutex<Pacer>>,
    _session: Session,
}

/// Sends `requests` while the answers are being read. A follower that is spare takes a permit from
/// `pauses` to let entries gather.
pub fn replicate(
    Channel { reader, writer, session }: Channel,
    requests: Requests,
    pauses: Arc<Semaphore>,
) -> BoxStream<'static, Result<Answer>> {
    let pacer = Arc::new(Mutex::new(Pacer::default()));
    let sending = send_appends(writer, requests, pacer.clone(), pauses).boxed().fuse();
    let replication = Replication { reader, sending, pacer, _session: session };
    stream::try_unfold(replication, Replication::next_answer).boxed()
}

async fn send_appends(
    mut writer: FrameWriter,
    mut requests: Requests,
    pacer: Arc<Mutex<Pacer>>,
    pauses: Arc<Semaphore>,
) -> Result<()> {
    while let Some(request) = requests.next().await {
        let paced = pacer.lock().pace(request, Instant::now());
        let Some(request) = paced else { continue };
        let has_entries = !request.entries.is_empty();
        writer.push_bulk(&Append::from(request))?;
        writer.flush().await?;
        let is_spare = has_entries && pacer.lock().is_spare();
        if is_spare && let Ok(_permit) = pauses.try_acquire() {
            sleep(GROUPING_TIME).await;
        }
    }
    writer.finish();
    Ok(())
}

impl Replication {
    async fn next_answer(mut self) -> Result<Option<(Answer, Self)>> {
        let mut was_waiting = self.pacer.lock().awaits_answer();
        let answer = loop {
            tokio::select! {
                answer = self.reader.next::<Result<Appended>>() => break answer?,
                // A peer that stops reading has answered why, or has broken the stream both ways.
                sent = &mut self.sending => if let Err(own) = sent && !own.is_transient() {
                    tracing::error!("cannot send the log to another core: {own}");
                },
                () = sleep(ANSWER_TIMEOUT) => {
                    if was_waiting {
                        return Err(Error::unavailable("it has stopped storing the log"));
                    }
                    was_waiting = self.pacer.lock().awaits_answer();
                }
            }
        };
        let Some(answer) = answer.transpose()?.map(Answer::from) else { return Ok(None) };
        self.pacer.lock().note_answer(answer.as_ref().ok().copied().flatten());
        Ok(Some((answer, self)))
    }
}
