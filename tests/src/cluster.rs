//! A core in a temporary folder, and ways to add members to it.

use std::path::PathBuf;

use foreshore::admin::{Invite, NewNamespace};
use foreshore::{Db, EdgeOptions, Grant, Mode, Role, Scopes};
use tempfile::TempDir;

use crate::{Process, WAIT_LIMIT};

pub struct Cluster {
    pub core: Process,
    /// An administrator's connection to the core. It outlasts restarts.
    pub admin: Db,
    dir: TempDir,
}

/// Scopes separated by spaces.
pub fn scopes(list: &str) -> Scopes {
    list.split_whitespace().map(|scope| scope.parse().expect("a valid scope")).collect()
}

/// A grant from scopes separated by spaces. It may call no plugin.
pub fn grant(read: &str, write: &str) -> Grant {
    Grant { read: scopes(read), write: scopes(write), ..Grant::default() }
}

impl Cluster {
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// With further flags for `foreshore core`.
    pub async fn start_with(args: &[&str]) -> Self {
        let dir =
            tempfile::Builder::new().prefix("foreshore-").tempdir().expect("a temporary folder");
        let core = Process::core(dir.path().join("core"), args);
        Self { admin: core.db().await, core, dir }
    }

    /// A place for a member's folder or any other file, removed with the cluster.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Leaves the folders and logs behind, and says where.
    pub fn keep(&mut self) -> PathBuf {
        self.dir.disable_cleanup(true);
        self.dir.path().into()
    }

    /// Creates a JSON namespace.
    pub async fn namespace(&self, name: &str, mode: Mode) {
        self.admin
            .create_namespace(NewNamespace::new(name).mode(mode))
            .await
            .expect("the namespace is created");
    }

    pub async fn ticket(&self, name: &str, role: Role, grant: Grant) -> String {
        self.admin.invite(Invite::new(name, role, grant)).await.expect("the ticket is made")
    }

    /// Logs a new client in, at the core or at `address`. Its profile is at [`Cluster::path`].
    pub async fn client(&self, name: &str, grant: Grant, address: Option<&str>) -> Db {
        let ticket = self.ticket(name, Role::Client, grant).await;
        Db::login(&ticket, self.path(name), address)
            .await
            .expect("the client logs in")
            .with_timeout(WAIT_LIMIT)
    }

    /// Starts a new edge daemon with further flags, without waiting for its copy.
    pub async fn edge(&self, name: &str, grant: Grant, args: &[&str]) -> Process {
        let ticket = self.ticket(name, Role::Edge, grant).await;
        Process::edge(self.path(name), &[&["--join", &ticket], args].concat())
    }

    /// The options for a new embedded edge.
    pub async fn edge_options(&self, name: &str, grant: Grant) -> EdgeOptions {
        EdgeOptions::new(self.path(name)).ticket(self.ticket(name, Role::Edge, grant).await)
    }

    /// Starts a new edge in this process, and waits until it has caught up.
    pub async fn embedded(&self, name: &str, grant: Grant) -> Db {
        let db = Db::open(self.edge_options(name, grant).await)
            .await
            .expect("the edge opens")
            .with_timeout(WAIT_LIMIT);
        db.sync().await.expect("the edge syncs");
        db
    }
}
