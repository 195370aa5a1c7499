//! Items as CSV, for spreadsheets.
//!
//! The header must go out before most items have been seen, so the first items choose the columns.
//! Whatever has no column of its own goes in `value`, as JSON, and so nothing is left out.

use std::borrow::Cow;
use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use foreshore::item_json::{as_text, write_json};
use foreshore::{Format, Item};
use foreshore_json::fields::{Object, Text};

const BEFORE_FIELDS: [&str; 3] = ["id", "key", "timestamp"];
const AFTER_FIELDS: [&str; 3] = ["value", "expires_at", "vector"];
/// More fields than this are data, such as the keys of a map, and not columns.
const MOST_FIELDS: usize = 1_000;

pub struct Sheet {
    format: Format,
    /// The place of each field among the columns for fields.
    fields: HashMap<String, usize>,
}

impl Sheet {
    /// The fields of these items, in the order in which they first appear.
    pub fn fitting(items: &[Item], format: Format) -> Self {
        let mut sheet = Self::with_fields(&[], format);
        for object in items.iter().filter_map(|item| object(item, format)) {
            for name in object.names() {
                if sheet.fields.len() < MOST_FIELDS {
                    sheet.add(name);
                }
            }
        }
        sheet
    }

    pub fn with_fields(names: &[String], format: Format) -> Self {
        let mut sheet = Self { format, fields: HashMap::new() };
        names.iter().for_each(|name| sheet.add(name));
        sheet
    }

    fn add(&mut self, name: &str) {
        if !self.fields.contains_key(name) {
            self.fields.insert(name.into(), self.fields.len());
        }
    }

    pub fn write_header(&self, out: &mut Vec<u8>) {
        let mut titles = vec![Cow::from(""); self.fields.len()];
        for (name, at) in &self.fields {
            let is_own = |own: &&str| own.eq_ignore_ascii_case(name);
            let clashes =
                BEFORE_FIELDS.iter().chain(&AFTER_FIELDS).any(is_own) || name.starts_with("value.");
            titles[*at] = if clashes { format!("value.{name}").into() } else { name.into() };
        }
        let titles = BEFORE_FIELDS
            .map(Cow::from)
            .into_iter()
            .chain(titles)
            .chain(AFTER_FIELDS.map(Cow::from));
        write_row(out, titles);
    }

    pub fn write_item(&self, out: &mut Vec<u8>, item: &Item) {
        let mut fields = vec![Cow::from(""); self.fields.len()];
        let value = match object(item, self.format) {
            Some(object) => self.spread(&object, &mut fields).into(),
            None => match str::from_utf8(&item.value) {
                Ok(json) if self.format == Format::Json => cell(json.trim()),
                _ => bytes_cell(&item.value),
            },
        };
        let expires_at = item.expires_at.map(|time| time.to_string()).unwrap_or_default();
        let mut vector = Vec::new();
        if let Some(components) = &item.vector {
            write_json(&mut vector, &components.components().collect::<Vec<_>>());
        }
        let before =
            [Cow::from(&item.id), bytes_cell(&item.key), item.timestamp.to_string().into()];
        let after = [value, expires_at.into(), String::from_utf8_lossy(&vector)];
        write_row(out, before.into_iter().chain(fields).chain(after));
    }

    /// Puts each field in its column, and returns an object of those that have none.
    fn spread<'a>(&self, object: &Object<'a>, columns: &mut [Cow<'a, str>]) -> String {
        let mut others = Vec::new();
        for (name, json) in &object.0 {
            match self.fields.get(&**name) {
                Some(at) => columns[*at] = cell(json.get()),
                None => others.push(format!("{}:{json}", serde_json::Value::from(&**name))),
            }
        }
        if others.is_empty() { String::new() } else { format!("{{{}}}", others.join(",")) }
    }
}

fn object(item: &Item, format: Format) -> Option<Object<'_>> {
    let json = (format == Format::Json).then(|| str::from_utf8(&item.value).ok())??;
    Object::parse(json).ok()
}

/// A string without its quotes, nothing for null, and any other JSON as written.
fn cell(json: &str) -> Cow<'_, str> {
    match serde_json::from_str::<Option<Text>>(json) {
        Ok(text) => text.map(|Text(text)| text).unwrap_or_default(),
        Err(_) => json.into(),
    }
}

fn bytes_cell(bytes: &[u8]) -> Cow<'_, str> {
    as_text(bytes)
        .map_or_else(|| format!("base64:{}", BASE64_STANDARD.encode(bytes)).into(), Cow::from)
}

fn write_row<'a>(out: &mut Vec<u8>, cells: impl Iterator<Item = Cow<'a, str>>) {
    for (at, cell) in cells.enumerate() {
        out.extend((at > 0).then_some(b','));
        // A spreadsheet may be set to split at semicolons or tabs, and an importer to trim.
        let quoted = cell.contains([',', ';', '\t', '"', '\r', '\n']) || cell.trim() != cell;
        out.extend(quoted.then_some(b'"'));
        out.extend(could_run(&cell).then_some(b'\''));
        out.extend_from_slice(
            if quoted { cell.replace('"', "\"\"").into() } else { cell }.as_bytes(),
        );
        out.extend(quoted.then_some(b'"'));
    }
    out.push(b'\n');
}

/// Whether a spreadsheet could take the cell for a formula.
fn could_run(cell: &str) -> bool {
    let is_negative_number = cell.strip_prefix('-').is_some_and(|digits| {
        digits.starts_with(|c: char| c.is_ascii_digit() || c == '.')
            && digits.parse::<f64>().is_ok()
    });
    let visible = cell.trim_start_matches(|c: char| c.is_whitespace() || c.is_control());
    let opens_formula = visible.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    (opens_formula && !is_negative_number) || cell.starts_with(['\t', '\r'])
}

#[cfg(test)]
mod tests {
    use foreshore::Timestamp;

    use super::*;

    fn item(id: &str, value: &str) -> Item {
        Item { id: id.into(), value: value.to_owned().into(), ..Item::default() }
    }

    /// The rows as another program reads them, with columns chosen by the first item.
    fn exported(items: &[Item], format: Format) -> Vec<Vec<String>> {
        let (sheet, mut out) = (Sheet::fitting(&items[..1], format), Vec::new());
        sheet.write_header(&mut out);
        items.iter().for_each(|item| sheet.write_item(&mut out, item));
        let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(&out[..]);
        reader.deserialize().map(Result::unwrap).collect()
    }

    #[test]
    fn fields_get_columns_and_the_rest_goes_in_value() {
        let items = [
            item("a", r#"{"id":7,"name":"x, \"y\"\n","tags":[1],"none":null}"#),
            item("b", r#"{"late":1.50,"name":"z"}"#),
            item("c", "-5"),
        ];
        let rows = exported(&items, Format::Json);
        let titles = "id key timestamp value.id name tags none value expires_at vector";
        assert_eq!(rows[0].join(" "), titles);
        assert_eq!(rows[1][3..8], ["7", "x, \"y\"\n", "[1]", "", ""]);
        assert_eq!(rows[2][3..8], ["", "z", "", "", r#"{"late":1.50}"#]);
        assert_eq!(rows[3][3..8], ["", "", "", "", "-5"]);
    }

    #[test]
    fn binary_times_and_vectors_are_spelled_out() {
        let item = Item {
            key: vec![0xff].into(),
            expires_at: Some(Timestamp::from_micros(1)),
            vector: Some([-0.5, 2.0][..].into()),
            ..item("a", "{}")
        };
        assert_eq!(
            exported(&[item], Format::Bytes)[1].join(" "),
            "a base64:/w== 1970-01-01T00:00:00Z {} 1970-01-01T00:00:00.000001Z [-0.5,2.0]"
        );
    }

    #[test]
    fn formulas_are_neutralised_wherever_they_stand() {
        for text in ["=1+1", "+33 1", "-1+A1", "@SUM(A1)", " =1", "\t1", "-inf", "＝1"] {
            let rows = exported(
                &[item(text, &serde_json::json!({ text: text }).to_string())],
                Format::Json,
            );
            assert_eq!([&rows[0][3], &rows[1][0], &rows[1][3]], [&format!("'{text}"); 3]);
        }
    }

    #[test]
    fn negative_numbers_stay_numbers() {
        let rows = exported(&[item("-1", r#"{"a":-2.5e-3,"b":"-101.473911"}"#)], Format::Json);
        assert_eq!([&rows[1][0], &rows[1][3], &rows[1][4]], ["-1", "-2.5e-3", "-101.473911"]);
    }
}
