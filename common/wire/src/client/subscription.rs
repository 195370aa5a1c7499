use foreshore_model::Result;

use super::Session;
use crate::{FrameReader, FrameWriter, Reply, ReplyFrame};

/// The replies to one request, on a stream of its own. A reader that falls behind slows the node's
/// writer; dropping it tells the node to stop.
#[derive(Debug)]
pub struct Subscription {
    reader: FrameReader,
    /// Kept open, so that the node does not take its end for a loss of interest.
    _writer: FrameWriter,
    session: Session,
    done: bool,
}

impl Subscription {
    pub(super) fn new(session: Session, reader: FrameReader, writer: FrameWriter) -> Self {
        Self { reader, _writer: writer, session, done: false }
    }

    /// The next reply, or None once the node has finished. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Reply>> {
        if self.done {
            return Ok(None);
        }
        match self.read().await.map_err(|error| self.session.explain(error))? {
            Some(Reply::Error(error)) => Err(error),
            Some(Reply::Done) | None => {
                self.done = true;
                Ok(None)
            }
            reply => Ok(reply),
        }
    }

    /// Whether a reply has arrived, so that [`Self::next`] will not wait.
    pub fn has_reply(&self) -> bool {
        self.reader.has_frame()
    }

    /// The session that carries it.
    pub fn session(&self) -> &Session {
        &self.session
    }

    pub(super) async fn read(&mut self) -> Result<Option<Reply>> {
        Ok(self.reader.next::<ReplyFrame>().await?.map(|frame| frame.reply))
    }
}
