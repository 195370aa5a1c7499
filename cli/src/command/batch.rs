//! `batch`: one operation to a line, applied as one write.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::Args;
use foreshore::limits::{self, Limit};
use foreshore::{Db, Format, Result, Write};
use foreshore_json::Operation;
use foreshore_json::options::Independent;

use super::write::WriteFlags;
use crate::flags::UnitFlag;
use crate::input;
use crate::session::Session;

/// Large values do not count towards a batch's size, so the file needs a bound of its own.
const FILE: Limit = Limit { what: "batch file", ..limits::VALUE };

#[derive(Args)]
#[command(after_help = r#"Each line is a put, unless "op" says otherwise:
  {"ns":"stock","id":"apples","key":"k","value":12,"ttl":"30d","if_absent":true}
  {"op":"patch","ns":"stock","id":"limes","merge":{"ripe":true},"add":{"count":-1}}
  {"op":"delete","ns":"stock","id":"pears","if_version":"..."}
  {"op":"delete","ns":"stock","id":"plums","from":"a","to":"m"}
  {"op":"delete","ns":"stock","id":"figs","all":true,"timestamp":"2026-03-01T12:00:00Z"}"#)]
pub struct BatchArgs {
    /// The file, or - for stdin
    file: PathBuf,
    #[command(flatten)]
    options: Independent,
    #[command(flatten)]
    write: WriteFlags,
}

pub async fn run(session: &Session, args: BatchArgs) -> Result<()> {
    let name = input::name(&args.file);
    let text = input::read_lines(&args.file, FILE)?;
    let db = session.connect().await?;
    let mut batch = Batch::default();
    for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
        let added = batch.add(&db, line, &args.write.unit).await;
        added.map_err(|error| {
            error.context(format_args!("nothing was written: {name}, line {}", index + 1))
        })?;
    }
    drop(text);
    args.write
        .send(session, &db, Write { independent: args.options.independent, ..batch.write })
        .await
}

#[derive(Default)]
struct Batch {
    write: Write,
    weight: usize,
    formats: HashMap<String, Format>,
}

impl Batch {
    async fn add(&mut self, db: &Db, line: &str, unit: &UnitFlag) -> Result<()> {
        let operation = Operation::parse(line)?;
        let ns = operation.ns();
        if !self.formats.contains_key(ns) {
            self.formats.insert(ns.into(), db.namespace(ns).await?.format);
        }
        let format = self.formats[ns];
        let op = operation.into_op(format, &|text| unit.read(text))?;
        op.validate()?;
        self.weight += op.weight();
        self.write.ops.push(op);
        limits::BATCH_OPS.check(self.write.ops.len())?;
        limits::BATCH_BYTES.check(self.weight)
    }
}
