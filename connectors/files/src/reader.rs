//! Drives the three passes over a file: inference, checking, and producing operations.

use bytes::Bytes;
use foreshore_model::{Error, Mode, Namespace, Op, Result};

use crate::error::{Notify, RowError, at_line, silent};
use crate::header::{Header, SEARCH_BYTES};
use crate::input::{Origin, Source, TextWindow};
use crate::json_rows::{JsonRows, looks_like_json};
use crate::mapping::Mapping;
use crate::options::{FileFormat, Options};
use crate::repeats::Repeats;
use crate::row::Row;
use crate::table::Table;
use crate::text::{listed, shown};
use crate::vectors::{Vectors, finite};

/// One pass over the rows of a file in either format.
pub enum Rows {
    Table(Table),
    JsonRows(JsonRows),
}

impl Rows {
    /// Starts a pass over the file.
    pub fn open(source: &Source, options: &Options, notify: &Notify) -> Result<Self> {
        let mut text = TextWindow::open(source, options.encoding)?;
        text.skip_lines(options.skip_lines)?;
        let start = text.peek(SEARCH_BYTES)?;
        if start.trim_ascii().is_empty() {
            notify("the file is empty".into());
            return Ok(Self::JsonRows(JsonRows::new(text)));
        }
        let is_json = match options.format {
            Some(format) => format == FileFormat::Json,
            None => looks_like_json(start),
        };
        Ok(if is_json {
            Self::JsonRows(JsonRows::new(text))
        } else {
            Self::Table(Table::open(text, options, notify.clone())?)
        })
    }

    pub fn next(&mut self) -> Result<Option<Row>> {
        let (row, charset) = match self {
            Self::Table(table) => (table.next()?, table.text.charset),
            Self::JsonRows(objects) => (objects.next()?, objects.text.charset),
        };
        Ok(row.map(|row| match charset.check(&row.origin.text).err() {
            Some(error) => Row { content: Err(RowError::ambiguous(error.message())), ..row },
            None => row,
        }))
    }

    fn header(&self) -> Option<&Header> {
        match self {
            Self::Table(table) => Some(&table.header),
            Self::JsonRows(_) => None,
        }
    }
}

/// Reads a file as one operation for each row.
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
        while (vectors.is_some() || mapping.needs_more_rows())
            && let Some(row) = rows.next()?
        {
            mapping.observe(&row);
            count += 1;
            if let (None, Err(error)) = (&first_bad, row.content) {
                first_bad = Some(format!(". Line {} counts too: {}", row.origin.line, error.why));
            }
        }
        mapping.resolve(notify)?;
        if let Some(vectors) = &vectors
            && let Some(other) = vectors.count.filter(|other| *other != count)
        {
            let error = count_mismatch(count, other, vectors);
            return Err(Error::invalid(format!("{error}{}", first_bad.unwrap_or_default())));
        }
        rows = Rows::open(&source, options, &silent())?;
        let (options, mode) = (options.clone(), namespace.mode);
        Ok(Self { source, options, mode, rows, mapping, vectors, count })
    }

    /// Fails if a row needs a flag, so that the import stops before it writes. Otherwise returns
    /// how many rows name the same item as an earlier one.
    ///
    /// With `skips_bad_rows`, the caller continues past bad rows, including ambiguous ones.
    pub fn check(&self, skips_bad_rows: bool) -> Result<u64> {
        let mut rows = Rows::open(&self.source, &self.options, &silent())?;
        let mut repeats = Repeats::new(self.mode);
        while let Some(row) = rows.next()? {
            match self.mapping.op(&row) {
                Ok(op) => repeats.add(&op, row.origin.line)?,
                Err(_) if skips_bad_rows => {}
                Err(error) if error.ambiguous => return Err(at_line(row.origin.line, error.why)),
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

    /// The header lines that a file of some of these rows needs in order to be imported.
    pub fn preamble(&self) -> Bytes {
        self.rows.header().map(|header| header.preamble.clone()).unwrap_or_default()
    }

    /// The inner error concerns one row. After the outer one, no more can be read.
    pub fn next_op(&mut self) -> Result<Option<(Origin, Result<Op>)>> {
        let row = self.rows.next()?;
        let vector = self.vector_for(row.is_some())?;
        Ok(row.map(|row| {
            let op = self.mapping.op(&row).and_then(|op| self.attach(op, vector));
            (row.origin, op.map_err(|error| Error::invalid(error.why)))
        }))
    }

    /// Every row consumes a vector, even a bad row or a delete. The two files must end together.
    fn vector_for(&mut self, has_row: bool) -> Result<Option<Vec<f32>>> {
        let Some(vectors) = &mut self.vectors else { return Ok(None) };
        let vector = vectors.next()?;
        if vector.is_some() == has_row {
            return Ok(vector);
        }
        Err(count_mismatch(self.count, vectors.total()?, vectors))
    }

    fn attach(&self, mut op: Op, components: Option<Vec<f32>>) -> Result<Op, RowError> {
        if let (Op::Put(put), Some(components), Some(vectors)) =
            (&mut op, components, &self.vectors)
        {
            let place =
                || format!("item {}: vector {} of {}", shown(&put.id), vectors.taken, vectors.name);
            put.vector = Some(finite(&components).map_err(|error| error.context(place()))?);
        }
        Ok(op)
    }
}

fn count_mismatch(rows: u64, count: u64, vectors: &Vectors) -> Error {
    Error::invalid(format!(
        "the file has {rows} rows and {} has {count} vectors; each row needs one, in the same order",
        vectors.name
    ))
}
