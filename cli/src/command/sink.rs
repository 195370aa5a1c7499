//! `sink`.

use clap::Subcommand;
use foreshore::units::format_size;
use foreshore::{Db, NewSink, Result, Scope, SinkStatus};
use foreshore_json::options::SinkOptions;
use foreshore_json::{reports, results};
use futures::TryStreamExt;
use serde_json::json;

use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

#[derive(Subcommand)]
pub enum Command {
    /// Post every later change of a scope to a URL, and print the secret that signs them
    Create {
        name: String,
        /// NS, NS/ID-PREFIX, or '*' for every namespace
        scope: Scope,
        url: String,
        #[command(flatten)]
        options: SinkOptions,
    },
    /// Show the state of each sink
    List,
    /// Show the messages that a sink has set aside
    Dead {
        name: String,
        /// Forget them instead
        #[arg(long)]
        discard: bool,
    },
    /// Have a sink send its dead letters again, and go on if its endpoint had stopped it
    Replay { name: String },
    /// Remove a sink, and its dead letters
    Drop { name: String },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, position, name) = match command {
        Command::Create { name, scope, url, options } => {
            let secret = db.create_sink(options.apply(NewSink::new(&name, scope, url))).await?;
            return session.report(&secret, json!({"name": name, "secret": secret}));
        }
        Command::List => return list(session, db.sinks().await?),
        Command::Dead { name, discard: false } => return dead(session, &db, &name).await,
        Command::Dead { name, .. } => {
            ("discarded the dead letters of", db.discard_dead_letters(&name).await?, name)
        }
        Command::Replay { name } => {
            ("replaying the dead letters of", db.replay_sink(&name).await?, name)
        }
        Command::Drop { name } => ("dropped", db.drop_sink(&name).await?, name),
    };
    session.report(format_args!("{done} sink {name}"), json!({"name": name, "position": position}))
}

fn list(session: &Session, sinks: Vec<SinkStatus>) -> Result<()> {
    if session.json {
        return sinks.iter().try_for_each(|sink| output::json(&reports::sink(sink)));
    }
    let mut table = Table::new(&["NAME", "SCOPE", "URL", "POSITION", "DEAD", "GAPS", "PROBLEM"]);
    for SinkStatus {
        settings: NewSink { name, scope, url, .. },
        position,
        dead,
        is_replaying,
        gaps,
        problem,
        ..
    } in sinks
    {
        let dead = format!("{dead}{}", if is_replaying { ", replaying" } else { "" });
        table.push([
            name,
            scope.to_string(),
            url,
            position.to_string(),
            dead,
            gaps.to_string(),
            or_dash(problem),
        ]);
    }
    table.print()
}

async fn dead(session: &Session, db: &Db, sink: &str) -> Result<()> {
    let (mut table, mut letters) =
        (Table::new(&["NUMBER", "TIME", "SIZE", "CAUSE"]), db.dead_letters(sink));
    while let Some(letter) = letters.try_next().await? {
        if session.json {
            output::json_text(results::dead_letter(&letter))?;
        } else {
            let size = format_size(letter.body.len() as u64);
            table.push([letter.number.to_string(), letter.time.to_string(), size, letter.cause]);
        }
    }
    table.print()
}
