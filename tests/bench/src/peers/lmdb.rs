//! LMDB through its C interface, holding the same data as
//! [`Items::loaded`](crate::items::Items::loaded).
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::time::Duration;

use lmdb_master_sys::{
    MDB_APPEND, MDB_NOSUBDIR, MDB_RDONLY, MDB_dbi, MDB_env, MDB_txn, MDB_val, mdb_dbi_open,
    mdb_env_close, mdb_env_create, mdb_env_open, mdb_env_set_mapsize, mdb_get, mdb_put,
    mdb_txn_abort, mdb_txn_begin, mdb_txn_commit,
};

use crate::items::{VALUE_BYTES, ordered_id, value};
use crate::reads::Reads;

const MAP_BYTES: usize = 4 << 30;

/// The file, and a snapshot of it that is held throughout.
pub struct Lmdb {
    env: *mut MDB_env,
    snapshot: *mut MDB_txn,
    table: MDB_dbi,
}

#[track_caller]
fn succeed(code: c_int) {
    assert_eq!(code, 0, "LMDB failed");
}

fn borrowed(bytes: &[u8]) -> MDB_val {
    MDB_val { mv_size: bytes.len(), mv_data: bytes.as_ptr().cast_mut().cast() }
}

impl Lmdb {
    pub fn loaded(path: &Path, count: u64) -> Self {
        let path = CString::new(path.as_os_str().as_encoded_bytes()).expect("it is a path");
        let (mut env, mut writing, mut snapshot, mut table) =
            (null_mut(), null_mut(), null_mut(), 0);
        // SAFETY: each handle is used only after the call that makes it has succeeded, and `writing`
        // not after its commit. LMDB only reads the path, ids and values, during the calls.
        unsafe {
            succeed(mdb_env_create(&mut env));
            succeed(mdb_env_set_mapsize(env, MAP_BYTES));
            succeed(mdb_env_open(env, path.as_ptr(), MDB_NOSUBDIR, 0o600));
            succeed(mdb_txn_begin(env, null_mut(), 0, &mut writing));
            succeed(mdb_dbi_open(writing, null(), 0, &mut table));
            for n in 0..count {
                let (id, value) = (ordered_id(n), value(n, VALUE_BYTES));
                let (mut id, mut value) = (borrowed(id.as_bytes()), borrowed(&value));
                succeed(mdb_put(writing, table, &mut id, &mut value, MDB_APPEND));
            }
            succeed(mdb_txn_commit(writing));
            succeed(mdb_txn_begin(env, null_mut(), MDB_RDONLY, &mut snapshot));
        }
        Self { env, snapshot, table }
    }

    fn get(&self, id: &str) -> &[u8] {
        let mut found = borrowed(&[]);
        // SAFETY: the snapshot lives as long as `self`, and keeps what it finds mapped and unchanged.
        unsafe {
            succeed(mdb_get(self.snapshot, self.table, &mut borrowed(id.as_bytes()), &mut found));
            std::slice::from_raw_parts(found.mv_data.cast(), found.mv_size)
        }
    }

    /// Seconds a get, without copying the value.
    pub async fn get_time(&self, duration: Duration, reads: &Reads) -> f64 {
        reads.time(duration, async |read| read.check(self.get(read.id()))).await
    }
}

impl Drop for Lmdb {
    fn drop(&mut self) {
        // SAFETY: both are live, and nothing that borrows from them is.
        unsafe {
            mdb_txn_abort(self.snapshot);
            mdb_env_close(self.env);
        }
    }
}
