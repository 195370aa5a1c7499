//! The cores of a cluster, and a node's disk. These take an administrator.

use foreshore_model::admin::Admin;
use foreshore_model::cluster::{ClusterChange, CoreStatus, DiskUse};
use foreshore_model::{Position, Result};
use foreshore_protocol::requests;

use crate::Db;

impl Db {
    /// The state of every core, as seen by the connected one. It needs no majority.
    pub async fn cores(&self) -> Result<Vec<CoreStatus>> {
        self.send(requests::Cores).await
    }

    /// Makes a standby a voter.
    pub async fn promote_core(&self, name: &str) -> Result<()> {
        self.change_cluster(ClusterChange::Promote { core: name.into() }).await
    }

    /// Removes a core permanently. Refused if too few of the remaining voters answer.
    pub async fn remove_core(&self, name: &str) -> Result<()> {
        self.change_cluster(ClusterChange::Remove { core: name.into() }).await
    }

    /// Makes this voter the leader, or else the one with the longest log.
    pub async fn transfer_leader(&self, to: Option<&str>) -> Result<()> {
        self.change_cluster(ClusterChange::TransferLeader { to: to.map(Into::into) }).await
    }

    /// Says that the system clock of the connected core is right, though it has jumped. All that
    /// is due by that clock then expires, which cannot be undone.
    pub async fn accept_clock(&self) -> Result<()> {
        self.change_cluster(ClusterChange::AcceptClock).await
    }

    /// Says that a restored cluster is the real one, which starts its sinks, delayed tasks and
    /// scheduled backups. It changes nothing on any other cluster.
    pub async fn activate(&self) -> Result<Position> {
        self.administer(Admin::Activate).await
    }

    /// What takes the space in the node's folder. On an edge, the folder's owner may ask too.
    pub async fn disk_use(&self) -> Result<DiskUse> {
        self.send(requests::Disk).await
    }

    async fn change_cluster(&self, change: ClusterChange) -> Result<()> {
        self.send(requests::ChangeCluster(change)).await
    }
}
