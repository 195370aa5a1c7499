//! Evaluates `--delete-when` on a row.
//!
//! A filter treats a missing field as null and `"0"` as different from `0`. A table's cells have no
//! types and its names no fixed case, so `Stock != 0` could match every stored row and delete them
//! all. The filter is therefore run on an object built for it: each field has the name that the
//! filter uses, and is converted to the type that the filter compares it with.

use std::collections::BTreeMap;

use foreshore_model::item_json::write_json;
use foreshore_model::json::{Kind, Usage};
use foreshore_model::{Error, Filter, Result};

use crate::cells::Cells;
use crate::error::RowError;
use crate::header::Header;
use crate::infer::number::Numbers;
use crate::row::Column;
use crate::text::shown;

pub struct DeleteWhen {
    filter: Filter,
    /// With the type that each is compared with. Null alone is what an empty cell is.
    operands: Vec<(Column, Kind)>,
}

impl DeleteWhen {
    pub fn new(filter: &Filter, header: Option<&Header>) -> Result<Self> {
        let refuse = |why: &str| {
            Err(Error::invalid(format!("--delete-when: the cells of a table have no types {why}")))
        };
        let mut kinds = BTreeMap::new();
        for (path, usage) in usages(filter) {
            let kind = kinds.entry(path[0].clone()).or_insert(Kind::Null);
            match usage {
                Usage::Type if header.is_some() => {
                    return refuse(
                        "for `is` to test, and every one exists; compare with a value or with null",
                    );
                }
                Usage::Field if header.is_some() => {
                    return refuse("by which to compare two of them; compare with a value");
                }
                Usage::Value(Kind::Null) | Usage::Type | Usage::Field => {}
                Usage::Value(compared) => *kind = compared,
            }
        }
        let operand = |(name, kind): (String, Kind)| {
            Ok((Column { at: Column::find(&name, header)?.at, name }, kind))
        };
        let operands = kinds.into_iter().map(operand).collect::<Result<_>>();
        Ok(Self {
            filter: filter.clone(),
            operands: operands.map_err(|error| error.context("--delete-when"))?,
        })
    }

    /// The names along each path that the filter tests, up to any index.
    pub fn paths(&self) -> Vec<Vec<String>> {
        usages(&self.filter).map(|(path, _)| path).collect()
    }

    pub fn numeric_columns(&self) -> impl Iterator<Item = &Column> {
        self.operands.iter().filter(|(_, kind)| *kind == Kind::Number).map(|(column, _)| column)
    }

    /// For a row of JSON, whose fields have types of their own.
    pub fn matches_json(&self, json: &[u8]) -> Result<bool, RowError> {
        if self.filter.meets_number_as_text(json) {
            return Err(RowError::ambiguous(
                "--delete-when compares a number with a field that holds one as text; \
                 name that field with --number, or put the number in quotes",
            ));
        }
        Ok(self.filter.matches(json))
    }

    pub fn matches(&self, cells: &Cells, numbers: &Numbers) -> Result<bool, RowError> {
        let mut json = vec![b'{'];
        for (column, kind) in &self.operands {
            json.extend((json.len() > 1).then_some(b','));
            write_json(&mut json, &column.name);
            json.push(b':');
            let cell = column.at.map_or("", |at| cells.bare(at));
            match kind {
                Kind::Text | Kind::List | Kind::Object => write_json(&mut json, cell),
                Kind::Null => write_json(&mut json, &Some(cell).filter(|cell| !cell.is_empty())),
                Kind::Boolean => {
                    write_json(&mut json, &boolean(cell).map_err(|error| column.annotate(error))?)
                }
                Kind::Number => {
                    let number = numbers.read(cell).map_err(|error| column.annotate(error))?;
                    json.extend_from_slice(number.as_deref().unwrap_or("null").as_bytes());
                }
            }
        }
        json.push(b'}');
        Ok(self.filter.matches(&json))
    }
}

fn boolean(cell: &str) -> Result<Option<bool>, RowError> {
    match cell.trim().to_lowercase().as_str() {
        "" => Ok(None),
        "true" | "t" | "yes" | "y" | "1" => Ok(Some(true)),
        "false" | "f" | "no" | "n" | "0" => Ok(Some(false)),
        _ => Err(RowError::new(format!("{} is neither true nor false", shown(cell)))),
    }
}

/// A path that starts with no name gets the name `$`, which is then reported as missing.
fn usages(filter: &Filter) -> impl Iterator<Item = (Vec<String>, Usage)> {
    let named = |path: Vec<String>| if path.is_empty() { vec!["$".into()] } else { path };
    filter.usages().into_iter().map(move |(path, usage)| (named(path), usage))
}
