//! Keeping redb's panics from the program that embeds an edge.
//!
//! redb trusts the sizes in its header, which no checksum covers, so damage to them can make it
//! panic as it opens a file. Damaged pages are kept from it by a `CheckedFile`.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

use redb::{Database, DatabaseError, Error};

pub(crate) fn guarded<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Corrupted("its layout makes no sense".into())))
}

/// A database that is opened and closed under guard. Closing one reads and writes its pages, on
/// whichever thread drops the last view.
pub(crate) struct Guarded(Option<Database>);

impl Guarded {
    pub fn open(open: impl FnOnce() -> Result<Database, DatabaseError>) -> Result<Self, Error> {
        guarded(|| Ok(Self(Some(open()?))))
    }
}

impl Deref for Guarded {
    type Target = Database;

    fn deref(&self) -> &Database {
        self.0.as_ref().expect("it is open until it is dropped")
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // Every write is on the disk already, and the next start names the damage.
        catch_unwind(AssertUnwindSafe(|| drop(self.0.take()))).ok();
    }
}
