//! `plugin`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use foreshore::Result;
use foreshore::catalog::{Plugin, PluginSettings};
use foreshore::limits;
use foreshore::plugin::{LogLine, Usage};
use foreshore_json::options::AccessOptions;
use foreshore_json::reports;
use serde_json::json;

use crate::session::Session;
use crate::table::{Table, or_dash};
use crate::{authoring, input, output};

const FOLLOW_EVERY: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Authoring(authoring::Command),
    /// Install a component under a name, or replace the one that has it
    Deploy(DeployArgs),
    /// List the deployed plugins, and how much each has run on this node
    List,
    /// Show what a plugin has lately logged on this node, and why its calls failed
    Logs {
        name: String,
        /// Go on printing lines as they come
        #[arg(long, short)]
        follow: bool,
    },
    /// Bring back the version before this one, with the settings it had
    Rollback { name: String },
    /// Remove a plugin, unless it is a namespace's policy
    Remove { name: String },
}

#[derive(Args)]
pub struct DeployArgs {
    name: String,
    /// The component, as `plugin build` made it
    file: PathBuf,
    #[command(flatten)]
    access: AccessOptions,
    /// Let calls use all of those scopes, whatever the caller's own grant
    #[arg(long)]
    as_owner: bool,
    /// Settings that the plugin can read, or @FILE
    #[arg(long, value_name = "JSON")]
    config: Option<OsString>,
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let (done, name, position) = match command {
        Command::Authoring(command) => return authoring::run(session, command).await,
        Command::List => return list(session).await,
        Command::Logs { name, follow } => return logs(session, &name, follow).await,
        Command::Deploy(DeployArgs { name, file, access, as_owner, config }) => {
            let component = input::read_file(&file, limits::PLUGIN)?.into();
            let config =
                config.map(|it| input::json(&it, limits::PLUGIN_CONFIG, "--config")).transpose()?;
            let (read, write) = (access.read.into(), access.write.into());
            let settings = PluginSettings { read, write, as_owner, config };
            let position = session.connect().await?.deploy(&name, component, settings).await?;
            ("deployed", name, position)
        }
        Command::Rollback { name } => {
            let position = session.connect().await?.roll_back_plugin(&name).await?;
            ("rolled back", name, position)
        }
        Command::Remove { name } => {
            let position = session.connect().await?.remove_plugin(&name).await?;
            ("removed", name, position)
        }
    };
    let object = json!({"name": name, "position": position});
    session.report(format_args!("{done} plugin {name}"), object)
}

async fn list(session: &Session) -> Result<()> {
    let db = session.connect().await?;
    let plugins = db.plugins().await?;
    // Any member may list the plugins that it may call, but usage is for administrators only.
    let usage = match db.plugin_usage().await {
        Err(error) if error.is_transient() => return Err(error),
        usage => usage.ok(),
    };
    let mut table = Table::new(&[
        "NAME",
        "KIND",
        "HASH",
        "CALLS",
        "ERRORS",
        "TIME",
        "FUNCTIONS",
        "READ",
        "WRITE",
        "RUNS AS",
    ]);
    for plugin in plugins {
        let usage: Option<Usage> =
            usage.as_ref().map(|all| all.get(&plugin.name).copied().unwrap_or_default());
        if session.json {
            output::json(&reports::plugin(&plugin, usage))?;
            continue;
        }
        let Plugin { name, hash, kind, functions, settings, .. } = plugin;
        let if_callable = |text: String| or_dash((!functions.is_empty()).then_some(text));
        table.push([
            name,
            kind.to_string(),
            format!("{hash:.12}"),
            or_dash(usage.map(|usage| usage.calls)),
            or_dash(usage.map(|usage| usage.errors)),
            or_dash(usage.map(|usage| format!("{:.3}s", usage.time.as_secs_f64()))),
            if_callable(functions.join(", ")),
            if_callable(settings.read.to_string()),
            if_callable(settings.write.to_string()),
            if_callable(if settings.as_owner { "owner" } else { "caller" }.into()),
        ]);
    }
    table.print()
}

async fn logs(session: &Session, name: &str, follow: bool) -> Result<()> {
    let (db, mut after) = (session.connect().await?, None);
    loop {
        for line in db.plugin_logs(name, after).await? {
            let LogLine { time, level, source, message } = &line;
            session.report(format_args!("{time} {level:5} {source}: {message}"), json!(line))?;
            after = Some(*time);
        }
        if !follow {
            return Ok(());
        }
        tokio::time::sleep(FOLLOW_EVERY).await;
    }
}
