//! Evaluates `--delete-when` on a row.
//!
//! A filter treats a missing field as null and `"0"` as different from `0`. A table's cells have no
//! types and its names no fixed case, so `Stock != 0` could match every stored row and delete them
//! all. The filter is therefore run on an object built for it: each field has the name that the
//! filter uses, and is converted to the type that the filter compares it with.

use std::collections::BTreeMap;
use std::iter;

use foreshore_model::item_json::write_json;
use foreshore_model::{Error, Filter, Result};

use crate::cells::Cells;
use crate::error::RowError;
use crate::header::Header;
use crate::infer::number::Numbers;
use crate::row::Column;
use crate::text::shown;

pub struct DeleteWhen {
    filter: Filter,
    operands: Vec<(Column, Kind)>,
}

/// What a filter compares a field with.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    /// Null alone, which an empty cell is.
    Null,
    Boolean,
    Number,
}

impl DeleteWhen {
    pub fn new(filter: &Filter, header: Option<&Header>) -> Result<Self> {
        if header.is_some() && tests_a_type(&filter.to_string()) {
            return Err(Error::invalid(
                "--delete-when: the cells of a table have no types for `is` to test; \
                 compare with a value or with null",
            ));
        }
        let operand = |(name, kind): (String, Kind)| {
            Ok((Column { at: Column::find(&name, header)?.at, name }, kind))
        };
        let operands =
            operands(&filter.to_string()).into_iter().map(operand).collect::<Result<_>>();
        Ok(Self {
            filter: filter.clone(),
            operands: operands.map_err(|error| error.context("--delete-when"))?,
        })
    }

    /// The names along each path that the filter tests, up to any index.
    pub fn paths(&self) -> Vec<Vec<String>> {
        let tokens = tokens(&self.filter.to_string());
        let path = |test: &[Token]| {
            let steps = test[1..].chunks_exact(2).take_while(|step| step[0].is("."));
            let names = iter::once(&test[0]).chain(steps.map(|step| &step[1]));
            names.map(|name| name.text.clone()).collect()
        };
        tests(&tokens).map(path).collect()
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
                Kind::Text => write_json(&mut json, cell),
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

fn tests_a_type(filter: &str) -> bool {
    let words = Vec::from_iter(tokens(filter).into_iter().filter(|token| !token.is("not")));
    let types = ["number", "text", "boolean", "list", "object", "present"];
    words.windows(2).any(|pair| pair[0].is("is") && types.iter().any(|name| pair[1].is(name)))
}

/// The tests of a valid filter: a field opens each, and literals follow it.
fn tests(tokens: &[Token]) -> impl Iterator<Item = &[Token]> {
    let is_prefix = |token: &Token| ["not", "(", "$", "."].iter().any(|word| token.is(word));
    let tests = tokens.split(|token| token.is("and") || token.is("or"));
    tests.filter_map(move |test| Some(&test[test.iter().position(|token| !is_prefix(token))?..]))
}

fn operands(filter: &str) -> Vec<(String, Kind)> {
    let tokens = tokens(filter);
    let mut operands = BTreeMap::new();
    for test in tests(&tokens) {
        let kind = operands.entry(test[0].text.clone()).or_insert(Kind::Null);
        *kind = test[1..].iter().find_map(Token::kind).unwrap_or(*kind);
    }
    operands.into_iter().collect()
}

struct Token {
    text: String,
    quoted: bool,
}

impl Token {
    fn is(&self, word: &str) -> bool {
        !self.quoted && self.text.eq_ignore_ascii_case(word)
    }

    fn kind(&self) -> Option<Kind> {
        match () {
            () if self.quoted => Some(Kind::Text),
            () if self.is("true") || self.is("false") => Some(Kind::Boolean),
            () => self.text.contains(|c: char| c.is_ascii_digit()).then_some(Kind::Number),
        }
    }
}

fn tokens(filter: &str) -> Vec<Token> {
    let in_word = |c: &char| c.is_alphanumeric() || "_-".contains(*c);
    let (mut tokens, mut chars) = (Vec::new(), filter.chars().peekable());
    while let Some(first) = chars.find(|c| !c.is_whitespace()) {
        let quoted = "'\"`".contains(first);
        let text = if quoted {
            // A doubled quote stands for one.
            let next =
                || chars.next().filter(|c| *c != first || chars.next_if_eq(&first).is_some());
            iter::from_fn(next).collect()
        } else {
            let rest = iter::from_fn(|| chars.next_if(|c| in_word(&first) && in_word(c)));
            iter::once(first).chain(rest).collect()
        };
        tokens.push(Token { text, quoted });
    }
    tokens
}
