//! `dev`: a core and an edge in one process, in a folder that goes when they do.

use std::path::Path;

use foreshore::admin::Invite;
use foreshore::{Db, Error, Grant, Result, Role};
use foreshore_core::{Core, CoreOptions};
use foreshore_edge::{Edge, EdgeOptions};
use foreshore_http::HttpPort;
use foreshore_server::raise_open_file_limit;
use serde_json::json;
use tokio::signal::unix::SignalKind;

use super::node::ANY_LOOPBACK_PORT;
use crate::logging;
use crate::session::Session;
use crate::stop::Stop;

pub async fn run(session: &Session) -> Result<()> {
    logging::start("warn", None)?;
    raise_open_file_limit();
    // Closing the terminal should clean up too.
    let mut stop = Stop::on(&[SignalKind::hangup()])?;
    let folder = tempfile::TempDir::with_prefix("foreshore-dev-")
        .map_err(|cause| Error::internal(format!("cannot make a temporary folder: {cause}")))?;
    let (core_dir, edge_dir) = (folder.path().join("core"), folder.path().join("edge"));

    let port = HttpPort::bind(ANY_LOOPBACK_PORT, None).await?;
    let mut options = CoreOptions::new(&core_dir);
    options.listen = ANY_LOOPBACK_PORT;
    options.urls = vec![port.websocket_url()];
    let core = Core::start(options).await?;
    let admin = Db::connect(&core_dir).await?;
    let ticket = admin.invite(Invite::new("edge", Role::Edge, Grant::everything())).await?;
    let token = admin.create_token("console", Role::Admin, Grant::everything()).await?;
    admin.close().await;
    let mut options = EdgeOptions::new(&edge_dir).ticket(ticket);
    options.listen = Some(ANY_LOOPBACK_PORT.into());
    let edge = Edge::start(options).await?;
    let (url, http) = (port.url(), port.serve(core.service()));

    let welcome = if session.json {
        json!({"core": core_dir.to_string_lossy(), "edge": edge_dir.to_string_lossy(), "http": url, "token": token}).to_string()
    } else {
        let (address, tour) = (core.address(), getting_started(&core_dir, &edge_dir));
        format!("ready {address}\n{tour}\nThe console is at {url}/#token={token}")
    };
    // Not through `output`, which would exit on a closed pipe and leave the folder behind.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), (welcome + "\n").as_bytes());

    let either_failed = async {
        tokio::select! {
            error = core.failed() => error,
            error = edge.failed() => error,
        }
    };
    let failure = stop.unless_signalled(either_failed).await;
    let shutdown = async {
        http.close().await;
        edge.shutdown().await.and(core.shutdown().await)
    };
    stop.finish(failure, shutdown).await
}

fn getting_started(core_dir: &Path, edge_dir: &Path) -> String {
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
