//! The file of `--rejects`.
//!
//! It holds the bad rows as they were written and nothing else, so that once they are corrected it
//! imports with the same flags. Their causes go in a second file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use foreshore::{Error, Result};
use foreshore_files::Origin;

pub struct Rejects {
    path: PathBuf,
    rows: BufWriter<File>,
    /// Made, and the preamble written, with the first bad row.
    reasons: Option<BufWriter<File>>,
    preamble: Bytes,
}

impl Rejects {
    /// Clears what an earlier import left.
    pub fn create(path: &Path, preamble: Bytes) -> Result<Self> {
        let rows = File::create(path).map_err(|cause| unwritable(path, &cause))?;
        let reasons = Self::reasons_path(path);
        match std::fs::remove_file(&reasons) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(unwritable(&reasons, &cause))
            }
            _ => {
                Ok(Self { path: path.into(), rows: BufWriter::new(rows), reasons: None, preamble })
            }
        }
    }

    pub fn reasons_path(path: &Path) -> PathBuf {
        path.with_added_extension("reasons")
    }

    /// The rows are in the files when this returns, in case the import is then killed.
    pub fn add(&mut self, rejects: &[(Origin, Error)]) -> Result<()> {
        self.write(rejects).map_err(|cause| unwritable(&self.path, &cause))
    }

    fn write(&mut self, rejects: &[(Origin, Error)]) -> io::Result<()> {
        if self.reasons.is_none() && !rejects.is_empty() {
            self.rows.write_all(&self.preamble)?;
            // A device such as /dev/null has no folder to put a second file in.
            let is_file = self.rows.get_ref().metadata()?.is_file();
            let reasons = is_file.then(|| File::create(Self::reasons_path(&self.path)));
            self.reasons = reasons.transpose()?.map(BufWriter::new);
            self.preamble.clear();
        }
        for (origin, error) in rejects {
            self.rows.write_all(&origin.text)?;
            self.rows.write_all(b"\n")?;
            if let Some(reasons) = &mut self.reasons {
                writeln!(reasons, "line {}: {error}", origin.line)?;
            }
        }
        self.reasons.iter_mut().chain([&mut self.rows]).try_for_each(Write::flush)
    }
}

fn unwritable(path: &Path, cause: &io::Error) -> Error {
    Error::invalid(format!("cannot save rejected rows to {}: {cause}", path.display()))
}
