//! `last-seen.json`: lines of JSON, each an object from members' names to their records.
//!
//! The first line has every member. A change that cannot wait for the next rewrite is appended, so
//! that its cost does not depend on the number of members. A later line replaces an earlier one's
//! records. A file of format 1 is one such line.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use foreshore_model::Result;
use foreshore_state::Entry;
use foreshore_storage::{read_if_there, write_atomically};

use super::records::Saved;

pub struct File {
    path: PathBuf,
    version: u64,
}

impl File {
    pub fn new(dir: &Path) -> Self {
        Self { path: dir.join("last-seen.json"), version: 0 }
    }

    /// The version of the records that the first line holds.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// What cannot be read is no reason not to start: edges report again, and until then they show
    /// as never seen.
    pub fn read(&self) -> Saved {
        let bytes = read_if_there(&self.path).inspect_err(|error| tracing::warn!("{error}"));
        let bytes = bytes.ok().flatten().unwrap_or_default();
        let (mut all, mut damage) = (Saved::new(), None);
        for line in bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
            match serde_json::from_slice::<Saved>(line) {
                Ok(records) => all.extend(records),
                Err(cause) => damage = Some(cause),
            }
        }
        if let Some(cause) = damage {
            tracing::warn!("{} is damaged: {cause}", self.path.display());
        }
        all
    }

    pub fn replace(&mut self, version: u64, all: &Saved) -> Result<()> {
        write_atomically(&self.path, Entry::encode(all))?;
        self.version = version;
        Ok(())
    }

    /// The line break comes first, so that a line that a crash cut short does not spoil this one.
    pub fn append(&self, records: &Saved) -> io::Result<()> {
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, records)?;
        let mut file = OpenOptions::new().append(true).open(&self.path)?;
        file.write_all(&line)?;
        file.sync_data()
    }
}
