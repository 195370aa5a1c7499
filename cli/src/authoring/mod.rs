//! A plugin author's commands. They work on a project's folder and need no running node.

mod build;
#[cfg(feature = "core")]
mod cases;
#[cfg(feature = "core")]
mod compare;
mod new;
#[cfg(feature = "core")]
mod runner;
#[cfg(feature = "core")]
mod users;

use std::path::PathBuf;

use clap::Subcommand;
use foreshore::Result;
use serde_json::json;

use crate::output;
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Start a Rust plugin, with an example, its tests and a copy of the SDK
    New {
        dir: PathBuf,
        #[arg(long, default_value = "function")]
        kind: new::Kind,
        /// What to call it [default: the folder's name]
        #[arg(long)]
        name: Option<String>,
    },
    /// Compile a Rust plugin, or a workspace of them, into components
    Build {
        dir: PathBuf,
        /// Where to leave NAME.wasm
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Build a plugin, and run its cases.toml on a throw-away core
    #[cfg(feature = "core")]
    Test {
        dir: PathBuf,
        /// Test this component, in any language, and build nothing
        #[arg(long, value_name = "FILE")]
        component: Option<PathBuf>,
    },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    match command {
        Command::New { dir, kind, name } => {
            let name = new::create(&dir, name, kind)?;
            if let Some(manifest) = new::enclosing_workspace(&dir) {
                output::warn(format_args!(
                    "a plugin is a workspace of its own; add it to `exclude` in {}",
                    manifest.display()
                ));
            }
            let text = format!("created {name} in {}; `plugin test` tries it", dir.display());
            session.report(text, json!({"name": name, "dir": dir.to_string_lossy()}))
        }
        Command::Build { dir, out } => {
            build::build(&dir, out.as_deref())?.iter().try_for_each(|file| {
                session.report(file.display(), json!({"file": file.to_string_lossy()}))
            })
        }
        #[cfg(feature = "core")]
        Command::Test { dir, component } => runner::test(session, &dir, component).await,
    }
}
