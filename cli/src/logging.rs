//! A node's log, on stderr.

use std::io::{self, IsTerminal};

use clap::ValueEnum;
use foreshore::{Error, Result};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

/// Logs what `FORESHORE_LOG` selects, or else Foreshore's own events from `level` up.
pub fn start(level: &str, format: Option<LogFormat>) -> Result<()> {
    // openraft warns of routine things, such as a vote that came late.
    let default = format!("warn,openraft=error,foreshore={level}");
    let chosen = std::env::var("FORESHORE_LOG").ok().filter(|chosen| !chosen.is_empty());
    let targets: Targets = (chosen.as_deref().unwrap_or(&default).parse())
        .map_err(|cause| Error::invalid(format!("FORESHORE_LOG: {cause}")))?;
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        Some(LogFormat::Json) => lines.json().flatten_event(true).boxed(),
        Some(LogFormat::Text) | None => lines.with_ansi(is_in_colour()).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(targets).init();
    Ok(())
}

pub fn is_in_colour() -> bool {
    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
}
