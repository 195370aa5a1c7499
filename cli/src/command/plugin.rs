//! `plugin`.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::{Args, Subcommand};
use foreshore::Result;
use foreshore::catalog::{Plugin, PluginSettings};
use foreshore::limits::{self, Limit};
use serde_json::json;

use crate::flags::AccessFlags;
use crate::session::Session;
use crate::table::Table;
use crate::{authoring, input, output};

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Authoring(authoring::Command),
    /// Install a component under a name, or replace the one that has it
    Deploy(DeployArgs),
    /// List the deployed plugins
    List,
    /// Remove a plugin
    Remove { name: String },
}

#[derive(Args)]
pub struct DeployArgs {
    name: String,
    /// The component, as `plugin build` made it
    file: PathBuf,
    #[command(flatten)]
    access: AccessFlags,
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
        Command::List => return list(session, session.connect().await?.plugins().await?),
        Command::Deploy(DeployArgs { name, file, access, as_owner, config }) => {
            let component = input::read_file(&file, limits::PLUGIN)?.into();
            let config = config.as_deref().map(read_config).transpose()?;
            let (read, write) = access.into_scopes();
            let settings = PluginSettings { read, write, as_owner, config };
            let position = session.connect().await?.deploy(&name, component, settings).await?;
            ("deployed", name, position)
        }
        Command::Remove { name } => {
            let position = session.connect().await?.remove_plugin(&name).await?;
            ("removed", name, position)
        }
    };
    let object = json!({"name": name, "position": position});
    session.report(format_args!("{done} plugin {name}"), object)
}

fn read_config(argument: &OsStr) -> Result<String> {
    let config = input::text(argument, Limit { what: "plugin config", ..limits::CALL_BYTES })?;
    foreshore::json::validate(config.as_bytes()).map_err(|error| error.context("--config"))?;
    Ok(config)
}

fn list(session: &Session, plugins: Vec<Plugin>) -> Result<()> {
    let mut table =
        Table::new(&["NAME", "HASH", "FUNCTIONS", "READ", "WRITE", "RUNS AS", "DEPLOYED"]);
    for Plugin { name, hash, functions, settings, deployed_at } in plugins {
        if session.json {
            output::json(&json!({
                "name": name,
                "hash": hash,
                "functions": functions,
                "read": settings.read,
                "write": settings.write,
                "as_owner": settings.as_owner,
                "config": settings.config,
                "deployed_at": deployed_at,
            }))?;
        } else {
            table.push([
                name,
                format!("{hash:.12}"),
                functions.join(", "),
                settings.read.to_string(),
                settings.write.to_string(),
                if settings.as_owner { "owner" } else { "caller" }.into(),
                deployed_at.to_string(),
            ]);
        }
    }
    table.print()
}
