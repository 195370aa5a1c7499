//! Turns the bytes of a file into operations, and items into CSV.
//!
//! ```text
//! source -> decode -> text -> table or objects -> mapping
//! (bytes)   (UTF-8)  (lines)       (rows)         (operations)
//! ```
//!
//! A file is read three times, in bounded memory:
//!
//! 1. [`Reader::open`] learns what the flags leave open: the format, the header, the type of each
//!    column, the decimal mark and the order of dates.
//! 2. [`Reader::check`] looks for rows that read two ways or would overwrite each other.
//! 3. [`Reader::next_op`] gives the operations.
//!
//! What the file does not settle is never guessed: the error names the line and a flag.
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
mod presence;
mod repeats;
pub mod sheet;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod time;
mod types;
mod vectors;

use std::fmt::Display;
use std::rc::Rc;

use bytes::Bytes;
pub use encoding_rs::Encoding;
use foreshore_model::{Error, Mode, Namespace, Op, Result, Vector};

use self::cells::Cells;
use self::decode::Decoded;
pub use self::encoding::{decode, encoding_named};
use self::mapping::Mapping;
use self::objects::Objects;
use self::options::FileFormat;
pub use self::options::Options;
use self::repeats::Repeats;
pub use self::source::Source;
use self::table::Table;
use self::text::Text;
use self::vectors::Vectors;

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

    /// [`Rows::next`] replaces this with a fault that names the encoding.
    fn not_utf8() -> Self {
        Self::new("the row is not UTF-8")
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
    /// Starts a pass over the file.
    fn open(source: &Source, options: &Options, notify: &Notify) -> Result<Self> {
        let mut text = Text::new(Decoded::open(source, options.encoding)?);
        text.skip_lines(options.skip_lines)?;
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
        let (row, charset) = match self {
            Self::Table(table) => (table.next()?, table.charset()),
            Self::Objects(objects) => (objects.next()?, objects.charset()),
        };
        Ok(row.map(|row| match charset.check(&row.origin.text).err() {
            Some(error) => Row { content: Err(Fault::ambiguous(error.message())), ..row },
            None => row,
        }))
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
    source: Source,
    options: Options,
    mode: Mode,
    rows: Rows,
    mapping: Mapping,
    vectors: Option<Vectors>,
    /// How many rows the file has, if it has vectors.
    count: u64,
}

impl Reader {
    pub fn open(
        source: Source,
        namespace: &Namespace,
        options: &Options,
        notify: &Notify,
    ) -> Result<Self> {
        let vectors = options.vectors.as_deref().map(Vectors::open).transpose()?;
        let mut rows = Rows::open(&source, options, notify)?;
        let mut mapping = Mapping::new(namespace, options, rows.header())?;
        let (mut count, mut first_bad) = (0, None);
        while (vectors.is_some() || mapping.is_learning())
            && let Some(row) = rows.next()?
        {
            mapping.learn(&row);
            count += 1;
            if let (None, Err(fault)) = (&first_bad, row.content) {
                first_bad = Some(format!(". Line {} counts too: {}", row.origin.line, fault.why));
            }
        }
        mapping.settle(notify)?;
        if let Some(vectors) = &vectors
            && let Some(other) = vectors.count.filter(|other| *other != count)
        {
            let error = out_of_step(count, other, vectors);
            return Err(Error::invalid(format!("{error}{}", first_bad.unwrap_or_default())));
        }
        rows = Rows::open(&source, options, &silent())?;
        let (options, mode) = (options.clone(), namespace.mode);
        Ok(Self { source, options, mode, rows, mapping, vectors, count })
    }

    /// Fails if a row needs a flag, so that the import stops before it writes. Otherwise returns
    /// how many rows name the same item as an earlier one.
    ///
    /// With `sets_aside`, the caller goes on past bad rows, and an ambiguous row is one of those.
    pub fn check(&self, sets_aside: bool) -> Result<u64> {
        let mut rows = Rows::open(&self.source, &self.options, &silent())?;
        let mut repeats = Repeats::new(self.mode);
        while let Some(row) = rows.next()? {
            match self.mapping.op(&row) {
                Ok(op) => repeats.add(&op, row.origin.line)?,
                Err(_) if sets_aside => {}
                Err(fault) if fault.ambiguous => return Err(at_line(row.origin.line, fault.why)),
                // The import will end at this row.
                Err(_) => break,
            }
        }
        let (count, conflict) = repeats.finish()?;
        match conflict.filter(|_| !self.options.allow_repeats) {
            Some(conflict) => Err(conflict.error(&self.options)),
            None => Ok(count),
        }
    }

    /// The columns that are stored as text though some of their cells are plain numbers, for a
    /// message. A few of the file's rows, imported on their own, need them named with `--text`.
    pub fn mixed_columns(&self) -> Option<String> {
        let names = self.mapping.mixed_columns();
        (!names.is_empty()).then(|| listed(names.into_iter()))
    }

    /// What must stand above some of this file's rows for them to be imported on their own.
    pub fn preamble(&self) -> Bytes {
        self.rows.header().map(|header| header.preamble.clone()).unwrap_or_default()
    }

    /// The inner error concerns one row. After the outer one, no more can be read.
    pub fn next_op(&mut self) -> Result<Option<(Origin, Result<Op>)>> {
        let row = self.rows.next()?;
        let vector = self.vector_for(row.is_some())?;
        Ok(row.map(|row| {
            let op = self.mapping.op(&row).and_then(|op| self.attach(op, vector));
            (row.origin, op.map_err(|fault| Error::invalid(fault.why)))
        }))
    }

    /// Every row takes a vector, a bad one or a delete too, and the two files must end together.
    fn vector_for(&mut self, has_row: bool) -> Result<Option<Vec<f32>>> {
        let Some(vectors) = &mut self.vectors else { return Ok(None) };
        let vector = vectors.next()?;
        if vector.is_some() == has_row {
            return Ok(vector);
        }
        Err(out_of_step(self.count, vectors.total()?, vectors))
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

/// For the passes after the first, which would repeat its notes.
fn silent() -> Notify {
    Rc::new(drop)
}

/// What the rows so far say about one question.
#[derive(Clone, Copy, Default, PartialEq)]
enum Evidence<T> {
    #[default]
    None,
    Unanimous(T),
    Mixed,
}

impl<T: Copy + PartialEq> Evidence<T> {
    fn add(&mut self, answers: impl IntoIterator<Item = T>) {
        for answer in answers {
            let agrees = *self == Self::None || *self == Self::Unanimous(answer);
            *self = if agrees { Self::Unanimous(answer) } else { Self::Mixed };
        }
    }

    fn answer(self) -> Option<T> {
        if let Self::Unanimous(answer) = self { Some(answer) } else { None }
    }
}
