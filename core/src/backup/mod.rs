//! Backups: checkpoints of the state and an archive of the log, in a folder or a bucket.
//!
//! A backup is the store's files at one position, cut into chunks that backups share. Between backups
//! the commit log is archived in segments. A restore downloads a backup and replays the log on it, up
//! to any commit. The folder or bucket is a *repository*:
//!
//! ```text
//! foreshore-backup.json   the format, and the cluster that the repository belongs to
//! keys/<hash>             the data key, under the passphrase; it encrypts the next three
//! chunks/<hash>           pieces of the store's files, shared between backups
//! backups/<name>.json     a manifest: which chunks make a backup; written last, so it means "complete"
//! log/<name>              segments of the commit log
//! running/<name>          markers of backups and prunings that have begun and not finished
//! ```
//!
//! Every name but the last kind has the hash of the stored bytes, and nothing is changed once written.

mod bucket;
mod create;
mod crypto;
mod folder;
mod history;
mod keys;
mod later_issuers;
mod layout;
mod location;
mod manifest;
mod marker;
mod prune;
mod rate_limiter;
mod replay;
mod repository;
mod restore;
mod revocations;
mod schedule;
mod segment;
mod source;
mod verify;

pub use self::create::Created;
pub use self::crypto::Passphrase;
pub use self::history::Until;
pub use self::manifest::Backup;
pub use self::prune::Pruned;
pub use self::replay::{Overlap, Overlaps};
pub use self::repository::{Contents, CreateOptions, Repository};
pub use self::restore::{RestoreOptions, Restored};
pub use self::revocations::KeptRevocations;
pub use self::schedule::Schedule;
pub(crate) use self::schedule::{Progress, archive_rest, remember_folder, run_schedule};
pub(crate) use self::source::{LocalCore, serve};
pub use self::verify::Verdict;
