//! The `export` command: streams a snapshot of a scope to standard output.

use std::io::{self, IsTerminal};

use foreshore::item_json::write_item;
use foreshore::{Db, Error, Filter, Format, Item, Query, Result, check_field};
use foreshore_files::sheet::Sheet;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::args::{ExportArgs, ExportFormat};
use crate::field_check::Scanned;
use crate::spool::Spool;

const FLUSH_BYTES: usize = 64 << 10;
/// How many bytes of items are sampled to choose the columns of CSV.
const SAMPLE_BYTES: usize = 4 << 20;

pub async fn export(db: &Db, args: ExportArgs, json: bool) -> Result<()> {
    match args.format {
        ExportFormat::Csv if json => {
            return Err(Error::invalid("give --json or --format csv, not both"));
        }
        ExportFormat::Jsonl if args.bom || !args.columns.is_empty() => {
            return Err(Error::invalid("--bom and --columns need --format csv"));
        }
        _ => {}
    }
    let filter = Filter::from_options(args.filter.as_deref(), &args.params)?;
    let query = Query { filter, ..Query::scope(args.scope.clone()) };
    query.validate()?;
    crate::field_check::check_fields(db, &query).await?;
    let format = db.namespace(args.scope.ns()).await?.format;
    check_columns(db, &query, &args.columns, format).await.map_err(|it| it.context("--columns"))?;
    let mut items = db.snapshot(query).await?.fuse().boxed();

    let (mut out, mut spool, is_terminal) =
        (Vec::new(), Spool::new(io::stdout()), io::stdout().is_terminal());
    let shown = |text: Vec<u8>| if is_terminal { escape_controls(&text) } else { text };
    let mut sheet = None;
    if args.format == ExportFormat::Csv {
        out.extend_from_slice(if args.bom { "\u{feff}".as_bytes() } else { b"" });
        let columns;
        (columns, items) = choose_columns(&args.columns, format, items).await?;
        sheet.insert(columns).write_header(&mut out);
    }

    let bar = progress_bar();
    let incomplete = |error: Error| match bar.position() {
        0 => error,
        _ => error.context("the export is incomplete"),
    };
    while let Some(item) = items.try_next().await.map_err(incomplete)? {
        match &sheet {
            Some(sheet) => sheet.write_item(&mut out, &item),
            None => {
                write_item(&mut out, &item, format);
                out.push(b'\n');
            }
        }
        bar.inc(1);
        if out.len() >= FLUSH_BYTES
            && !has_reader(spool.write(shown(std::mem::take(&mut out))).await)?
        {
            return Ok(());
        }
    }
    has_reader(spool.finish(shown(out)).await).map(drop)
}

/// Checks that the values have each of these top-level fields. A name is never read as a path.
async fn check_columns(db: &Db, query: &Query, names: &[String], format: Format) -> Result<()> {
    for name in names {
        if format != Format::Json {
            return Err(Error::invalid("the namespace holds bytes, which have no fields"));
        }
        let is_bare = !name.is_empty() && name.chars().all(char::is_alphanumeric);
        let path =
            if is_bare { name.clone() } else { format!("\"{}\"", name.replace('"', "\"\"")) };
        check_field(&mut Scanned(db), query, &path.parse()?).await?;
    }
    Ok(())
}

type Items = BoxStream<'static, Result<Item>>;

/// Gives back the items that it had to look at, followed by the rest.
async fn choose_columns(
    named: &[String],
    format: Format,
    mut items: Items,
) -> Result<(Sheet, Items)> {
    if !named.is_empty() {
        return Ok((Sheet::with_fields(named, format), items));
    }
    let (mut sample, mut weight) = (Vec::new(), 0);
    while weight < SAMPLE_BYTES
        && let Some(item) = items.try_next().await?
    {
        weight += item.weight();
        sample.push(item);
    }
    Ok((Sheet::fitting(&sample, format), stream::iter(sample).map(Ok).chain(items).boxed()))
}

fn progress_bar() -> ProgressBar {
    let bar =
        if io::stdout().is_terminal() { ProgressBar::hidden() } else { ProgressBar::no_length() };
    let style = ProgressStyle::with_template("{spinner} {human_pos} items");
    bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}

/// Whether anyone is still reading.
fn has_reader(written: io::Result<()>) -> Result<bool> {
    match written {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(cause) => {
            Err(Error::internal(format!("the export is incomplete: cannot write it: {cause}")))
        }
    }
}

/// Escapes control characters for a terminal, as JSON does.
fn escape_controls(text: &[u8]) -> Vec<u8> {
    let mut escaped = String::with_capacity(text.len());
    for c in String::from_utf8_lossy(text).chars() {
        if c.is_control() && !"\n\t".contains(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped.into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_is_not_sent_commands() {
        let escaped = escape_controls("é\x1b[2J\u{9b}\r\n".as_bytes());
        assert_eq!(escaped, "é\\u001b[2J\\u009b\\u000d\n".as_bytes());
    }
}
