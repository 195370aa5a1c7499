//! Converts each row to a put or a delete.
//!
//! With `--id`, the flags say which columns give the id, key, timestamp and vector, and the whole
//! row becomes the JSON value. Without it, the file must be an export, and each row restores one
//! item.

use bytes::Bytes;
use foreshore_json::fields::{ItemFields, Object};
use foreshore_model::item_json::{self, write_json};
use foreshore_model::{
    Delete, Error, Expiry, Format, Namespace, Op, Put, Result, Timestamp, Vector, json,
};

use crate::cells::Cells;
use crate::delete_when::DeleteWhen;
use crate::error::{Notify, RowError};
use crate::header::Header;
use crate::infer::number::Numbers;
use crate::infer::time::Times;
use crate::infer::types::Types;
use crate::options::{Decimal, Options};
use crate::presence::Presence;
use crate::row::{Column, Content, Field, Fields, Row, find_field, json_text};
use crate::sheet::Layout;
use crate::text::shown;
use crate::vectors::{finite, list};

pub struct Mapping {
    ns: String,
    format: Format,
    /// Empty when the rows are exported items.
    id: Vec<Column>,
    key: Option<Column>,
    timestamp: Option<Column>,
    number: Vec<Column>,
    text: Vec<Column>,
    vector: Vec<Column>,
    delete_when: Option<DeleteWhen>,
    stored: Vec<Stored>,
    /// Set if `export` wrote the table.
    sheet: Option<Layout>,
    /// For any other table.
    types: Option<Types>,
    /// For JSON.
    presence: Presence,
    numbers: Numbers,
    times: Times,
}

/// How a column of a table goes into the value.
struct Stored {
    /// `"name":`
    label: Vec<u8>,
    /// A column without a title is left out where it is empty.
    titled: bool,
    /// Its place among the `--number` columns.
    number: Option<usize>,
    /// `--text` names it.
    text: bool,
}

impl Mapping {
    /// Before use, it must [`observe`](Self::observe) the rows and then [`resolve`](Self::resolve).
    pub fn new(namespace: &Namespace, options: &Options, header: Option<&Header>) -> Result<Self> {
        let find = |name: &String| Column::find(name, header);
        let all = |names: &[String]| names.iter().map(find).collect::<Result<Vec<_>>>();
        let (id, vector) = (all(&options.id)?, all(&options.vector)?);
        let (number, text) = (all(&options.number)?, all(&options.text)?);
        let key = options.key.as_ref().map(find).transpose()?;
        let timestamp = options.timestamp.as_ref().map(find).transpose()?;
        let delete_when = options.filter()?.map(|filter| DeleteWhen::new(&filter, header));
        let delete_when = delete_when.transpose()?;
        let sheet = header.and_then(|header| header.sheet.clone());
        if header.is_some() && id.is_empty() && sheet.is_none() {
            return Err(Error::invalid("say which column identifies a row with --id"));
        }
        if let Some(both) = text.iter().find(|text| number.iter().any(|it| it.is(text))) {
            let name = shown(&both.name);
            return Err(Error::invalid(format!("--number and --text both name {name}")));
        }
        let places = |columns: Vec<&Column>| Vec::from_iter(columns.iter().filter_map(|it| it.at));
        let as_text = places(id.iter().chain(&key).chain(&text).collect());
        let as_numbers = places(number.iter().collect());
        let types = header.filter(|_| sheet.is_none());
        Ok(Self {
            ns: namespace.name.clone(),
            format: namespace.format,
            stored: header.map(|header| stored(header, &number, &text)).unwrap_or_default(),
            types: types.map(|header| Types::new(header, options, &as_text, &as_numbers)),
            presence: match header {
                Some(_) => Presence::default(),
                None => Presence::new(options, delete_when.as_ref()),
            },
            numbers: Numbers::new(options),
            times: Times::new(options),
            sheet,
            id,
            key,
            timestamp,
            number,
            text,
            vector,
            delete_when,
        })
    }

    /// Whether a further row could change how the others are read.
    pub fn needs_more_rows(&self) -> bool {
        let has_conventions = self.timestamp.is_some()
            || self.delete_when.is_some()
            || !(self.number.is_empty() && self.vector.is_empty());
        self.types.is_some() || has_conventions || self.presence.has_unseen()
    }

    pub fn observe(&mut self, row: &Row) {
        let Ok(fields) = Fields::of(row) else { return };
        match (&fields, &mut self.types) {
            (Fields::Cells(cells), Some(types)) => {
                types.observe(cells, row.origin.line, &self.numbers)
            }
            (Fields::Cells(_), None) => {}
            (Fields::Object(_, object), _) => self.presence.observe(object),
        }
        let compared = self.delete_when.iter().flat_map(DeleteWhen::numeric_columns);
        for column in self.number.iter().chain(&self.vector).chain(compared) {
            if let Ok(Field::Text(text)) = fields.get(column) {
                self.numbers.observe(&text);
            }
        }
        if let Some(Ok(time)) = self.timestamp.as_ref().map(|column| fields.scalar(column)) {
            self.times.observe(&time);
        }
    }

    pub fn resolve(&mut self, notify: &Notify) -> Result<()> {
        self.presence.check()?;
        let mut infers_comma = self.numbers.infers_comma();
        if let Some(types) = &mut self.types {
            types.resolve(notify)?;
            self.numbers.presume_point = types.file_mark() == Some(Decimal::Point);
            infers_comma |= types.infers_comma();
        }
        if infers_comma {
            notify("going by the rows, numbers are read as with --decimal comma".into());
        }
        if let Some(order) = self.times.inferred_order() {
            let order = format!("{order:?}").to_lowercase();
            notify(format!("going by the rows, dates are read as with --date-order {order}"));
        }
        Ok(())
    }

    pub fn mixed_columns(&self) -> Vec<&str> {
        self.types.iter().flat_map(Types::mixed_columns).collect()
    }

    pub fn op(&self, row: &Row) -> Result<Op, RowError> {
        let op = match (&row.content, &self.sheet) {
            _ if !self.id.is_empty() => self.row(&Fields::of(row)?)?,
            (Ok(Content::Cells(cells)), Some(sheet)) => self.sheet_item(sheet, cells)?.into(),
            _ => self.item(json_text(row)?)?.into(),
        };
        op.validate()?;
        Ok(op)
    }

    fn item(&self, json: &str) -> Result<Put, RowError> {
        let not_exported = |error: Error| {
            RowError::new(format!(
                "{error}; unless `export` wrote this file, name its id field with --id"
            ))
        };
        let item = ItemFields::parse(json, &[]).map_err(not_exported)?;
        let id = item.id().map_err(not_exported)?;
        let value = item.value(self.format)?;
        let value =
            value.ok_or_else(|| not_exported(Error::invalid("an item needs a \"value\"")))?;
        if self.format == Format::Json {
            json::validate(&value).map_err(|error| error.context("the value"))?;
        }
        // A version shows that a node wrote the times, so their unit is not in doubt.
        let by_hand = |field| -> Result<_, RowError> {
            let time = item.get::<&serde_json::value::RawValue>(field)?;
            time.map(|time| self.times.read(time.get().trim_matches('"'))).transpose()
        };
        let (timestamp, expires_at) = match item.get::<String>("version")? {
            Some(_) => (item.timestamp()?, item.expires_at()?),
            None => (by_hand("timestamp")?, by_hand("expires_at")?),
        };
        let put = Put { vector: item.vector()?, ..Put::new(&self.ns, id, value).key(item.key()?) };
        Ok(restored(put, timestamp, expires_at))
    }

    fn sheet_item(&self, sheet: &Layout, cells: &Cells) -> Result<Put, RowError> {
        let item = sheet.item(cells, self.format)?;
        let time = |text: &str| (!text.is_empty()).then(|| self.times.read(text)).transpose();
        let components = self.components(Field::Text(item.vector.into()))?;
        let vector = (!components.is_empty()).then(|| finite(&components)).transpose()?;
        let put = Put { vector, ..Put::new(&self.ns, item.id, item.value).key(item.key) };
        Ok(restored(put, time(item.timestamp)?, time(item.expires_at)?))
    }

    fn row(&self, fields: &Fields) -> Result<Op, RowError> {
        let id = self.id(fields)?;
        let key = self.key.as_ref().map(|column| fields.scalar(column)).transpose()?;
        let key = Bytes::from(key.unwrap_or_default().into_owned());
        let time = |column: &Column| {
            self.times.read(&fields.scalar(column)?).map_err(|error| column.annotate(error))
        };
        let timestamp = self.timestamp.as_ref().map(time).transpose()?;
        let kept = match (fields, &self.delete_when) {
            (Fields::Cells(cells), Some(when)) if when.matches(cells, &self.numbers)? => None,
            (Fields::Cells(cells), _) => Some(self.value_of_cells(cells)?),
            (Fields::Object(json, object), when) => {
                let value = self.value_of_object(json, object)?;
                let deletes = when.as_ref().map_or(Ok(false), |when| when.matches_json(&value))?;
                (!deletes).then_some(value)
            }
        };
        Ok(match kept {
            Some(value) => {
                let annotate = |error: RowError| error.context(format_args!("item {}", shown(&id)));
                let vector = self.vector(fields).map_err(annotate)?;
                Put { timestamp, vector, ..Put::new(&self.ns, id, value).key(key) }.into()
            }
            None => Delete { timestamp, ..Delete::new(&self.ns, id).key(key) }.into(),
        })
    }

    fn id(&self, fields: &Fields) -> Result<String, RowError> {
        let part = |column: &Column| match fields.scalar(column)? {
            part if part.is_empty() => {
                Err(column.annotate(RowError::new("it is empty, and a row needs an id")))
            }
            part => Ok(part),
        };
        Ok(self.id.iter().map(part).collect::<Result<Vec<_>, _>>()?.join("/"))
    }

    fn value_of_cells(&self, cells: &Cells) -> Result<Vec<u8>, RowError> {
        let mut json = Vec::with_capacity(256);
        json.push(b'{');
        let typed = self.sheet.as_ref().map(|sheet| sheet.fields(cells));
        for (at, stored) in self.stored.iter().enumerate() {
            let cell = cells.get(at);
            let is_absent = typed.as_ref().is_some_and(|typed| typed.lacks(at));
            if is_absent || (!stored.titled && cell.trim().is_empty()) {
                continue;
            }
            json.extend((json.len() > 1).then_some(b','));
            json.extend_from_slice(&stored.label);
            let value = match (stored.number, &self.types) {
                (Some(column), _) => Some(self.json_number(&self.number[column], cell)?.into()),
                _ if stored.text => None,
                (None, Some(types)) => types.json(at, cell, &self.numbers)?,
                (None, None) => typed.as_ref().and_then(|typed| typed.get(at)),
            };
            match value {
                Some(value) => json.extend_from_slice(value.as_bytes()),
                None => write_json(&mut json, cell),
            }
        }
        json.push(b'}');
        Ok(json)
    }

    /// The row as written, except that `--number` and `--text` fields are converted and a row of
    /// several lines is compacted.
    fn value_of_object(&self, json: &str, object: &Object) -> Result<Vec<u8>, RowError> {
        let mut edits = Vec::new();
        for (columns, to_number) in [(&self.number, true), (&self.text, false)] {
            for column in columns {
                let Some(field) = find_field(object, &column.name).map(|it| it.get()) else {
                    continue;
                };
                let converted = match Field::of(field).map_err(|error| column.annotate(error))? {
                    Field::Text(text) if to_number => self.json_number(column, &text)?,
                    Field::Json(scalar) if !to_number && !scalar.starts_with(['{', '[']) => {
                        format!("\"{scalar}\"")
                    }
                    _ => continue,
                };
                let start = field.as_ptr().addr() - json.as_ptr().addr();
                edits.push((start, start + field.len(), converted));
            }
        }
        edits.sort();
        edits.dedup();
        let mut value = json.as_bytes().to_vec();
        for (start, end, number) in edits.into_iter().rev() {
            value.splice(start..end, number.into_bytes());
        }
        if item_json::has_line_break(&value) {
            value = item_json::compact(&value).collect();
        }
        if self.format == Format::Json {
            json::validate(&value)?;
        }
        Ok(value)
    }

    fn json_number(&self, column: &Column, text: &str) -> Result<String, RowError> {
        let number = self.numbers.read(text).map_err(|error| column.annotate(error))?;
        Ok(number.unwrap_or_else(|| "null".into()))
    }

    /// A row whose vector columns are all blank has no vector.
    fn vector(&self, fields: &Fields) -> Result<Option<Vector>, RowError> {
        let (mut components, mut blank) = (Vec::new(), None);
        for column in &self.vector {
            let read =
                self.components(fields.get(column)?).map_err(|error| column.annotate(error))?;
            blank = blank.or(read.is_empty().then_some(column));
            components.extend(read);
        }
        match blank {
            _ if components.is_empty() => Ok(None),
            Some(column) => {
                Err(column
                    .annotate(RowError::new("it is empty, and the rest of the vector is not")))
            }
            None => finite(&components).map(Some),
        }
    }

    /// The numbers in a list, one number, or none for a blank.
    fn components(&self, field: Field) -> Result<Vec<f32>, RowError> {
        let text = match &field {
            Field::Missing => return Ok(Vec::new()),
            Field::Text(text) => text.as_ref(),
            Field::Json(json) => json,
        };
        let number = match (list(text), &field) {
            (Some(list), _) => return list.map_err(RowError::new),
            (None, Field::Text(_)) => self.numbers.read(text)?,
            (None, _) => Some(text.into()),
        };
        let unreadable =
            |_| RowError::new(format!("{} is not a number or a list of them", shown(text)));
        number.iter().map(|number| number.parse().map_err(unreadable)).collect()
    }
}

/// An item with a timestamp is restored exactly, so it does not get the namespace's TTL.
fn restored(put: Put, timestamp: Option<Timestamp>, expires_at: Option<Timestamp>) -> Put {
    let expiry = expires_at.map(Expiry::At).or(timestamp.and(Some(Expiry::Never)));
    let put = Put { expiry, ..put };
    match timestamp {
        Some(timestamp) => put.restore(timestamp),
        None => put,
    }
}

fn stored(header: &Header, numbers: &[Column], texts: &[Column]) -> Vec<Stored> {
    let stored = |(at, (name, title)): (usize, (&String, &String))| {
        let mut label = Vec::new();
        write_json(&mut label, name);
        label.push(b':');
        let number = numbers.iter().position(|column| column.at == Some(at));
        let text = texts.iter().any(|column| column.at == Some(at));
        Stored { label, titled: !title.is_empty(), number, text }
    };
    header.names.iter().zip(&header.titles).enumerate().map(stored).collect()
}
