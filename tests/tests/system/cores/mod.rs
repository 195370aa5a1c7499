//! Several cores: losing them, changing them, and recovering from the loss of most.

mod clocks;
mod delayed;
mod failover;
mod membership;
mod recovery;
mod regions;
mod restarts;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use foreshore::{Call, Db, ErrorKind, Grant, Put};
use foreshore_tests::{Cli, Cores, Process, eventually};
use tokio::task::JoinHandle;

use crate::scene::*;

async fn three(args: &[&str]) -> Cores {
    let mut cores = Cores::around(cluster(args).await).await;
    cores.add(args).await;
    cores.add(args).await;
    cores.wait_for_voters(3).await;
    cores
}

/// Callers that each put a new item and add one to a counter, over and over. None may fail.
struct Load {
    callers: Vec<JoinHandle<u64>>,
    rounds: Arc<AtomicU64>,
    is_over: Arc<AtomicBool>,
}

impl Load {
    fn start(handles: &[&Db]) -> Self {
        let (rounds, is_over) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let caller = |(caller, db): (usize, &&Db)| {
            let (db, rounds, is_over) = (Db::clone(db), rounds.clone(), is_over.clone());
            tokio::spawn(async move {
                let mut done = 0;
                while !is_over.load(Ordering::Relaxed) {
                    // A second run of it would find the item there.
                    db.write(Put::new("stock", format!("{caller}/{done}"), "1").if_absent())
                        .await
                        .unwrap();
                    let add = format!(r#"{{"ns":"stock","id":"count{caller}","by":1}}"#);
                    let total = db.call(Call::new("counter", "add", add)).await.unwrap().value;
                    done += 1;
                    assert_eq!(total, done.to_string());
                    rounds.fetch_add(1, Ordering::Relaxed);
                }
                done
            })
        };
        Self { callers: handles.iter().enumerate().map(caller).collect(), rounds, is_over }
    }

    async fn goes_on(&self) {
        let goal = self.rounds.load(Ordering::Relaxed) + 30;
        eventually("the load goes on", async || {
            assert!(!self.callers.iter().any(JoinHandle::is_finished), "a caller has failed");
            (self.rounds.load(Ordering::Relaxed) >= goal).then_some(())
        })
        .await;
    }

    /// Checks that every running core has all that was acknowledged, and no more.
    async fn finish(self, cores: &Cores) {
        self.is_over.store(true, Ordering::Relaxed);
        let counts = futures::future::try_join_all(self.callers).await.unwrap();
        for number in (0..cores.count()).filter(|number| cores[*number].is_started()) {
            let db = cores[number].db().await;
            for (caller, count) in counts.iter().enumerate() {
                assert_eq!(ids(&db, &format!("stock/{caller}/")).await.len() as u64, *count);
                assert_eq!(
                    value(&db, "stock", &format!("count{caller}")).await,
                    Some(count.to_string())
                );
            }
        }
    }
}

fn admin_cli(cores: &Cores) -> Cli {
    Cli::new(cores.cluster.path("admin"))
}

fn standings(cli: &Cli) -> Vec<String> {
    let text = |core: &serde_json::Value, field: &str| core[field].as_str().unwrap().to_owned();
    let cores = cli.json(&["cluster", "status"]);
    let mut all =
        Vec::from_iter(cores.iter().map(|it| text(it, "name") + " " + &text(it, "standing")));
    all.sort();
    all
}

/// Runs the core's command line, which must end by itself.
fn start_fails(core: &Process, code: i32, cause: &str) {
    let start = ["core", "--data", core.dir.to_str().unwrap()];
    let args = Vec::from_iter(start.into_iter().chain(core.args.iter().map(String::as_str)));
    core.cli().run(&args).fails(code, cause);
}
