//! Reads the file of `--vectors`, which has one vector for each row, and lists of numbers in cells.
//!
//! `.fvecs` repeats a 32-bit length followed by that many floats. NumPy's `.npy` has a text header
//! that gives the element type, shape and order, followed by the raw array. Both are streamed.
//!
//! The `.npy` header is parsed here because the file is untrusted. The `npyz` crate allocates
//! whatever length the header claims, and parses it in time exponential in the nesting of its
//! brackets.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use foreshore_model::{Error, Result, Vector, limits};

use crate::error::RowError;
use crate::text::shown;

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
    /// Unknown for `.fvecs` from a pipe.
    pub count: Option<u64>,
    pub taken: u64,
    file: BufReader<File>,
    layout: Layout,
    dtype: Dtype,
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

        let (layout, dtype, dimensions, count, header_len) = if start == NPY_MAGIC {
            let NpyHeader { dtype, rows, dimensions, by_column, len } = NpyHeader::read(&mut file)?;
            let layout = match by_column {
                true => Layout::ByColumn { start: len, block: Vec::new() },
                false => Layout::ByRow,
            };
            (layout, dtype, dimensions, Some(rows), len)
        } else {
            (Layout::Fvecs, Dtype::LITTLE_F32, fvecs_dimensions(path, start)?, None, 0)
        };
        limits::VECTOR.check(dimensions)?;
        if dimensions == 0 {
            return Err(Error::invalid("its vectors have no components"));
        }
        let name = path.display().to_string();
        let mut this = Self { name, count, taken: 0, file, layout, dtype, dimensions };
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
        self.dimensions * self.dtype.size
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
        let (dtype, vector_bytes) = (self.dtype, self.vector_bytes());
        match &mut self.layout {
            Layout::ByColumn { start, block } => {
                let (rows, most) = (self.count.unwrap_or(0), (BLOCK_BYTES / vector_bytes) as u64);
                let first = self.taken - self.taken % most;
                let column_bytes = most.min(rows - first) as usize * dtype.size;
                if first == self.taken {
                    block.resize(column_bytes * self.dimensions, 0);
                    for (column, bytes) in (0..).zip(block.chunks_mut(column_bytes)) {
                        let offset = *start + (column * rows + first) * dtype.size as u64;
                        self.file.get_ref().read_exact_at(bytes, offset).map_err(unreadable)?;
                    }
                }
                let at = (self.taken - first) as usize * dtype.size;
                let component = |column: &[u8]| dtype.read(&column[at..at + dtype.size]);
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
        Ok(Some(bytes.chunks(dtype.size).map(|bytes| dtype.read(bytes)).collect()))
    }
}

/// `.fvecs` has no magic number, so this is where other formats are rejected.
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
        _ => Err(format!("{} in the list is not a number", shown(word))),
    };
    // A lone number in parentheses is an accountant's negative one.
    (words.len() > 1 || !text.contains('(')).then(|| words.iter().map(component).collect())
}

pub fn finite(components: &[f32]) -> Result<Vector, RowError> {
    match components.iter().position(|component| !component.is_finite()) {
        None => Ok(components.into()),
        Some(at) => Err(RowError::new(format!(
            "component {} is NaN, infinite, or too large for a 32-bit float",
            at + 1
        ))),
    }
}

const NPY_MAGIC: &[u8] = b"\x93NUM";
/// Far more than any array of plain numbers needs.
const MAX_HEADER_BYTES: u32 = 64 << 10;

#[derive(Clone, Copy)]
enum Kind {
    Float,
    Signed,
    Unsigned,
}

/// The array's element type.
#[derive(Clone, Copy)]
struct Dtype {
    kind: Kind,
    size: usize,
    big_endian: bool,
}

impl Dtype {
    const LITTLE_F32: Self = Self { kind: Kind::Float, size: 4, big_endian: false };

    /// From NumPy's name for it, such as `<f4`.
    fn named(name: &str) -> Option<Self> {
        let &[order @ (b'<' | b'>' | b'|'), kind, size] = name.as_bytes() else { return None };
        let kind = match (kind, size) {
            (b'f', b'2' | b'4' | b'8') => Kind::Float,
            (b'i', b'1' | b'2' | b'4' | b'8') => Kind::Signed,
            (b'u', b'1' | b'2' | b'4' | b'8') => Kind::Unsigned,
            _ => return None,
        };
        Some(Self { kind, size: (size - b'0').into(), big_endian: order == b'>' })
    }

    fn read(self, bytes: &[u8]) -> f32 {
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        let bits = match self.big_endian {
            true => bytes.iter().fold(0, append),
            false => bytes.iter().rev().fold(0, append),
        };
        let unused = 64 - 8 * self.size;
        match (self.kind, self.size) {
            (Kind::Float, 2) => f16_to_f32(bits as u16),
            (Kind::Float, 4) => f32::from_bits(bits as u32),
            (Kind::Float, _) => f64::from_bits(bits) as f32,
            (Kind::Signed, _) => ((bits << unused).cast_signed() >> unused) as f32,
            (Kind::Unsigned, _) => bits as f32,
        }
    }
}

/// The value of a 16-bit float: a sign, five bits of exponent and ten of fraction.
fn f16_to_f32(half: u16) -> f32 {
    let (exponent, fraction) = (i32::from(half >> 10 & 0x1f), f32::from(half & 0x3ff));
    let size = match exponent {
        0 => fraction * 2f32.powi(-24),
        0x1f if fraction == 0.0 => f32::INFINITY,
        0x1f => f32::NAN,
        _ => (1024.0 + fraction) * 2f32.powi(exponent - 25),
    };
    if half >> 15 == 1 { -size } else { size }
}

struct NpyHeader {
    dtype: Dtype,
    rows: u64,
    dimensions: usize,
    /// Column-major (Fortran) order, which pandas often saves.
    by_column: bool,
    /// Where the numbers start.
    len: u64,
}

impl NpyHeader {
    /// Reads what follows [`NPY_MAGIC`].
    fn read(file: &mut impl Read) -> Result<Self> {
        let damaged = || Error::invalid("its .npy header is damaged; save the array again");
        let (mut version, mut len) = ([0; 4], [0; 4]);
        file.read_exact(&mut version).map_err(unreadable)?;
        let len_bytes = match version {
            [b'P', b'Y', 1, _] => 2,
            [b'P', b'Y', 2 | 3, _] => 4,
            _ => return Err(damaged()),
        };
        file.read_exact(&mut len[..len_bytes]).map_err(unreadable)?;
        let len = Some(u32::from_le_bytes(len)).filter(|len| *len <= MAX_HEADER_BYTES);
        let mut text = vec![0; len.ok_or_else(damaged)? as usize];
        file.read_exact(&mut text).map_err(unreadable)?;
        let len = (NPY_MAGIC.len() + version.len() + len_bytes + text.len()) as u64;

        // A Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
        let text = String::from_utf8_lossy(&text).replace(['\'', '"', ' '], "");
        let field = |name: &str, end: &[char]| {
            let value = text.split_once(name).and_then(|(_, rest)| rest.split(end).next());
            value.ok_or_else(damaged)
        };
        let name = field("descr:", &[',', '}'])?;
        let dtype = Dtype::named(name).ok_or_else(|| {
            Error::invalid(format!(
                "it holds {}, and not plain numbers; save `np.stack(vectors).astype('float32')`",
                shown(name)
            ))
        })?;
        let shape = field("shape:(", &[')'])?;
        let sizes = shape.split_terminator(',').map(|size| size.trim_end_matches('L').parse());
        let [rows, dimensions] = sizes.collect::<Result<Vec<u64>, _>>().map_err(|_| damaged())?[..]
        else {
            return Err(Error::invalid(format!(
                "its shape is ({shape}), and not (rows, dimensions); save `array.reshape(rows, -1)`"
            )));
        };
        let by_column = field("fortran_order:", &[',', '}'])? == "True";
        Ok(Self {
            dtype,
            rows,
            dimensions: dimensions.try_into().unwrap_or(usize::MAX),
            by_column,
            len,
        })
    }
}

#[cfg(test)]
mod tests;
