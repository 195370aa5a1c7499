//! Backups: checkpoints of the state and an archive of the log, in a folder or a bucket.
//!
//! ```text
//! foreshore-backup.json   the format, and the cluster that the place belongs to
//! keys/<hash>             the data key, under the passphrase; it encrypts the next three
//! chunks/<hash>           pieces of the store's files, shared between backups
//! backups/<name>.json     which pieces make a backup; written last, so it means "complete"
//! log/<name>              stretches of the commit log
//! running/<name>          a backup or a pruning that has begun and not finished
//! ```
//!
//! Every name but the last kind has the hash of the stored bytes, and nothing is changed once written.

mod bucket;
mod create;
mod folder;
mod history;
mod keys;
mod manifest;
mod marker;
mod pace;
mod place;
mod prune;
mod replay;
mod repository;
mod restore;
mod revocations;
mod schedule;
mod seal;
mod segment;
mod source;
mod verify;

pub(crate) use self::bucket::{install_tls, is_loopback};
pub use self::create::{CreateOptions, Created};
pub use self::history::Until;
pub use self::manifest::Backup;
pub use self::prune::Pruned;
pub use self::replay::{Overlap, Overlaps};
pub use self::repository::{Contents, Repository};
pub use self::restore::{RestoreOptions, Restored};
pub use self::revocations::KeptRevocations;
pub use self::schedule::Schedule;
pub(crate) use self::schedule::{Progress, archive_rest, keep_schedule, remember_folder};
pub use self::seal::Passphrase;
pub(crate) use self::source::serve;
pub use self::verify::Verdict;
