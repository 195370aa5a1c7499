//! Watchers that do as the documentation says: resume after an error, and start from the state
//! when the history is lost.

use foreshore::{ErrorKind, Event, Position, ReadLevel, Result, Start, Watch};
use futures::TryStreamExt;
use tokio::sync::watch;

use super::Client;
use crate::record::{Shown, Space, WatchSpan};

struct Watcher {
    client: Client,
    space: Space,
    /// Where it has got to, and its stretch's place in the records.
    progress: Option<(Position, usize)>,
}

/// Runs until it has been told of everything up to `end`.
pub async fn follow(client: Client, space: Space, mut end: watch::Receiver<Option<Position>>) {
    let mut watcher = Watcher { client, space, progress: None };
    loop {
        let ended = watcher.watch(&mut end).await;
        let Err(error) = &ended else { return };
        watcher.client.answer("watch", &ended);
        if error.kind() == ErrorKind::HistoryLost {
            watcher.progress = None;
        }
        watcher.client.pause().await;
    }
}

impl Watcher {
    async fn watch(&mut self, end: &mut watch::Receiver<Option<Position>>) -> Result<()> {
        let start = self.progress.map_or(Start::State, |(position, _)| Start::After(position));
        let watch = Watch::new(self.client.round.scope(self.space)).start(start);
        let mut events = self.client.db(ReadLevel::Local).watch(watch).await?;
        self.client.answer("watch", &Ok(()));
        let mut state = Vec::new();
        loop {
            let reached = self.progress.map(|(position, _)| position.seq);
            let is_done = |end: &Option<Position>| end.is_some_and(|end| Some(end.seq) <= reached);
            let event = tokio::select! {
                event = events.try_next() => event?.expect("a watch ends only in an error"),
                _ = end.wait_for(is_done) => return Ok(()),
            };
            let Some(position) = event.position() else {
                if let Event::State(items) = event {
                    state.extend(items);
                }
                continue;
            };
            let place = match self.progress {
                Some((_, place)) => place,
                None => self.begin_stretch(position, Shown::items(self.space, None, &state)),
            };
            self.progress = Some((position, place));
            let stretch = &mut self.client.journal.records().stretches[place];
            stretch.through = position.seq;
            if let Event::Commit(commit) = event {
                stretch.commits.push(commit.into());
            }
        }
    }

    fn begin_stretch(&self, position: Position, state: Shown) -> usize {
        self.client.saw(position, state);
        let (handle, space, after) = (self.client.name.clone(), self.space, position.seq);
        let stretches = &mut self.client.journal.records().stretches;
        stretches.push(WatchSpan { handle, space, after, through: after, commits: Vec::new() });
        stretches.len() - 1
    }
}
