//! A flush where there is no second thread. Each poll makes one of its writes, so that reads and the
//! log get their turns in between.

use std::cell::{OnceCell, RefCell};

use foreshore_edge_replica::Background;
use foreshore_model::Result;
use foreshore_state::{Edit, Store};

use super::StateFile;

pub(crate) struct PolledWrites<I> {
    file: StateFile,
    writes: RefCell<I>,
    outcome: OnceCell<Result<()>>,
}

impl<I> PolledWrites<I> {
    pub fn new(file: StateFile, writes: I) -> Self {
        Self { file, writes: RefCell::new(writes), outcome: OnceCell::new() }
    }
}

impl<I: Iterator<Item = Result<Vec<Edit>>> + Send> Background for PolledWrites<I> {
    fn is_finished(&self) -> bool {
        if self.outcome.get().is_none() {
            match self.writes.borrow_mut().next().map(|edits| self.file.write(&edits?)) {
                Some(Ok(())) => return false,
                last => self.outcome.get_or_init(|| last.unwrap_or(Ok(()))),
            };
        }
        true
    }

    fn join(self: Box<Self>) -> Result<()> {
        while !self.is_finished() {}
        self.outcome.into_inner().expect("it has finished")
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use bytes::Bytes;
    use foreshore_model::Error;
    use foreshore_state::Snapshot;

    use super::*;
    use crate::platform::{Native, Platform};

    #[test]
    fn a_poll_makes_one_write_and_none_follows_an_error() {
        let dir = tempfile::tempdir().unwrap();
        let platform: Arc<dyn Platform> = Arc::new(Native);
        let file = StateFile::open(&platform, &dir.path().join("state.redb"), 1 << 20).unwrap();
        let put = |key: u8| Ok(vec![Edit::Put(Bytes::from(vec![key]), Bytes::new())]);
        let stored =
            || [1, 2, 3].map(|key| file.snapshot().unwrap().get(&[key]).unwrap().is_some());

        let writes = [put(1), put(2), Err(Error::internal("unreadable")), put(3)];
        let flush = Box::new(PolledWrites::new(file.clone(), writes.into_iter()));
        assert!(!flush.is_finished());
        assert_eq!(stored(), [true, false, false]);
        assert_eq!(flush.join(), Err(Error::internal("unreadable")));
        assert_eq!(stored(), [true, true, false]);
    }
}
