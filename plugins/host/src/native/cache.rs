//! Compiled code on disk, so that a restart does not compile every plugin again.
//!
//! A file is a checksum and then native code, and is named for the hash of its component. It is
//! only ever a copy: one that is missing, damaged or from another release is compiled again.

use std::path::PathBuf;
use std::{fs, io};

use crate::sandbox::{Component, Sandbox};

const PARTIAL: &str = "partial";

/// A folder that only this node writes to. What is in it will be run as native code.
pub struct Cache {
    dir: PathBuf,
}

/// Covers the name too, so that one plugin's code cannot pass for another's.
fn checksum(hash: &str, code: &[u8]) -> [u8; blake3::OUT_LEN] {
    blake3::Hasher::new().update(hash.as_bytes()).update(code).finalize().into()
}

impl Cache {
    /// The folder is made when there is something to put in it.
    pub fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    pub fn load(&self, sandbox: &Sandbox, hash: &str) -> Option<Component> {
        let file = fs::read(self.dir.join(hash)).ok()?;
        let engine = sandbox.engine();
        let (_, code) =
            file.split_first_chunk().filter(|(sum, code)| **sum == checksum(hash, code))?;
        #[expect(unsafe_code)]
        // SAFETY: Wasmtime needs bytes that it serialised, unchanged. Only `store` writes to the
        // folder, and the checksum shows them whole. It refuses those of another version or CPU.
        let code = unsafe { wasmtime::component::Component::deserialize(engine.wasmtime(), code) };
        Component::new(sandbox.clone(), engine.link(&code.ok()?).ok()?).ok()
    }

    /// One hash must not be stored by two threads at once.
    pub fn store(&self, hash: &str, component: &Component) {
        let (path, partial) = (self.dir.join(hash), self.dir.join(hash).with_extension(PARTIAL));
        let code = component.exports().code().serialize();
        let stored = code.map_err(io::Error::other).and_then(|code| {
            fs::create_dir_all(&self.dir)?;
            let mut file = fs::File::create(&partial)?;
            io::Write::write_all(&mut file, &checksum(hash, &code))?;
            io::Write::write_all(&mut file, &code)?;
            fs::rename(&partial, &path)
        });
        if let Err(cause) = stored {
            tracing::warn!("cannot cache compiled code at {}: {cause}", path.display());
            fs::remove_file(partial).ok();
        }
    }

    /// Removes the file of every hash for which `is_wanted` is false.
    pub fn retain(&self, is_wanted: impl Fn(&str) -> bool) {
        for path in fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|it| it.path()) {
            if !path.file_stem().and_then(|stem| stem.to_str()).is_some_and(&is_wanted) {
                fs::remove_file(path).ok();
            }
        }
    }
}
