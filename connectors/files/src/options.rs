//! The flags that say what a file's columns mean and how the file is written.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use encoding_rs::Encoding;
use foreshore_model::units::TimeUnit;
use foreshore_model::{Filter, FilterParams};
use jiff::tz::TimeZone;

use crate::date::{DateOrder, parse_offset};
use crate::encoding::encoding_named;

const SPELLING: &str = "When the file does not make it plain";

#[derive(Args, Clone, Debug, Default)]
#[group(id = "reading")]
pub struct Options {
    /// The columns that make a row's record id, joined with /. Without this, the file is an export
    #[arg(long, value_name = "COL,...", value_delimiter = ',')]
    pub id: Vec<String>,
    /// The column that holds the item key
    #[arg(long, value_name = "COL", requires = "id")]
    pub key: Option<String>,
    /// The column that holds the time of the write, in a timestamp namespace
    #[arg(long, value_name = "COL", requires = "id")]
    pub timestamp: Option<String>,
    /// Columns to store as numbers however they are written, as in $1,200 or 007
    #[arg(long, value_name = "COL,...", value_delimiter = ',', requires = "id")]
    pub number: Vec<String>,
    /// Columns to store as text even if they hold only numbers
    #[arg(long, value_name = "COL,...", value_delimiter = ',', requires = "id")]
    pub text: Vec<String>,
    /// Numeric columns, or one that holds a list, to attach as the item's vector
    #[arg(long, value_name = "COL,...", value_delimiter = ',', requires = "id")]
    pub vector: Vec<String>,
    /// A .npy or .fvecs file with one vector for each row, in the same order
    #[arg(long, value_name = "FILE", conflicts_with = "vector")]
    pub vectors: Option<PathBuf>,
    /// Rows that match delete their item instead
    #[arg(long, value_name = "FILTER", requires = "id")]
    pub delete_when: Option<String>,
    /// Values for the filter's :names, as a JSON object or NAME=TEXT; repeatable
    #[arg(long, visible_alias = "param", value_name = "JSON|NAME=TEXT", requires = "delete_when")]
    pub params: Vec<FilterParams>,
    /// Let rows with the same id and key overwrite each other
    #[arg(long)]
    pub allow_repeats: bool,
    /// Keep capitals in the names of columns, which are otherwise stored in lower case
    #[arg(long)]
    pub keep_case: bool,
    /// Remove the spaces around every cell that is not in quotes
    #[arg(long)]
    pub trim: bool,

    /// What a time that is a number counts: s, ms, us, ns, or excel for a spreadsheet's days
    #[arg(long, value_name = "UNIT", value_parser = epoch, help_heading = SPELLING)]
    pub timestamp_unit: Option<Epoch>,
    /// Which comes first in a date like 03/04/2026
    #[arg(long, value_name = "ORDER", value_enum, help_heading = SPELLING)]
    pub date_order: Option<DateOrder>,
    /// The zone of times that give no offset, as in Europe/Paris or +05:30 [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = time_zone, allow_hyphen_values = true, help_heading = SPELLING)]
    pub time_zone: Option<TimeZone>,
    /// Which offset a local time has if a change of clocks repeats or skips it
    #[arg(long, value_name = "SIDE", value_enum, help_heading = SPELLING)]
    pub clock_change: Option<ClockChange>,
    /// The decimal mark in a number like 1,234
    #[arg(long, value_name = "MARK", value_enum, help_heading = SPELLING)]
    pub decimal: Option<Decimal>,
    /// Words that mean no value in a column of numbers, as in NA,n/a
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',', help_heading = SPELLING)]
    pub null: Vec<String>,
    /// Fields that another flag names, and that a JSON file may lack in every row
    #[arg(long, value_name = "FIELD,...", value_delimiter = ',', help_heading = SPELLING)]
    pub optional: Vec<String>,
    /// The kind of file
    #[arg(long, value_enum, help_heading = SPELLING)]
    pub format: Option<FileFormat>,
    /// The text encoding, as in windows-1252 or shift_jis [default: UTF-8, or as a byte-order mark says]
    #[arg(long, value_name = "NAME", value_parser = encoding_named, help_heading = SPELLING)]
    pub encoding: Option<&'static Encoding>,
    /// The character between cells, or tab
    #[arg(long, value_name = "CHAR", value_parser = delimiter, help_heading = SPELLING)]
    pub delimiter: Option<u8>,
    /// The names of the columns, for a file with no header
    #[arg(long, value_name = "COL,...", value_delimiter = ',', help_heading = SPELLING)]
    pub columns: Vec<String>,
    /// Leave out this many lines at the start of the file
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true, help_heading = SPELLING)]
    pub skip_lines: u64,
    /// Take quotes as enclosing one cell, even around lines that look like rows
    #[arg(long, conflicts_with = "no_quotes", help_heading = SPELLING)]
    pub quotes: bool,
    /// Take quotes as ordinary characters
    #[arg(long, help_heading = SPELLING)]
    pub no_quotes: bool,
    /// Take the cells missing from the end of a short row as empty
    #[arg(long, help_heading = SPELLING)]
    pub pad_rows: bool,
    /// What to do with a last row that looks like a row of totals
    #[arg(long, value_name = "ACTION", value_enum, help_heading = SPELLING)]
    pub totals: Option<Action>,
    /// What to do with a later row that looks like the header
    #[arg(long, value_name = "ACTION", value_enum, help_heading = SPELLING)]
    pub header_rows: Option<Action>,
}

impl Options {
    /// `--delete-when`, with its parameters.
    pub fn filter(&self) -> foreshore_model::Result<Option<Filter>> {
        Filter::from_options(self.delete_when.as_deref(), &self.params)
            .map_err(|error| error.context("--delete-when"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum FileFormat {
    #[value(alias = "tsv")]
    Csv,
    #[value(alias = "jsonl", alias = "ndjson")]
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Decimal {
    #[value(alias = ".")]
    Point,
    #[value(alias = ",")]
    Comma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ClockChange {
    Before,
    After,
}

/// What to do with a row that may not be data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Action {
    Keep,
    Skip,
}

/// What a time that is written as a number counts from, and in what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epoch {
    Unix(TimeUnit),
    /// Days since the end of 1899.
    Spreadsheet,
}

fn epoch(text: &str) -> Result<Epoch, &'static str> {
    match text {
        "excel" => Ok(Epoch::Spreadsheet),
        _ => text.parse().map(Epoch::Unix).map_err(|_| "use s, ms, us, ns or excel"),
    }
}

fn time_zone(text: &str) -> Result<TimeZone, &'static str> {
    let offset = || parse_offset(text).map(TimeZone::fixed);
    let zone = offset().or_else(|| TimeZone::get(text).ok());
    zone.ok_or("no such zone is known here; use a name like Europe/Paris, or an offset like +05:30")
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("use tab, or one ASCII character other than a quote"),
    }
}
