//! Makes an operation of each row, as the flags direct.

use std::borrow::Cow;

use bytes::Bytes;
use foreshore_model::{Delete, Error, Expiry, Format, Namespace, Op, Put, Result, Vector, json};

use super::cells::Cells;
use super::delete_when::DeleteWhen;
use super::fields::{self, Column, Field, Fields};
use super::header::Header;
use super::number::Numbers;
use super::time::Times;
use super::{Fault, Notify, Options, Row, finite, listed, shown, vectors};
use foreshore_json::fields::{ItemFields, Object};
use foreshore_model::item_json::{self, write_json};

pub struct Mapping {
    ns: String,
    format: Format,
    /// Empty when the rows are exported items.
    id: Vec<Column>,
    key: Option<Column>,
    timestamp: Option<Column>,
    number: Vec<Column>,
    vector: Vec<Column>,
    delete_when: Option<DeleteWhen>,
    stored: Vec<Stored>,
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
}

impl Mapping {
    pub fn learn(
        namespace: &Namespace,
        options: &Options,
        header: Option<&Header>,
        sample: &[Row],
        notify: &Notify,
    ) -> Result<Self> {
        let find = |name: &String| Column::find(name, header);
        let all = |names: &[String]| names.iter().map(find).collect::<Result<Vec<_>>>();
        let (id, number, vector) =
            (all(&options.id)?, all(&options.number)?, all(&options.vector)?);
        let key = options.key.as_ref().map(find).transpose()?;
        let timestamp = options.timestamp.as_ref().map(find).transpose()?;
        let delete_when =
            options.delete_when.as_ref().map(|filter| DeleteWhen::new(filter, header));
        let delete_when = delete_when.transpose()?;
        if header.is_some() && id.is_empty() {
            return Err(Error::invalid("say which column identifies a row with --id"));
        }

        let parse = |row| Fields::of(row).ok().filter(|_| !id.is_empty());
        let sample: Vec<_> = sample.iter().filter_map(parse).collect();
        for column in id.iter().chain(&key).chain(&timestamp) {
            check_present(column, &sample)?;
        }
        let filtered = delete_when.iter().flat_map(DeleteWhen::columns);
        for column in number.iter().chain(&vector).chain(filtered) {
            check_present(column, &sample).unwrap_or_else(|error| notify(error.to_string()));
        }

        let compared = delete_when.iter().flat_map(DeleteWhen::numeric_columns);
        let numeric = number.iter().chain(&vector).chain(compared);
        let numeric = numeric.flat_map(|column| sample.iter().map(|row| row.get(column)));
        let numeric: Vec<_> = numeric
            .filter_map(|field| if let Ok(Field::Text(text)) = field { Some(text) } else { None })
            .collect();
        let dates =
            timestamp.iter().flat_map(|column| sample.iter().flat_map(|row| row.scalar(column)));
        let dates: Vec<_> = dates.collect();
        let delimiter = header.map(|header| header.dialect.delimiter);
        let numbers = Numbers::learn(options, delimiter, numeric.iter().map(Cow::as_ref));
        let times = Times::learn(options, dates.iter().map(Cow::as_ref));
        if numbers.infers_comma() {
            notify("going by the first rows, numbers are read as with --decimal comma".into());
        }
        if let Some(order) = times.inferred_order() {
            let order = format!("{order:?}").to_lowercase();
            notify(format!("going by the first rows, dates are read as with --date-order {order}"));
        }
        Ok(Self {
            ns: namespace.name.clone(),
            format: namespace.format,
            stored: header.map(|header| stored(header, &number)).unwrap_or_default(),
            numbers,
            times,
            id,
            key,
            timestamp,
            number,
            vector,
            delete_when,
        })
    }

    pub fn op(&self, row: &Row) -> Result<Op, Fault> {
        let op = if self.id.is_empty() {
            self.item(fields::json_text(row)?)?.into()
        } else {
            self.row(&Fields::of(row)?)?
        };
        op.validate()?;
        Ok(op)
    }

    fn item(&self, json: &str) -> Result<Put, Fault> {
        let not_exported = |error: Error| {
            Fault::new(format!(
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
        let by_hand = |field| -> Result<_, Fault> {
            let time = item.get::<&serde_json::value::RawValue>(field)?;
            time.map(|time| self.times.read(time.get().trim_matches('"'))).transpose()
        };
        let (timestamp, expires_at) = match item.get::<String>("version")? {
            Some(_) => (item.timestamp()?, item.expires_at()?),
            None => (by_hand("timestamp")?, by_hand("expires_at")?),
        };
        let put = Put {
            vector: item.vector()?,
            expiry: expires_at.map(Expiry::At).or(timestamp.and(Some(Expiry::Never))),
            ..Put::new(&self.ns, id, value).key(item.key()?)
        };
        Ok(match timestamp {
            Some(timestamp) => put.restore(timestamp),
            None => put,
        })
    }

    fn row(&self, fields: &Fields) -> Result<Op, Fault> {
        let id = self.id(fields)?;
        let key = self.key.as_ref().map(|column| fields.scalar(column)).transpose()?;
        let key = Bytes::from(key.unwrap_or_default().into_owned());
        let time = |column: &Column| {
            self.times.read(&fields.scalar(column)?).map_err(|fault| column.blame(fault))
        };
        let timestamp = self.timestamp.as_ref().map(time).transpose()?;
        let kept = match (fields, &self.delete_when) {
            (Fields::Cells(cells), Some(when)) if when.matches(cells, &self.numbers)? => None,
            (Fields::Cells(cells), _) => Some(self.value_of_cells(cells)?),
            (Fields::Object(json, object), when) => Some(self.value_of_object(json, object)?)
                .filter(|value| !when.as_ref().is_some_and(|when| when.filter.matches(value))),
        };
        Ok(match kept {
            Some(value) => {
                let blame = |fault: Fault| fault.context(format_args!("item {}", shown(&id)));
                let vector = self.vector(fields).map_err(blame)?;
                Put { timestamp, vector, ..Put::new(&self.ns, id, value).key(key) }.into()
            }
            None => Delete { timestamp, ..Delete::new(&self.ns, id).key(key) }.into(),
        })
    }

    fn id(&self, fields: &Fields) -> Result<String, Fault> {
        let part = |column: &Column| match fields.scalar(column)? {
            part if part.is_empty() => {
                Err(column.blame(Fault::new("it is empty, and a row needs an id")))
            }
            part => Ok(part),
        };
        Ok(self.id.iter().map(part).collect::<Result<Vec<_>, _>>()?.join("/"))
    }

    fn value_of_cells(&self, cells: &Cells) -> Result<Vec<u8>, Fault> {
        let mut json = Vec::with_capacity(256);
        json.push(b'{');
        for (at, stored) in self.stored.iter().enumerate() {
            let cell = cells.get(at);
            if !stored.titled && cell.trim().is_empty() {
                continue;
            }
            json.extend((json.len() > 1).then_some(b','));
            json.extend_from_slice(&stored.label);
            match stored.number {
                Some(column) => json.extend(self.json_number(&self.number[column], cell)?.bytes()),
                None => write_json(&mut json, cell),
            }
        }
        json.push(b'}');
        Ok(json)
    }

    /// The row as written, but for the strings that `--number` names and, if it is spread over
    /// lines, its indentation.
    fn value_of_object(&self, json: &str, object: &Object) -> Result<Vec<u8>, Fault> {
        let mut edits = Vec::new();
        for column in &self.number {
            let Some(field) = fields::find(object, &column.name).map(|field| field.get()) else {
                continue;
            };
            if let Field::Text(text) = Field::of(field).map_err(|fault| column.blame(fault))? {
                let start = field.as_ptr().addr() - json.as_ptr().addr();
                edits.push((start, start + field.len(), self.json_number(column, &text)?));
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

    fn json_number(&self, column: &Column, text: &str) -> Result<String, Fault> {
        let number = self.numbers.read(text).map_err(|fault| column.blame(fault))?;
        Ok(number.unwrap_or_else(|| "null".into()))
    }

    /// A row whose vector columns are all blank has no vector.
    fn vector(&self, fields: &Fields) -> Result<Option<Vector>, Fault> {
        let (mut components, mut blank) = (Vec::new(), None);
        for column in &self.vector {
            let read = self.components(fields.get(column)?).map_err(|fault| column.blame(fault))?;
            blank = blank.or(read.is_empty().then_some(column));
            components.extend(read);
        }
        match blank {
            _ if components.is_empty() => Ok(None),
            Some(column) => {
                Err(column.blame(Fault::new("it is empty, and the rest of the vector is not")))
            }
            None => finite(&components).map(Some),
        }
    }

    /// The numbers in a list, one number, or none for a blank.
    fn components(&self, field: Field) -> Result<Vec<f32>, Fault> {
        let text = match &field {
            Field::Missing => return Ok(Vec::new()),
            Field::Text(text) => text.as_ref(),
            Field::Json(json) => json,
        };
        let number = match (vectors::list(text), &field) {
            (Some(list), _) => return list.map_err(Fault::new),
            (None, Field::Text(_)) => self.numbers.read(text)?,
            (None, _) => Some(text.into()),
        };
        let unreadable =
            |_| Fault::new(format!("{} is not a number or a list of them", shown(text)));
        number.iter().map(|number| number.parse().map_err(unreadable)).collect()
    }
}

fn stored(header: &Header, numbers: &[Column]) -> Vec<Stored> {
    let stored = |(at, (name, title)): (usize, (&String, &String))| {
        let mut label = Vec::new();
        write_json(&mut label, name);
        label.push(b':');
        let number = numbers.iter().position(|column| column.at == Some(at));
        Stored { label, titled: !title.is_empty(), number }
    };
    header.names.iter().zip(&header.titles).enumerate().map(stored).collect()
}

/// Objects have no header, so a mistyped name shows only in that none of them has it.
fn check_present(column: &Column, sample: &[Fields]) -> Result<()> {
    let mut objects = sample.iter().filter_map(|fields| match fields {
        Fields::Object(_, object) => Some(object),
        Fields::Cells(_) => None,
    });
    let Some(first) = objects.clone().next() else { return Ok(()) };
    if objects.any(|object| fields::find(object, &column.name).is_some()) {
        return Ok(());
    }
    let holds_rows =
        |json: &str| json.strip_prefix('[').is_some_and(|it| it.trim_start().starts_with('{'));
    let wrapper = first.0.iter().find(|(_, value)| sample.len() == 1 && holds_rows(value.get()));
    let advice = wrapper.map(|(name, _)| {
        format!(". If the rows are those inside {0}, pipe them in from `jq '.[{0}]'`", shown(name))
    });
    Err(Error::invalid(format!(
        "none of the first rows has a field {}; the first has {}{}",
        shown(&column.name),
        listed(first.names()),
        advice.unwrap_or_default()
    )))
}
