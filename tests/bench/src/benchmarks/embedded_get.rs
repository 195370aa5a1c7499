//! An embedded edge against the stores that an application might embed instead.

use foreshore_tests::{Cluster, grant};

use crate::items::Items;
use crate::peers::{Lmdb, Redb, Sqlite};
use crate::reads::Reads;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

pub async fn run(bench: &Bench) {
    bench.note(
        "Foreshore returns a copy of the item, and the peers lend its value. `LocalView`, redb and \
         LMDB hold one snapshot; `Db::get` and SQLite see the latest commit each time.",
    );
    let (cluster, count) = (Cluster::start().await, bench.items());
    let items = Items::loaded(&cluster.admin, count).await;
    let edge = cluster.embedded("edge", grant("*", "")).await;
    let sqlite = Sqlite::loaded(&cluster.path("peer.sqlite"), count).expect("SQLite works");
    let redb = Redb::loaded(&cluster.path("peer.redb"), count).expect("redb works");
    let lmdb = Lmdb::loaded(&cluster.path("peer.lmdb"), count);
    let (reads, turn) = (Reads::among(count), bench.seconds(1));
    items.check(&edge).await;
    reads.warm(&edge, items.ns).await;

    let [mut by_db, mut by_view, mut on_sqlite, mut on_redb, mut on_lmdb] = Series::several();
    for _ in bench.rounds() {
        by_db.measure(bench, reads.time(turn, async |read| read.from(&edge, items.ns).await)).await;
        on_sqlite.measure(bench, sqlite.get_time(turn, &reads)).await;
        let view = edge.local().expect("it is embedded");
        let timing = reads.time(turn, async |it| it.check_item(view.get(items.ns, it.id(), "")));
        by_view.measure(bench, timing).await;
        on_redb.measure(bench, redb.get_time(turn, &reads)).await;
        on_lmdb.measure(bench, lmdb.get_time(turn, &reads)).await;
    }
    for (label, ours) in [("Db::get", by_db), ("LocalView::get", by_view)] {
        let figure = Figure::new(label, ours, Unit::Seconds);
        let figure = figure.against("SQLite", &on_sqlite).target(Target::RatioAtMost(1.0 / 3.0));
        let figure = figure.against("bare redb", &on_redb).target(Target::RatioAtMost(1.3));
        let figure = figure.against("LMDB", &on_lmdb).target(Target::RatioAtMost(1.1));
        bench.show(figure.aim(Target::RatioAtMost(0.7)));
    }
    edge.close().await;
}
