//! The `import` command: opens the file, shows progress, and reports.

use std::fs::{File, Metadata};
use std::io::{self, Write as _};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use foreshore::{Db, Error, Mode, Namespace, Result};
use foreshore_files::{Notify, Reader, Source};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

use super::args::ImportArgs;
use super::batches::{Batches, Batching, Checked};
use super::load::{Load, Observer};
use super::rejects::Rejects;
use super::stats::{Stats, rows};

pub async fn import(db: &Db, args: ImportArgs, json: bool) -> Result<()> {
    // Before any of the input is read.
    args.options.filter()?;
    let is_stdin = args.file == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { args.file.display().to_string() };
    let file = match is_stdin {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(&args.file),
    };
    let (metadata, file) = file
        .and_then(|file| Ok((file.metadata()?, file)))
        .map_err(|cause| Error::invalid(format!("cannot open {name}: {cause}")))?;
    let vectors = args.options.vectors.as_ref().and_then(|path| path.metadata().ok());
    vectors
        .iter()
        .chain([&metadata])
        .try_for_each(|input| check_rejects_is_not_input(&args, input))?;
    let namespace = db.namespace(&args.namespace).await?;
    check_timestamps(&args, &namespace)?;

    let display = Display::new(name.clone(), metadata.is_file().then_some(metadata.len()));
    let stats = load(db, &args, namespace, file, &display).await;
    display.bar.finish_and_clear();
    let (stats, mixed_columns) = stats.map_err(|error| error.context(&name))?;

    let report = match json {
        true => serde_json::to_string(&stats).expect("the counts are plain data"),
        false => stats.to_string(),
    };
    match writeln!(io::stdout(), "{report}") {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::internal(format!("imported {stats}, but cannot print that: {cause}")))
        }
        _ => check_rejected(&args, &stats, mixed_columns).map_err(|error| error.context(&name)),
    }
}

/// An import that set rows aside has not stored the whole file, and so fails.
fn check_rejected(args: &ImportArgs, stats: &Stats, mixed_columns: Option<String>) -> Result<()> {
    let Some(path) = args.rejects.as_ref().filter(|_| stats.rejected > 0) else { return Ok(()) };
    let rejected = rows(stats.rejected);
    if !path.is_file() {
        return Err(Error::invalid(format!("{rejected} rejected")));
    }
    let remedy = match (&args.options.vectors, mixed_columns) {
        (Some(_), _) => {
            "their vectors are not, so correct the whole file and import it again".into()
        }
        (None, Some(columns)) => {
            format!("correct them and import that file, with --text for {columns}")
        }
        (None, None) => "correct them and import that file".to_owned(),
    };
    Err(Error::invalid(format!(
        "{rejected} rejected and set aside in {}, with the causes in {}; {remedy}",
        path.display(),
        Rejects::reasons_path(path).display()
    )))
}

/// Also returns [`Reader::mixed_columns`].
async fn load(
    db: &Db,
    args: &ImportArgs,
    namespace: Namespace,
    file: File,
    display: &Display,
) -> Result<(Stats, Option<String>)> {
    let (options, shown) = (args.options.clone(), display.clone());
    let open = move || {
        let notify: Notify = Rc::new(move |note| shown.note(&note));
        Reader::open(Source::file(file), &namespace, &options, &notify)
    };
    display.bar.set_message("checking the file");
    let batching = Batching { rate: args.rate, collect_rejects: args.rejects.is_some() };
    let (batches, Checked { preamble, repeated, mixed_columns }) = Batches::start(open, batching)
        .await
        .map_err(|error| Error::new(error.kind(), format!("{error}. Nothing was committed.")))?;
    display.bar.reset_eta();
    let rejects =
        args.rejects.as_deref().map(|path| Rejects::create(path, preamble)).transpose()?;
    let interrupted = async {
        if tokio::signal::ctrl_c().await.is_err() {
            std::future::pending().await
        }
    };
    let write = async |write| db.write(write).await;
    let stats = Load::new(args.rate, rejects, display).run(batches, write, interrupted).await?;
    Ok((Stats { repeated, ..stats }, mixed_columns))
}

fn check_rejects_is_not_input(args: &ImportArgs, input: &Metadata) -> Result<()> {
    let Some(rejects) = &args.rejects else { return Ok(()) };
    let is_input = |path: &Path| {
        path.metadata()
            .is_ok_and(|it| it.is_file() && (it.dev(), it.ino()) == (input.dev(), input.ino()))
    };
    if is_input(rejects) || is_input(&Rejects::reasons_path(rejects)) {
        return Err(Error::invalid(
            "--rejects would overwrite a file that is being imported; give it another name",
        ));
    }
    Ok(())
}

fn check_timestamps(args: &ImportArgs, namespace: &Namespace) -> Result<()> {
    let Namespace { name, mode, rules, .. } = namespace;
    match &args.options.timestamp {
        Some(_) if *mode == Mode::Serial => Err(Error::invalid(format!(
            "namespace {name:?} is serial, so the core stamps its writes; leave out --timestamp, \
             or import into a namespace created with --mode timestamp"
        ))),
        None if rules.require_timestamp && !args.options.id.is_empty() => {
            Err(Error::invalid(format!(
                "namespace {name:?} requires each write to bring its timestamp; \
             name the column that holds it with --timestamp"
            )))
        }
        _ => Ok(()),
    }
}

/// Standard error: a bar if it is a terminal, and notes in any case.
#[derive(Clone)]
struct Display {
    name: String,
    bar: ProgressBar,
}

impl Display {
    fn new(name: String, len: Option<u64>) -> Self {
        let (bar, template) = match len {
            Some(len) => (ProgressBar::new(len), "{wide_bar} {percent:>3}%  {msg}  {eta} left"),
            None => (ProgressBar::no_length(), "{spinner} {bytes}  {msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self { name, bar: bar.with_style(style).with_finish(ProgressFinish::AndClear) }
    }
}

impl Observer for Display {
    fn note(&self, note: &str) {
        // A closed standard error is no reason to stop an import.
        self.bar.suspend(|| writeln!(io::stderr(), "{}: {note}", self.name).ok());
    }

    fn advanced(&self, stats: &Stats, file_bytes: u64) {
        self.bar.set_position(file_bytes);
        self.bar.set_message(match stats.rejected {
            0 => format!("{} rows", HumanCount(stats.rows)),
            rejected => {
                format!("{} rows, {} rejected", HumanCount(stats.rows), HumanCount(rejected))
            }
        });
    }
}
