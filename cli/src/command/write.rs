//! `put`, `patch` and `delete`, and how any write is sent and reported.

use std::ffi::{OsStr, OsString};

use clap::Args;
use foreshore::{Db, Error, Format, Outcome, Put, Receipt, Result, Vector, Write, limits};
use foreshore_json::options::{
    Background, DelayOptions, DeleteOptions, PatchOptions, PutOptions, WriteOptions,
};
use foreshore_json::results;

use super::delayed;
use crate::flags::UnitFlag;
use crate::input;
use crate::session::Session;

#[derive(Args)]
pub struct WriteFlags {
    #[command(flatten)]
    pub unit: UnitFlag,
    #[command(flatten)]
    options: WriteOptions,
    #[command(flatten)]
    background: Background,
    #[command(flatten)]
    later: DelayOptions,
}

impl WriteFlags {
    pub async fn send(self, session: &Session, db: &Db, write: Write) -> Result<()> {
        let write = self.options.apply(self.background.apply(write));
        if let Some(delay) = self.later.delay(self.unit.timestamp_unit)? {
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
    #[command(flatten)]
    options: PutOptions,
    /// A list of numbers to keep with the item, or @FILE
    #[arg(long, value_name = "JSON")]
    vector: Option<OsString>,
    #[command(flatten)]
    write: WriteFlags,
}

pub async fn put(session: &Session, args: PutArgs) -> Result<()> {
    let put =
        args.options.apply(Put::new(&args.ns, args.id, ""), args.write.unit.timestamp_unit)?;
    let vector = args.vector.as_deref().map(vector).transpose()?;
    let (db, value) = read_value(session, &args.ns, &args.value).await?;
    let put = Put { vector, value: foreshore::Value::Inline(value.into()), ..put };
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
pub struct PatchArgs {
    /// The namespace
    ns: String,
    /// The record
    id: String,
    /// The fields to set, with null for those to remove (RFC 7396); or @FILE, or - for stdin
    #[arg(value_name = "JSON")]
    merge: Option<OsString>,
    #[command(flatten)]
    options: PatchOptions,
    #[command(flatten)]
    write: WriteFlags,
}

pub async fn patch(session: &Session, args: PatchArgs) -> Result<()> {
    let read = |argument: &OsStr| input::json(argument, limits::PATCHED, "the merge patch");
    let merge = args.merge.as_deref().map(read).transpose()?;
    let op = args.options.patch(args.ns, args.id, merge.map(Into::into))?;
    args.write.send(session, &session.connect().await?, Write::from_iter([op])).await
}

#[derive(Args)]
pub struct DeleteArgs {
    /// The namespace
    ns: String,
    /// The record
    id: String,
    #[command(flatten)]
    options: DeleteOptions,
    #[command(flatten)]
    write: WriteFlags,
}

pub async fn delete(session: &Session, args: DeleteArgs) -> Result<()> {
    args.options.refuse_empty_from()?;
    let op = args.options.op(args.ns, args.id, args.write.unit.timestamp_unit)?;
    args.write.send(session, &session.connect().await?, Write::from_iter([op])).await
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
