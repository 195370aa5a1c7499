//! A plugin author's commands. They work on a project's folder and need no running node.

mod build;

use std::path::PathBuf;

use clap::Subcommand;
use foreshore::Result;
use serde_json::json;

use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Compile a Rust plugin, or a workspace of them, into components
    Build {
        dir: PathBuf,
        /// Where to leave NAME.wasm
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    match command {
        Command::Build { dir, out } => {
            build::build(&dir, out.as_deref())?.iter().try_for_each(|file| {
                session.report(file.display(), json!({"file": file.to_string_lossy()}))
            })
        }
    }
}
