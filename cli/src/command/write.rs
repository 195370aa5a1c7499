//! `put` and `delete`, and how any write is sent and reported.

use std::ffi::{OsStr, OsString};

use bytes::Bytes;
use clap::Args;
use foreshore::{
    Condition, Db, Delete, DeleteRange, Error, Expiry, Format, Outcome, Put, Receipt, RequestId,
    Result, Vector, Version, Write, limits,
};
use foreshore_json::results;

use super::delayed::{self, DelayFlags};
use crate::flags::{self, UnitFlag};
use crate::input;
use crate::session::Session;

#[derive(Args)]
pub struct WriteFlags {
    #[command(flatten)]
    pub unit: UnitFlag,
    /// Names the write, so that running it again takes no effect
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
    /// On an edge, wait for the core's decision instead of answering `queued`
    #[arg(long)]
    wait: bool,
    /// Yield to other writes, and be marked as a backfill for watchers and sinks
    #[arg(long)]
    background: bool,
    #[command(flatten)]
    later: DelayFlags,
}

impl WriteFlags {
    pub async fn send(self, session: &Session, db: &Db, write: Write) -> Result<()> {
        let request = self.request_id.map(RequestId::Named);
        let write = Write {
            request,
            wait: self.wait,
            ..if self.background { write.background() } else { write }
        };
        if let Some(delay) = self.later.delay(&self.unit)? {
            return delayed::send(session, db, write.into(), delay).await;
        }
        let receipt = db.write(write).await?;
        session.report(describe(&receipt), results::receipt(&receipt))?;
        (1..).zip(receipt.outcomes).try_for_each(|(number, outcome)| match outcome {
            Outcome::Rejected(cause) => {
                Err(cause
                    .context(format_args!("the first that was rejected is operation {number}")))
            }
            _ => Ok(()),
        })
    }
}

#[derive(Args)]
pub struct PutArgs {
    /// The namespace
    ns: String,
    /// The record
    id: String,
    /// The value, @FILE, or - for stdin
    value: OsString,
    /// The item's key within the record [default: the empty key]
    #[arg(long, value_parser = flags::key())]
    key: Option<Bytes>,
    /// When the source knew this, as RFC 3339 or microseconds; for timestamp namespaces
    #[arg(long, value_name = "TIME")]
    timestamp: Option<String>,
    /// How long the item lives, or `none` [default: the namespace's TTL]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Expiry>,
    /// A list of numbers to keep with the item, or @FILE
    #[arg(long, value_name = "JSON")]
    vector: Option<OsString>,
    /// Only if the item has this version
    #[arg(long, value_name = "VERSION")]
    if_version: Option<Version>,
    /// Only if there is no such item
    #[arg(long, conflicts_with = "if_version")]
    if_absent: bool,
    #[command(flatten)]
    write: WriteFlags,
}

pub async fn put(session: &Session, args: PutArgs) -> Result<()> {
    let timestamp = args.write.unit.time(args.timestamp.as_deref())?;
    let vector = args.vector.as_deref().map(vector).transpose()?;
    let (db, value) = read_value(session, &args.ns, &args.value).await?;
    let put = Put {
        key: args.key.unwrap_or_default(),
        vector,
        timestamp,
        expiry: args.ttl,
        condition: args
            .if_version
            .map(Condition::Version)
            .or(args.if_absent.then_some(Condition::Absent)),
        ..Put::new(args.ns, args.id, value)
    };
    let sent = args.write.send(session, &db, put.into()).await;
    sent.map_err(|error| input::hint_at_quoting(&args.value, error))
}

/// Connects only once the value has been read, and decodes it if the namespace holds text.
pub async fn read_value(session: &Session, ns: &str, argument: &OsStr) -> Result<(Db, Vec<u8>)> {
    let mut value = input::content(argument, limits::VALUE)?;
    let db = session.connect().await?;
    if !input::is_plain_utf8(&value) && db.namespace(ns).await?.format == Format::Json {
        value = input::text_of(argument, value)?.into();
    }
    Ok((db, value))
}

fn vector(argument: &OsStr) -> Result<Vector> {
    let json = input::json(argument, limits::CHUNK, "--vector")?;
    match serde_json::from_str::<Vec<f32>>(&json) {
        Ok(components) => Ok(components.as_slice().into()),
        Err(cause) => Err(Error::invalid(format!("--vector takes a list like [0.5, 1]: {cause}"))),
    }
}

#[derive(Args)]
pub struct DeleteArgs {
    /// The namespace
    ns: String,
    /// The record
    id: String,
    /// The item's key within the record [default: the empty key]
    #[arg(long, value_parser = flags::key(), conflicts_with_all = ["from", "to", "all"])]
    key: Option<Bytes>,
    /// Delete the keys from this one on
    #[arg(long, value_name = "KEY", value_parser = flags::key())]
    from: Option<Bytes>,
    /// Delete the keys before this one
    #[arg(long, value_name = "KEY", value_parser = flags::key())]
    to: Option<Bytes>,
    /// Delete the whole record
    #[arg(long, conflicts_with_all = ["from", "to"])]
    all: bool,
    /// When the source knew this, as RFC 3339 or microseconds; for timestamp namespaces
    #[arg(long, value_name = "TIME")]
    timestamp: Option<String>,
    /// Only if the item has this version
    #[arg(long, value_name = "VERSION", conflicts_with_all = ["from", "to", "all"])]
    if_version: Option<Version>,
    #[command(flatten)]
    write: WriteFlags,
}

pub async fn delete(session: &Session, args: DeleteArgs) -> Result<()> {
    let DeleteArgs { ns, id, key, from, to, all, timestamp, if_version, write: flags } = args;
    let timestamp = flags.unit.time(timestamp.as_deref())?;
    let write = if all || from.is_some() || to.is_some() {
        DeleteRange { ns, id, from: from.unwrap_or_default(), to, timestamp }.into()
    } else {
        let condition = if_version.map(Condition::Version);
        Delete { ns, id, key: key.unwrap_or_default(), timestamp, condition }.into()
    };
    flags.send(session, &session.connect().await?, write).await
}

fn describe(receipt: &Receipt) -> String {
    let whole = match receipt.outcome() {
        Outcome::Applied(_) => format!("applied at {}", receipt.position),
        Outcome::Superseded(winner) => format!("superseded by a write with timestamp {winner}"),
        Outcome::Queued(_) => "queued for the core".into(),
        Outcome::Buffered(_) => "buffered: not yet durable, and lost if the node crashes".into(),
        Outcome::Rejected(cause) => format!("rejected: {cause}"),
    };
    let mut parts = vec![format!("{} operations", receipt.outcomes.len())];
    for name in ["superseded", "rejected"] {
        let count = receipt.outcomes.iter().filter(|outcome| outcome.name() == name).count();
        parts.extend((count > 0).then(|| format!("{count} {name}")));
    }
    if receipt.outcomes.len() == 1 { whole } else { format!("{whole} ({})", parts.join(", ")) }
}
