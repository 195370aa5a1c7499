//! `dev`: a core and an edge in one process, in a folder that goes when they do.

use std::path::Path;

use foreshore::admin::Invite;
use foreshore::{Db, Error, Grant, Result, Role};
use foreshore_core::{Core, CoreOptions};
use foreshore_edge::{Edge, EdgeOptions};
use serde_json::json;
use tokio::signal::unix::SignalKind;

use super::node::{ANY_LOOPBACK_PORT, start_logging};
use super::stop::Stop;
use crate::session::Session;

pub async fn run(session: &Session) -> Result<()> {
    start_logging("warn")?;
    // Closing the terminal should clean up too.
    let mut stop = Stop::on(&[SignalKind::hangup()])?;
    let folder = tempfile::TempDir::with_prefix("foreshore-dev-")
        .map_err(|cause| Error::internal(format!("cannot make a temporary folder: {cause}")))?;
    let (core_dir, edge_dir) = (folder.path().join("core"), folder.path().join("edge"));

    let mut options = CoreOptions::new(&core_dir);
    options.listen = ANY_LOOPBACK_PORT;
    let core = Core::start(options).await?;
    let edge = start_edge(&core_dir, &edge_dir).await?;

    let welcome = if session.json {
        json!({"core": core_dir.to_string_lossy(), "edge": edge_dir.to_string_lossy()}).to_string()
    } else {
        format!("ready {}\n{}", core.address(), tour(&core_dir, &edge_dir))
    };
    // Not through `output`, which would exit on a closed pipe and leave the folder behind.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), (welcome + "\n").as_bytes());

    let either_failed = async {
        tokio::select! {
            error = core.failed() => error,
            error = edge.failed() => error,
        }
    };
    let failure = stop.unless_asked(either_failed).await;
    stop.finish(failure, async { edge.shutdown().await.and(core.shutdown().await) }).await
}

async fn start_edge(core_dir: &Path, edge_dir: &Path) -> Result<Edge> {
    let admin = Db::connect(core_dir).await?;
    let ticket = admin.invite(Invite::new("edge", Role::Edge, Grant::everything())).await;
    admin.close().await;
    let mut options = EdgeOptions::new(edge_dir);
    options.ticket = Some(ticket?);
    options.listen = Some(ANY_LOOPBACK_PORT);
    Edge::start(options).await
}

fn tour(core_dir: &Path, edge_dir: &Path) -> String {
    let program = shell_word(std::env::args_os().next().unwrap_or("foreshore".into()).as_ref());
    let (core, edge) = (shell_word(core_dir), shell_word(edge_dir));
    format!(
        r#"
A core and an edge are running. Ctrl-C stops them and deletes their data.
In another terminal, try:

  core={core}
  edge={edge}

  {program} --node "$core" ns create stock --mode timestamp
  {program} --node "$edge" put stock apples '{{"count": 12}}' --wait
  {program} --node "$core" get stock apples
  {program} --node "$edge" scan stock --where 'count > 10'
  {program} --node "$edge" watch stock --with-state
"#
    )
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
