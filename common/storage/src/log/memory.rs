//! A folder in memory, for tests and the simulation. It never fails and never loses a write.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;

use super::dir::{Dir, File};

#[derive(Default)]
pub struct MemoryDir(Mutex<BTreeMap<String, Arc<MemoryFile>>>);

#[derive(Default)]
struct MemoryFile(Mutex<Vec<u8>>);

impl fmt::Display for MemoryDir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("memory")
    }
}

impl Dir for MemoryDir {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.lock().keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(self.0.lock().entry(name.into()).or_default().clone())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.lock().remove(name).map(drop).ok_or(io::ErrorKind::NotFound.into())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl File for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.lock().len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut self.0.lock().get(offset as usize..).unwrap_or_default(), out)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let content = &mut *self.0.lock();
        let mut cursor = io::Cursor::new(content);
        cursor.set_position(offset);
        io::Write::write_all(&mut cursor, bytes)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.0.lock().resize(size as usize, 0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
