//! `call`.

use std::ffi::OsString;

use clap::Args;
use foreshore::{Call, CallResult, Result, limits};
use foreshore_json::options::{CallOptions, DelayOptions};
use foreshore_json::results;

use super::delayed;
use crate::flags::{FreshnessFlags, UnitFlag};
use crate::session::Session;
use crate::{input, output};

#[derive(Args)]
pub struct CallArgs {
    plugin: String,
    function: String,
    /// The argument, @FILE, or - for stdin
    #[arg(value_name = "JSON", default_value = "null")]
    argument: OsString,
    #[command(flatten)]
    options: CallOptions,
    #[command(flatten)]
    freshness: FreshnessFlags,
    #[command(flatten)]
    later: DelayOptions,
    #[command(flatten)]
    unit: UnitFlag,
}

pub async fn run(session: &Session, args: CallArgs) -> Result<()> {
    let argument = input::text(&args.argument, limits::CALL_BYTES)?;
    let call = args.options.apply(Call::new(args.plugin, args.function, argument));
    call.validate()?;
    if let Some(delay) = args.later.delay(args.unit.timestamp_unit)? {
        return delayed::send(session, &session.connect().await?, call.into(), delay).await;
    }
    let result = args.freshness.apply(session.connect().await?).call(call).await?;
    if session.json { output::json_text(results::call(&result)) } else { print(&result) }
}

fn print(CallResult { value, entry, .. }: &CallResult) -> Result<()> {
    match entry {
        Some(entry) if value.is_empty() => {
            output::note(format_args!(
                "queued as entry {entry}; this edge lacks the data to try it"
            ));
            return Ok(());
        }
        Some(entry) => {
            output::note(format_args!("queued as entry {entry}; the result is tentative"))
        }
        None => {}
    }
    output::value(value, true)
}
