//! Finding out which blob files are damaged.
//!
//! RocksDB's errors name a damaged table, but not a damaged blob file. So the first such error starts
//! a check of them all. A blob file is a header, records and a footer, with integers in little-endian:
//!
//! ```text
//! record   key's length (8), row's length (8), unused (8), CRC of those (4), CRC of the rest (4), key, row
//! footer   28 bytes, and their CRC (4)
//! ```

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{fs, thread};

use bytes::Buf;
use rocksdb::{DB, properties};

/// The magic number, version 1, the default column family, no expiry, LZ4, and no range of expiries.
const HEADER: &[u8; 30] = b"\x37\x8f\x24\0\x01\0\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
/// How long the first error waits for the check.
const TIMEOUT: Duration = Duration::from_secs(1);

/// It runs once at most, since it reads every large row.
#[derive(Default)]
pub struct BlobCheck {
    findings: OnceLock<Arc<OnceLock<String>>>,
}

impl BlobCheck {
    /// What to add to the text of an error of corruption that names no file.
    pub fn findings(&self, db: &DB) -> &str {
        let findings = self.findings.get_or_init(|| {
            let (files, findings) = (live_files(db), Arc::new(OnceLock::new()));
            let (shared, (done, is_done)) = (findings.clone(), mpsc::channel());
            let check = move || {
                shared.get_or_init(|| files.iter().filter_map(|file| finding(file)).collect());
                _ = done.send(());
            };
            if let Err(error) = thread::Builder::new().name("blob-check".into()).spawn(check) {
                tracing::warn!("cannot check the blob files: {error}");
            }
            _ = is_done.recv_timeout(TIMEOUT);
            findings
        });
        findings.get().map_or("; the core is looking for the file, and will log it", String::as_str)
    }
}

/// Those of the default column family. The folder may also hold some that are still being written.
fn live_files(db: &DB) -> Vec<PathBuf> {
    let listing = db.property_value(properties::SSTABLES).ok().flatten().unwrap_or_default();
    let files = listing.lines().filter_map(|line| {
        let (number, _) = line.strip_prefix("blob_file_number: ")?.split_once(' ')?;
        Some(db.path().join(format!("{number:0>6}.blob")))
    });
    files.collect()
}

fn finding(file: &Path) -> Option<String> {
    // A file that has gone meanwhile was all garbage.
    if fs::read(file).map_or_else(|error| error.kind() == NotFound, |bytes| is_whole(&bytes)) {
        return None;
    }
    tracing::error!("{} is corrupt", file.display());
    Some(format!("; {} is corrupt", file.display()))
}

fn is_whole(file: &[u8]) -> bool {
    let parts = file.strip_prefix(HEADER).and_then(<[u8]>::split_last_chunk::<32>);
    let Some((mut records, footer)) = parts else { return false };
    while !records.is_empty() {
        let Some(rest) = after_whole_record(records) else { return false };
        records = rest;
    }
    checksum(&footer[..28]) == footer[28..]
}

fn after_whole_record(records: &[u8]) -> Option<&[u8]> {
    let (header, rest) = records.split_first_chunk::<32>()?;
    let len = (&header[..8]).get_u64_le().checked_add((&header[8..]).get_u64_le())?;
    let (contents, rest) = rest.split_at_checked(usize::try_from(len).ok()?)?;
    (checksum(&header[..24]) == header[24..28] && checksum(contents) == header[28..])
        .then_some(rest)
}

/// CRC-32C, masked as RocksDB stores it.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iscsi(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use foreshore_state::{Edit, Store, Table};
    use tempfile::TempDir;

    use super::*;
    use crate::group::rocks::{Memory, RocksStore};

    #[test]
    fn a_blob_file_is_whole_until_any_byte_changes_or_it_is_cut_short() {
        let dir = TempDir::new().unwrap();
        let store = RocksStore::open(dir.path(), &Memory::within(32 << 20)).unwrap();
        let put = |number| Edit::Put(Table::Item.numbered(number), vec![7u8; 10_000].into());
        store.write(&[put(1), put(2)]).and_then(|()| store.flush()).unwrap();
        let [file] = &live_files(store.database().raw())[..] else { panic!("not one file") };

        let bytes = fs::read(file).unwrap();
        assert!(is_whole(&bytes));
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(!is_whole(&changed) && !is_whole(&bytes[..at]), "at {at}");
        }
    }
}
