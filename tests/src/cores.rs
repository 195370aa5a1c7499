//! A cluster of several cores, each known by its number. The founder is number 0.

use std::ops::{Index, IndexMut};

use foreshore::cluster::Standing;
use foreshore::{Db, Grant, Role};

use crate::{Cluster, Process, WAIT_LIMIT, eventually};

pub struct Cores {
    joined: Vec<Process>,
    pub cluster: Cluster,
    /// An administrator who has logged in, and so finds whichever cores there are.
    pub admin: Db,
}

impl Cores {
    /// Starts them with these flags, and waits until all vote.
    pub async fn start(count: usize, args: &[&str]) -> Self {
        let mut cores = Self::around(Cluster::start_with(args).await).await;
        for _ in 1..count {
            cores.add(args).await;
        }
        cores.wait_for_voters(count).await;
        cores
    }

    pub async fn around(cluster: Cluster) -> Self {
        let ticket = cluster.ticket("admin", Role::Admin, Grant::default()).await;
        let admin = Db::login(&ticket, cluster.path("admin"), None).await.expect("it logs in");
        Self { joined: Vec::new(), cluster, admin: admin.with_timeout(WAIT_LIMIT) }
    }

    pub fn name(number: usize) -> String {
        if number == 0 { "core".into() } else { format!("core{number}") }
    }

    /// Gives the new core's number.
    pub async fn add(&mut self, args: &[&str]) -> usize {
        let name = Self::name(self.count());
        let invite = foreshore::admin::Invite::new(&name, Role::Core, Grant::default());
        let ticket = self.admin.invite(invite).await.expect("the ticket is made");
        self.joined
            .push(Process::core(self.cluster.path(&name), &[&["--join", &ticket], args].concat()));
        self.joined.len()
    }

    pub fn count(&self) -> usize {
        1 + self.joined.len()
    }

    pub async fn wait_for_voters(&self, count: usize) {
        eventually("the voters all answer", async || {
            let cores = self.admin.cores().await.ok()?;
            let voters = cores
                .iter()
                .filter(|it| it.standing.votes() && it.position.is_some() && it.problem.is_none());
            (voters.count() == count).then_some(())
        })
        .await;
    }

    /// Waits until a running core leads.
    pub async fn leader(&self) -> usize {
        eventually("a core leads", async || {
            let cores = self.admin.cores().await.ok()?;
            let leader =
                cores.iter().find(|it| it.standing == Standing::Leader && it.position.is_some())?;
            (0..self.count())
                .find(|number| Self::name(*number) == leader.name && self[*number].is_started())
        })
        .await
    }
}

impl Index<usize> for Cores {
    type Output = Process;

    fn index(&self, number: usize) -> &Process {
        number.checked_sub(1).map_or(&self.cluster.core, |at| &self.joined[at])
    }
}

impl IndexMut<usize> for Cores {
    fn index_mut(&mut self, number: usize) -> &mut Process {
        number.checked_sub(1).map_or(&mut self.cluster.core, |at| &mut self.joined[at])
    }
}
