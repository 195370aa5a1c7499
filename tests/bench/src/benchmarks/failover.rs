//! One client writes without a pause while the leader is taken away, in each of three ways.

use std::cell::Cell;
use std::time::Duration;

use foreshore_tests::{Cores, Process};

use crate::items::{Items, scattered_id};
use crate::load::timed;
use crate::report::{Bench, Figure, Target};

pub async fn run(bench: &Bench) {
    let mut cores = Cores::start(3, &[]).await;
    let (db, items) =
        (cores.admin.clone(), Items::create(&cores.admin, "items", scattered_id).await);
    let ways = [
        ("kill -9", Process::doom as fn(&Process)),
        ("frozen", Process::pause),
        ("SIGTERM", Process::ask_to_stop),
    ];
    for (way, take_away) in ways {
        let mut pauses = Vec::new();
        for _ in 0..bench.scale(9, 1) {
            let (leader, is_over) = (cores.leader().await, Cell::new(false));
            let writing = async {
                let mut longest = Duration::ZERO;
                while !is_over.get() {
                    longest = longest.max(timed(items.put(&db)).await);
                }
                longest
            };
            let outage = async {
                tokio::time::sleep(Duration::from_millis(rand::random_range(300..700))).await;
                take_away(&cores[leader]);
                tokio::time::sleep(Duration::from_secs(2)).await;
                is_over.set(true);
            };
            pauses.push(tokio::join!(writing, outage).0);
            cores[leader].kill();
            cores[leader].start();
            cores.wait_for_voters(3).await;
        }
        pauses.sort();
        bench.show(Figure::time(format!("{way}, median"), pauses[pauses.len() / 2]));
        bench.show(Figure::time("  worst", pauses[pauses.len() - 1]).target(Target::AtMost(2.0)));
    }
    items.check(&db).await;
}
