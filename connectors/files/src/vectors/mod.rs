//! The file of `--vectors`, in `.npy` or `.fvecs` form: one vector for each row, read in step.

mod npy;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use foreshore_model::{Error, Result, limits};

use self::npy::{Header, Number};

/// How much of a file that is stored by column is turned into rows at a time.
const BLOCK_BYTES: usize = 4 << 20;
/// Each vector of `.fvecs` follows its number of dimensions.
const PREFIX: usize = size_of::<u32>();

enum Layout {
    Fvecs,
    ByRow,
    ByColumn { start: u64, block: Vec<u8> },
}

pub struct Vectors {
    pub name: String,
    /// Unless `.fvecs` comes through a pipe.
    pub count: Option<u64>,
    pub taken: u64,
    file: BufReader<File>,
    layout: Layout,
    number: Number,
    dimensions: usize,
}

fn unreadable(cause: io::Error) -> Error {
    Error::invalid(match cause.kind() {
        io::ErrorKind::UnexpectedEof => "it is empty or cut short; copy it again".into(),
        _ => format!("cannot read it: {cause}"),
    })
}

impl Vectors {
    pub fn open(path: &Path) -> Result<Self> {
        Self::start(path).map_err(|error| error.context(path.display()))
    }

    fn start(path: &Path) -> Result<Self> {
        let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
        let metadata = file.get_ref().metadata().map_err(unreadable)?;
        let mut start = [0; PREFIX];
        file.read_exact(&mut start).map_err(unreadable)?;

        let (layout, number, dimensions, count, header_len) = if start == npy::MAGIC {
            let Header { number, rows, dimensions, by_column, len } = Header::read(&mut file)?;
            let layout = match by_column {
                true => Layout::ByColumn { start: len, block: Vec::new() },
                false => Layout::ByRow,
            };
            (layout, number, dimensions, Some(rows), len)
        } else {
            (Layout::Fvecs, Number::LITTLE_F32, fvecs_dimensions(path, start)?, None, 0)
        };
        limits::VECTOR.check(dimensions)?;
        if dimensions == 0 {
            return Err(Error::invalid("its vectors have no components"));
        }
        let name = path.display().to_string();
        let mut this = Self { name, count, taken: 0, file, layout, number, dimensions };
        if metadata.is_file() {
            this.measure(metadata.len().saturating_sub(header_len))?;
        } else if matches!(this.layout, Layout::ByColumn { .. }) {
            return Err(Error::invalid("it is in Fortran order, which cannot be read from a pipe"));
        }
        Ok(this)
    }

    /// Finds a file that is cut short before any of it is used.
    fn measure(&mut self, len: u64) -> Result<()> {
        let prefix = if matches!(self.layout, Layout::Fvecs) { PREFIX } else { 0 };
        let each = (prefix + self.vector_bytes()) as u64;
        let count = *self.count.get_or_insert(len.div_ceil(each));
        if count.checked_mul(each) == Some(len) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "it is damaged or cut short: {count} vectors of {} dimensions do not take {len} bytes",
            self.dimensions
        )))
    }

    fn vector_bytes(&self) -> usize {
        self.dimensions * self.number.size
    }

    pub fn next(&mut self) -> Result<Option<Vec<f32>>> {
        let place = |this: &Self| format!("vector {} of {}", this.taken + 1, this.name);
        let vector = self.read().map_err(|error| error.context(place(self)))?;
        self.taken += u64::from(vector.is_some());
        Ok(vector)
    }

    /// How many there are in all. It may have to read them to tell.
    pub fn total(&mut self) -> Result<u64> {
        while self.count.is_none() && self.next()?.is_some() {}
        Ok(self.count.unwrap_or(self.taken))
    }

    fn read(&mut self) -> Result<Option<Vec<f32>>> {
        if self.count == Some(self.taken) {
            return Ok(None);
        }
        let (number, vector_bytes) = (self.number, self.vector_bytes());
        match &mut self.layout {
            Layout::ByColumn { start, block } => {
                let (rows, most) = (self.count.unwrap_or(0), (BLOCK_BYTES / vector_bytes) as u64);
                let first = self.taken - self.taken % most;
                let column_bytes = most.min(rows - first) as usize * number.size;
                if first == self.taken {
                    block.resize(column_bytes * self.dimensions, 0);
                    for (column, bytes) in (0..).zip(block.chunks_mut(column_bytes)) {
                        let offset = *start + (column * rows + first) * number.size as u64;
                        self.file.get_ref().read_exact_at(bytes, offset).map_err(unreadable)?;
                    }
                }
                let at = (self.taken - first) as usize * number.size;
                let component = |column: &[u8]| number.read(&column[at..at + number.size]);
                return Ok(Some(block.chunks(column_bytes).map(component).collect()));
            }
            // The first prefix was read on opening.
            Layout::Fvecs if self.taken > 0 => {
                if self.file.fill_buf().map_err(unreadable)?.is_empty() {
                    return Ok(None);
                }
                let mut prefix = [0; PREFIX];
                self.file.read_exact(&mut prefix).map_err(unreadable)?;
                let (found, first) = (u32::from_le_bytes(prefix), self.dimensions);
                if found as usize != first {
                    return Err(Error::invalid(format!(
                        "it has {found} dimensions, and the first {first}"
                    )));
                }
            }
            Layout::Fvecs | Layout::ByRow => {}
        }
        let mut bytes = vec![0; vector_bytes];
        self.file.read_exact(&mut bytes).map_err(unreadable)?;
        Ok(Some(bytes.chunks(number.size).map(|bytes| number.read(bytes)).collect()))
    }
}

/// `.fvecs` has no mark of its own, so this is where other kinds of file are turned away.
fn fvecs_dimensions(path: &Path, start: [u8; PREFIX]) -> Result<usize> {
    let dimensions = u32::from_le_bytes(start) as usize;
    let is_sibling = path.extension().is_some_and(|it| it == "ivecs" || it == "bvecs");
    Err(Error::invalid(match start {
        _ if is_sibling => "it holds integers; convert it to .npy or .fvecs",
        [b'P', b'K', ..] => "it is an archive, such as .npz or .pt; save the array with `np.save`",
        [0x1f, 0x8b, ..] => "it is gzipped; unpack it first",
        _ if dimensions <= limits::VECTOR.max => return Ok(dimensions),
        _ => "it is neither .npy nor .fvecs; for vectors that are in the rows, use --vector COL",
    }))
}

/// A list as JSON, Python, NumPy or PostgreSQL writes one in a cell: `[1, 2]`, `[1. 2.]`, `{1,2}`.
/// None if `text` is in no brackets.
pub fn list(text: &str) -> Option<Result<Vec<f32>, String>> {
    let inside = [('[', ']'), ('(', ')'), ('{', '}')]
        .into_iter()
        .find_map(|(open, close)| text.trim().strip_prefix(open)?.strip_suffix(close))?;
    let words: Vec<_> = match inside.contains(',') {
        true => inside.split(',').map(str::trim).collect(),
        false => inside.split_whitespace().collect(),
    };
    let component = |word: &&str| match (*word, word.parse()) {
        (_, Ok(component)) => Ok(component),
        ("...", _) => {
            Err("the list was shortened with ... when it was saved; save it whole".into())
        }
        _ => Err(format!("{} in the list is not a number", super::shown(word))),
    };
    // A lone number in parentheses is an accountant's negative one.
    (words.len() > 1 || !text.contains('(')).then(|| words.iter().map(component).collect())
}
