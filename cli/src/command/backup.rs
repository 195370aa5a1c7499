//! `backup`, and the flags with which a core takes backups by itself.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};
use foreshore::limits::Limit;
use foreshore::units::{format_size, parse_duration, parse_size};
use foreshore::{Error, Result};
use foreshore_core::backup::{Backup, Contents, CreateOptions, Passphrase, Repository, Schedule};
use serde_json::json;

use crate::session::Session;
use crate::table::Table;
use crate::{input, output};

const PASSPHRASE_VARIABLE: &str = "FORESHORE_BACKUP_PASSPHRASE";
const PASSPHRASE: Limit = Limit { what: "passphrase file", unit: "bytes", max: 64 << 10 };
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
pub enum Command {
    /// Back up the running core that --node talks to, adding only what has changed
    Create {
        #[command(flatten)]
        place: PlaceArg,
        #[command(flatten)]
        passphrase: PassphraseFlag,
        /// The most to read from the core each second; 0 is no limit [default: 64MiB]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        rate: Option<u64>,
        /// Write everything again, which repairs damaged parts
        #[arg(long)]
        full: bool,
        /// Use a place whose earlier backups were removed on purpose, or whose keys/ is lost
        #[arg(long)]
        start_anew: bool,
    },
    /// Show the complete backups, oldest first
    List(PlaceArg),
    /// Read every backup and the log, and decrypt them if there is a passphrase; exit 1 on damage
    Verify {
        #[command(flatten)]
        place: PlaceArg,
        #[command(flatten)]
        passphrase: PassphraseFlag,
    },
    /// Delete all but the newest backups
    Prune {
        #[command(flatten)]
        place: PlaceArg,
        /// How many to keep
        #[arg(long, value_name = "N")]
        keep: NonZeroUsize,
    },
}

#[derive(Args)]
pub struct PlaceArg {
    /// A folder, file:///FOLDER, or s3://BUCKET/PREFIX with the AWS_ variables set
    pub url: String,
}

#[derive(Args)]
pub struct PassphraseFlag {
    /// Holds the passphrase that backups are encrypted under [default: $FORESHORE_BACKUP_PASSPHRASE]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

impl PassphraseFlag {
    pub fn require(&self) -> Result<Passphrase> {
        passphrase(self.passphrase_file.as_deref())?
            .ok_or_else(|| no_passphrase("--passphrase-file"))
    }
}

fn passphrase(file: Option<&Path>) -> Result<Option<Passphrase>> {
    let text = match (file, std::env::var_os(PASSPHRASE_VARIABLE)) {
        (Some(file), _) => input::read_lines(file, PASSPHRASE)?,
        (None, None) => return Ok(None),
        (None, Some(text)) => (text.into_string())
            .map_err(|_| Error::invalid(format!("{PASSPHRASE_VARIABLE} is not UTF-8")))?,
    };
    Passphrase::new(text.trim_end_matches(['\r', '\n'])).map(Some)
}

fn no_passphrase(flag: &str) -> Error {
    Error::invalid(format!(
        "backups are encrypted under a passphrase: set {PASSPHRASE_VARIABLE}, or pass {flag} FILE"
    ))
}

#[derive(Args)]
#[command(next_help_heading = "Backups, taken while this core leads")]
pub struct ScheduleFlags {
    /// Where to keep them and archive the log: a folder, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "URL")]
    backup_to: Option<String>,
    /// How often to take one [default: 1d]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    backup_every: Option<Duration>,
    /// How many to keep [default: 7]
    #[arg(long, value_name = "N")]
    backup_keep: Option<NonZeroUsize>,
    /// How often to archive the log [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    backup_log_every: Option<Duration>,
    /// The most to read each second; 0 is no limit [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    backup_rate: Option<u64>,
    /// Holds the passphrase that they are encrypted under [default: $FORESHORE_BACKUP_PASSPHRASE]
    #[arg(long, value_name = "FILE")]
    backup_passphrase_file: Option<PathBuf>,
}

fn period(text: &str) -> Result<Duration> {
    Some(parse_duration(text)?)
        .filter(|it| !it.is_zero())
        .ok_or_else(|| Error::invalid("it must be more than zero"))
}

impl ScheduleFlags {
    pub fn into_schedule(self) -> Result<Option<Schedule>> {
        let Some(url) = self.backup_to else {
            let has_any = self.backup_every.or(self.backup_log_every).is_some()
                || self.backup_keep.is_some()
                || self.backup_rate.is_some()
                || self.backup_passphrase_file.is_some();
            let nowhere =
                || Error::invalid("the backup settings need --backup-to, or none will be taken");
            return if has_any { Err(nowhere()) } else { Ok(None) };
        };
        let passphrase = passphrase(self.backup_passphrase_file.as_deref())?;
        let mut options = CreateOptions::new(
            passphrase.ok_or_else(|| no_passphrase("--backup-passphrase-file"))?,
        );
        options.rate = self.backup_rate.unwrap_or(options.rate);
        let mut schedule = Schedule::new(&url, options)?;
        schedule.every = self.backup_every.unwrap_or(schedule.every);
        schedule.keep = self.backup_keep.unwrap_or(schedule.keep);
        schedule.log_every = self.backup_log_every.unwrap_or(schedule.log_every);
        Ok(Some(schedule))
    }
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    match command {
        Command::Create { place, passphrase, rate, full, start_anew } => {
            let mut options = CreateOptions::new(passphrase.require()?);
            (options.rate, options.full) = (rate.unwrap_or(options.rate), full);
            options.start_anew = start_anew;
            let repository = Repository::open_to_write(&place.url, session.node()?, start_anew)?;
            create(session, &repository, &options).await
        }
        Command::List(place) => list(session, &Repository::open(&place.url)?.contents().await?),
        Command::Verify { place, passphrase: flag } => {
            verify(session, &place.url, passphrase(flag.passphrase_file.as_deref())?).await
        }
        Command::Prune { place, keep } => {
            let pruned = Repository::open(&place.url)?.prune(keep).await?;
            let (backups, bytes) = (pruned.backups, pruned.bytes_freed);
            let text = format!("backups deleted: {backups}; freed: {}", format_size(bytes));
            session.report(text, json!({"deleted": backups, "bytes_freed": bytes}))
        }
    }
}

async fn create(session: &Session, repository: &Repository, options: &CreateOptions) -> Result<()> {
    let (node, timeout) = (session.node()?, session.timeout.unwrap_or(CONNECT_TIMEOUT));
    let created = repository.create(node, timeout, options).await?;
    if !created.is_current {
        output::warn(
            "the core could not reach a majority, so the backup may lack the newest commits",
        );
    }
    let (Backup { name, position, .. }, mut object) = (&created.backup, as_json(&created.backup));
    object["bytes_added"] = created.bytes_added.into();
    let (all, added) = (format_size(created.backup.bytes()), format_size(created.bytes_added));
    session.report(
        format_args!("backed up {all} through {position} as {name}, adding {added}"),
        object,
    )
}

fn as_json(backup: &Backup) -> serde_json::Value {
    json!({
        "name": backup.name,
        "taken": backup.taken,
        "position": backup.position,
        "bytes": backup.bytes(),
        "encrypted": backup.is_encrypted(),
    })
}

fn list(session: &Session, contents: &Contents) -> Result<()> {
    contents.damaged.iter().for_each(|(_, error)| output::warn(error));
    warn_of_unfinished(contents);
    let plain = contents.backups.iter().filter(|backup| !backup.is_encrypted()).count();
    if plain > 0 {
        output::warn(format_args!(
            "backups of an earlier release, which are not encrypted: {plain}; pruning removes them in turn"
        ));
    }
    if session.json {
        return contents.backups.iter().try_for_each(|backup| output::json(&as_json(backup)));
    }
    let mut table = Table::new(&["TAKEN", "POSITION", "SIZE", "NAME"]);
    for backup in &contents.backups {
        table.push([
            backup.taken.to_string(),
            backup.position.to_string(),
            format_size(backup.bytes()),
            backup.name.clone(),
        ]);
    }
    table.print()?;
    if let Some((time, position)) = contents.newest().filter(|_| !contents.backups.is_empty()) {
        output::note(format_args!("the newest commit here is {position}, of {time}"));
    }
    Ok(())
}

fn warn_of_unfinished(contents: &Contents) {
    for began in &contents.unfinished {
        output::warn(format_args!(
            "the backup begun at {began} was interrupted, or is still running"
        ));
    }
}

async fn verify(session: &Session, url: &str, passphrase: Option<Passphrase>) -> Result<()> {
    let verdict = Repository::open(url)?.verify(passphrase.as_ref()).await?;
    let (contents, whole, faults) = (&verdict.contents, &verdict.whole, &verdict.faults);
    warn_of_unfinished(contents);
    faults.iter().for_each(output::note);
    let all = contents.backups.len() + contents.damaged.len();
    let newest = contents.newest().map(|(_, position)| position);
    session.report(
        format_args!("whole backups: {} of {all}; faults: {}", whole.len(), faults.len()),
        json!({"whole": whole, "faults": faults, "unfinished": contents.unfinished.len(), "position": newest}),
    )?;
    if faults.is_empty() {
        return Ok(());
    }
    Err(Error::internal(format!(
        "{url} is damaged; `backup create --full` adds a backup that is whole"
    )))
}
