//! Whole files through the `Reader`, with a module for each stage of it.

mod encoding;
mod header;
mod infer;
mod json_rows;
mod mapping;
mod properties;
mod reader;
mod table;

use std::cell::Cell;
use std::io::{Cursor, Read, Write};
use std::rc::Rc;

use clap::Parser;
use foreshore_model::item_json::write_item;
use foreshore_model::{
    Delete, Expiry, Format, Item, Mode, Namespace, Op, Put, Result, Timestamp, Value,
};

use super::*;
use crate::error::silent;
use crate::reader::Rows;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
}

/// Flags are split at ` --` and then at the first space.
fn options(flags: &str) -> Options {
    let flags =
        flags.split("--").skip(1).map(|flag| format!("--{}", flag.trim().replacen(' ', "=", 1)));
    Command::parse_from(["import".into()].into_iter().chain(flags)).options
}

fn open(file: impl AsRef<[u8]>, flags: &str) -> Result<Reader> {
    let namespace = Namespace::new("ns", Mode::Timestamp, Format::Json, 0);
    let source = Source::pipe(Cursor::new(file.as_ref().to_vec()));
    Reader::open(source, &namespace, &options(flags), &silent())
}

fn rows(file: impl AsRef<[u8]>, flags: &str) -> Result<Vec<(Origin, Result<Op>)>> {
    let mut reader = open(file, flags)?;
    reader.check(false)?;
    std::iter::from_fn(|| reader.next_op().transpose()).collect()
}

/// The import fails before it gives any row.
#[track_caller]
fn assert_stopped(file: impl AsRef<[u8]>, flags: &str, line: u64, flag: &str) {
    let error = open(file, flags).and_then(|reader| reader.check(false)).unwrap_err().to_string();
    assert!(error.starts_with(&format!("line {line}: ")) && error.contains(flag), "{error}");
}

fn ops(file: impl AsRef<[u8]>, flags: &str) -> Vec<Op> {
    rows(file, flags).unwrap().into_iter().map(|(_, op)| op.unwrap()).collect()
}

fn values(file: impl AsRef<[u8]>, flags: &str) -> Vec<String> {
    let value = |op| match op {
        Op::Put(Put { value: Value::Inline(value), .. }) => {
            String::from_utf8(value.into()).unwrap()
        }
        other => panic!("{other:?} is no put"),
    };
    ops(file, flags).into_iter().map(value).collect()
}

/// Each row's id, or `!` and the line of a bad one.
fn outline(file: impl AsRef<[u8]>, flags: &str) -> String {
    let row = |(origin, op): (Origin, Result<Op>)| {
        op.map_or(format!("!{}", origin.line), |op| op.id().into())
    };
    rows(file, flags).unwrap().into_iter().map(row).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, flags: &str, words: &str) {
    let error =
        rows(file, flags).and_then(|rows| rows.into_iter().try_for_each(|row| row.1.map(drop)));
    let error = error.unwrap_err();
    assert!(error.message().contains(words), "{error}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn western(text: &str) -> Vec<u8> {
    encoding_rs::WINDOWS_1252.encode(text).0.into()
}

const CLEAN: &str = "sku,shop name,price\n007,Café €,1234.5\nNA,\"a, \"\"b\"\"\",-3\n";
const FLAGS: &str = "--id sku --number price";
