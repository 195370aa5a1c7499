//! Turns the bytes of a file into operations.
//!
//! ```text
//! decode -> text -> table or objects -> mapping
//! (UTF-8)  (lines)       (rows)         (operations)
//! ```
//!
//! What the flags leave open is worked out from the start of the file: its format, its header, its
//! decimal mark and the order of its dates. What the file does not settle is never guessed.
//!
//! Nothing here knows of a node.

mod cells;
mod date;
mod decode;
mod delete_when;
mod encoding;
mod fields;
mod header;
mod mapping;
mod number;
mod objects;
mod options;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod time;
mod vectors;

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::Read;
use std::rc::Rc;

use bytes::Bytes;
use foreshore_model::{Error, Namespace, Op, Result, Vector};

use self::cells::Cells;
use self::decode::Decoded;
pub use self::encoding::Converter;
use self::mapping::Mapping;
use self::objects::Objects;
use self::options::FileFormat;
pub use self::options::Options;
use self::table::Table;
use self::text::Text;
use self::vectors::Vectors;

/// Conventions are learned from this many rows, or this many bytes if that comes first.
const SAMPLE_ROWS: usize = 10_000;
const SAMPLE_BYTES: usize = 1 << 20;

/// Tells the user of something that was worked out or left out on their behalf.
pub type Notify = Rc<dyn Fn(String)>;

/// Where a row stands in the file, and its text there.
#[derive(Clone, Debug)]
pub struct Origin {
    pub line: u64,
    /// About where it ends in the file as that is stored, compressed or not.
    pub end: u64,
    pub text: Bytes,
}

/// Why one row cannot be imported.
#[derive(Clone, Debug, PartialEq)]
struct Fault {
    why: String,
    /// The row is sound, but reads two ways until a flag says which.
    ambiguous: bool,
}

impl Fault {
    fn new(why: impl Into<String>) -> Self {
        Self { why: why.into(), ambiguous: false }
    }

    fn ambiguous(why: impl Into<String>) -> Self {
        Self { why: why.into(), ambiguous: true }
    }

    fn not_utf8() -> Self {
        Self::new(
            "the row has bytes that do not fit the encoding of the rest of the file; \
             retype them, or name the file's encoding with --encoding",
        )
    }

    fn context(self, place: impl Display) -> Self {
        Self { why: format!("{place}: {}", self.why), ..self }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::new(error.message())
    }
}

struct Row {
    origin: Origin,
    content: Result<Content, Fault>,
}

enum Content {
    Cells(Cells),
    /// The row's text is one JSON value.
    Json,
}

enum Rows {
    Table(Table),
    Objects(Objects),
}

impl Rows {
    fn detect(mut text: Text, options: &Options, notify: &Notify) -> Result<Self> {
        let start = text.peek(header::SEARCH_BYTES)?;
        if start.trim_ascii().is_empty() {
            notify("the file is empty".into());
            return Ok(Self::Objects(Objects::new(text)));
        }
        let is_json = match options.format {
            Some(format) => format == FileFormat::Json,
            None => objects::looks_like_json(start),
        };
        Ok(if is_json {
            Self::Objects(Objects::new(text))
        } else {
            Self::Table(Table::open(text, options, notify.clone())?)
        })
    }

    fn next(&mut self) -> Result<Option<Row>> {
        match self {
            Self::Table(table) => table.next(),
            Self::Objects(objects) => objects.next(),
        }
    }

    fn header(&self) -> Option<&header::Header> {
        match self {
            Self::Table(table) => Some(table.header()),
            Self::Objects(_) => None,
        }
    }
}

/// The operation that each row of a file stands for.
pub struct Reader {
    rows: Rows,
    sample: VecDeque<Row>,
    /// What stopped the reading of the sample, to be reported after the rows before it.
    broken: Option<Error>,
    mapping: Mapping,
    vectors: Option<Vectors>,
}

impl Reader {
    pub fn open(
        bytes: impl Read + 'static,
        namespace: &Namespace,
        options: &Options,
        notify: &Notify,
    ) -> Result<Self> {
        let vectors = options.vectors.as_deref().map(Vectors::open).transpose()?;
        let text = Text::new(Decoded::open(bytes, options.encoding, notify.clone())?);
        let mut rows = Rows::detect(text, options, notify)?;
        let (mut sample, mut size, mut broken) = (Vec::new(), 0, None);
        while sample.len() < SAMPLE_ROWS && size < SAMPLE_BYTES {
            let Ok(Some(row)) = rows.next().map_err(|error| broken = Some(error)) else { break };
            size += row.origin.text.len();
            sample.push(row);
        }
        let mapping = Mapping::learn(namespace, options, rows.header(), &sample, notify)?;
        // Rows and vectors that are out of step are all suspect, so say so now if it can be known.
        let (read, is_whole) =
            (sample.len() as u64, sample.len() < SAMPLE_ROWS && size < SAMPLE_BYTES);
        if let Some(vectors) = vectors.as_ref().filter(|_| is_whole && broken.is_none())
            && let Some(count) = vectors.count.filter(|count| *count != read)
        {
            let bad = sample.iter().find_map(|row| Some((row.origin.line, mapping.op(row).err()?)));
            let suspect =
                bad.map(|(line, fault)| format!(". Line {line} counts too: {}", fault.why));
            let error = out_of_step(read, count, vectors);
            return Err(Error::invalid(format!("{error}{}", suspect.unwrap_or_default())));
        }
        Ok(Self { rows, sample: sample.into(), broken, mapping, vectors })
    }

    /// Fails if any of the first rows needs a flag, so that the import stops before it writes.
    pub fn check_unambiguous(&self) -> Result<()> {
        self.sample.iter().try_for_each(|row| match self.mapping.op(row) {
            Err(fault) if fault.ambiguous => Err(at_line(row.origin.line, fault.why)),
            _ => Ok(()),
        })
    }

    /// What must stand above some of this file's rows for them to be imported on their own.
    pub fn preamble(&self) -> Bytes {
        self.rows.header().map(|header| header.preamble.clone()).unwrap_or_default()
    }

    /// The inner error concerns one row. After the outer one, no more can be read.
    pub fn next_op(&mut self) -> Result<Option<(Origin, Result<Op>)>> {
        let row = self.next_row()?;
        let vector = self.vector_for(row.is_some())?;
        Ok(row.map(|row| {
            let op = self.mapping.op(&row).and_then(|op| self.attach(op, vector));
            (row.origin, op.map_err(|fault| Error::invalid(fault.why)))
        }))
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        match self.sample.pop_front() {
            Some(row) => Ok(Some(row)),
            None => self.broken.take().map_or_else(|| self.rows.next(), Err),
        }
    }

    /// Every row takes a vector, a bad one or a delete too, and the two files must end together.
    fn vector_for(&mut self, has_row: bool) -> Result<Option<Vec<f32>>> {
        let Some(vectors) = &mut self.vectors else { return Ok(None) };
        let (mut rows, vector) = (vectors.taken + u64::from(has_row), vectors.next()?);
        if vector.is_some() == has_row {
            return Ok(vector);
        }
        let count = vectors.total()?;
        while has_row && self.next_row()?.is_some() {
            rows += 1;
        }
        Err(out_of_step(rows, count, self.vectors.as_ref().expect("it was there above")))
    }

    fn attach(&self, mut op: Op, components: Option<Vec<f32>>) -> Result<Op, Fault> {
        if let (Op::Put(put), Some(components), Some(vectors)) =
            (&mut op, components, &self.vectors)
        {
            let place =
                || format!("item {}: vector {} of {}", shown(&put.id), vectors.taken, vectors.name);
            put.vector = Some(finite(&components).map_err(|fault| fault.context(place()))?);
        }
        Ok(op)
    }
}

fn out_of_step(rows: u64, count: u64, vectors: &Vectors) -> Error {
    Error::invalid(format!(
        "the file has {rows} rows and {} has {count} vectors; each row needs one, in the same order",
        vectors.name
    ))
}

fn finite(components: &[f32]) -> Result<Vector, Fault> {
    match components.iter().position(|component| !component.is_finite()) {
        None => Ok(components.into()),
        Some(at) => Err(Fault::new(format!(
            "component {} is NaN, infinite, or too large for a 32-bit float",
            at + 1
        ))),
    }
}

fn at_line(line: u64, why: impl Display) -> Error {
    Error::invalid(format!("line {line}: {why}"))
}

/// A user's text for a message: quoted, escaped and cut short.
fn shown(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MOST: usize = 30;
    let name = |(at, name)| if at < MOST { shown(name) } else { "...".into() };
    names.take(MOST + 1).enumerate().map(name).collect::<Vec<_>>().join(", ")
}

/// The one answer that all the evidence gives, if there is any and it agrees.
fn unanimous<T: PartialEq>(mut evidence: impl Iterator<Item = T>) -> Option<T> {
    evidence.next().filter(|first| evidence.all(|other| other == *first))
}
