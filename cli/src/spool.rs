//! Output that never keeps its writer waiting for long.
//!
//! A node releases a snapshot that is not being read. So once the reader of the output pauses, as
//! a pager does, the rest goes to a temporary file, and from there to the reader at the end.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;

/// Well within the time for which a node keeps a snapshot that is not read.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Spool<W> {
    /// The write in progress, on a blocking thread that returns the output when it is done.
    writing: JoinHandle<io::Result<W>>,
    overflow: Option<File>,
    longest_pause: Duration,
}

impl<W: Write + Send + 'static> Spool<W> {
    pub fn new(output: W) -> Self {
        let writing = tokio::spawn(async { Ok(output) });
        Self { writing, overflow: None, longest_pause: LONGEST_PAUSE }
    }

    pub async fn write(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        if let Some(file) = &mut self.overflow {
            return file.write_all(&bytes);
        }
        let Ok(written) = timeout(self.longest_pause, &mut self.writing).await else {
            return self.overflow.insert(tempfile::tempfile()?).write_all(&bytes);
        };
        let mut output = written??;
        self.writing = spawn_blocking(move || {
            output.write_all(&bytes).and_then(|()| output.flush()).map(|()| output)
        });
        Ok(())
    }

    /// Writes the last bytes, and waits until the reader has taken everything.
    pub async fn finish(self, bytes: Vec<u8>) -> io::Result<()> {
        let (mut output, overflow) = (self.writing.await??, self.overflow);
        let rest = spawn_blocking(move || {
            if let Some(mut file) = overflow {
                file.rewind()?;
                io::copy(&mut file, &mut output)?;
            }
            output.write_all(&bytes).and_then(|()| output.flush())
        });
        rest.await?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reader_that_pauses_holds_up_no_write_and_gets_everything_in_order() {
        let (reader, writer) = io::pipe().unwrap();
        let mut spool = Spool { longest_pause: Duration::from_millis(10), ..Spool::new(writer) };
        let parts = ["a", "b", "c", "d"].map(|letter| letter.repeat(1 << 20));
        for part in &parts[..3] {
            spool.write(part.clone().into()).await.unwrap();
        }
        let reading = spawn_blocking(|| io::read_to_string(reader).unwrap());
        spool.finish(parts[3].clone().into()).await.unwrap();
        assert!(reading.await.unwrap() == parts.concat());
    }
}
