//! The flags that every command takes: which node to talk to, how long to wait, and how to answer.

use std::cell::OnceCell;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use foreshore::units::parse_duration;
use foreshore::{Db, Error, Result};
use foreshore_files::{Encoding, encoding_named};

use crate::output;
use crate::sign_in::SignInFlags;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Session {
    /// Who to talk to, and as whom: a running node's data folder, or a profile made by `login`
    #[arg(long, global = true, env = "FORESHORE_NODE", value_name = "DIR")]
    node: Option<PathBuf>,
    #[command(flatten)]
    sign_in: SignInFlags,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// How long to wait for each answer [default: 10s; 1m for cluster, 5m for sync, 10m for
    /// aggregate and plugin test, 1h for compact and verify, 1d for index wait]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// The encoding of the text files that it reads [default: UTF-8, or as a byte-order mark says]
    #[arg(long, global = true, value_name = "NAME", value_parser = encoding_named)]
    encoding: Option<&'static Encoding>,
    #[arg(skip)]
    opened: OnceCell<Db>,
}

impl Session {
    pub fn node(&self) -> Result<&Path> {
        self.node.as_deref().ok_or_else(|| {
            Error::invalid(
                "no node is chosen: pass --node DIR or set FORESHORE_NODE, naming a running \
                 node's data folder or the folder of a `login`; or sign in, with --url and \
                 --token-file",
            )
        })
    }

    pub async fn connect(&self) -> Result<Db> {
        let db = match (self.sign_in.get(self.node.is_some())?, self.timeout) {
            (Some(user), Some(timeout)) => Db::sign_in_within(user, timeout).await?,
            (Some(user), None) => Db::sign_in(user).await?,
            (None, Some(timeout)) => Db::connect_within(self.node()?, timeout).await?,
            (None, None) => Db::connect(self.node()?).await?,
        };
        Ok(self.opened.get_or_init(|| db).clone())
    }

    /// The connection, if the command has made one.
    pub fn opened(&self) -> Option<&Db> {
        self.opened.get()
    }

    /// For work that takes long: `timeout` holds unless the user gave one.
    pub async fn connect_with_default_timeout(&self, timeout: Duration) -> Result<Db> {
        Ok(self.connect().await?.with_timeout(self.timeout.unwrap_or(timeout)))
    }

    /// Closes the connection, so that the node need not wait for it to time out.
    pub async fn close(self) {
        if let Some(db) = self.opened.into_inner() {
            db.close().await;
        }
    }

    /// Prints a result of one line, in the form that was asked for.
    pub fn report(&self, text: impl Display, object: serde_json::Value) -> Result<()> {
        if self.json { output::json(&object) } else { output::line(text) }
    }
}
