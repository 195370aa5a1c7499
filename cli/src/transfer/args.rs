//! The flags of `import` and `export`.

use std::num::NonZeroU32;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use foreshore::{FilterParams, Scope};
use foreshore_files::Options;

#[derive(Args, Clone, Debug)]
pub struct ImportArgs {
    /// The namespace to load into
    #[arg(value_name = "NS")]
    pub namespace: String,
    /// CSV, TSV, JSON Lines or a JSON array, gzipped or not; - for standard input
    pub file: PathBuf,
    /// Write at most this many rows a second
    #[arg(long, value_name = "N")]
    pub rate: Option<NonZeroU32>,
    /// Go on past bad rows, saving them here and the causes in FILE.reasons; exit 2 if there are any
    #[arg(long, value_name = "FILE")]
    pub rejects: Option<PathBuf>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args, Clone, Debug)]
pub struct ExportArgs {
    /// NS or NS/ID-PREFIX
    pub scope: Scope,
    #[arg(long, value_enum, default_value_t = ExportFormat::Jsonl)]
    pub format: ExportFormat,
    /// Only the items whose value matches
    #[arg(long = "where", value_name = "FILTER")]
    pub filter: Option<String>,
    /// Values for the filter's :names, as a JSON object or NAME=TEXT; repeatable
    #[arg(long, visible_alias = "param", value_name = "JSON|NAME=TEXT")]
    pub params: Vec<FilterParams>,
    /// The fields that get a CSV column [default: those of the first items]
    #[arg(long, value_name = "FIELD,...", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// Start CSV with a byte-order mark, which Excel needs to read it as UTF-8
    #[arg(long)]
    pub bom: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ExportFormat {
    /// One item a line, exactly as stored, for `import`
    Jsonl,
    /// A column for each field, for spreadsheets
    Csv,
}
