//! Appending events, against plain puts of new items.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use foreshore::admin::NewNamespace;
use foreshore::{Append, Format, Mode, Rule, Scope, Write};
use foreshore_tests::Cluster;

use crate::items::{self, Items, VALUE_BYTES};
use crate::load::throughput;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

const SERIES: u64 = 1_000;

pub async fn run(bench: &Bench) {
    bench.note("Events of 100 bytes go to 1,000 series, in a namespace with a retention.");
    let (cluster, turn) = (Cluster::start().await, bench.seconds(2));
    let (db, appended) = (&cluster.admin, Cell::new(0));
    let items = Items::scattered(db, bench.items()).await;
    let new = NewNamespace::new("events").mode(Mode::Timestamp).format(Format::Bytes);
    db.create_namespace(new.rule(Rule::Retention(Some(Duration::from_hours(24)))))
        .await
        .expect("it is created");
    let append = async |buffered| {
        let n = appended.replace(appended.get() + 1);
        let (series, id) = (items::scattered_id(n % SERIES), n.to_string());
        let name = (SystemTime::now().into(), &*id);
        let event = Append::new("events", series, name, items::value(n, VALUE_BYTES))
            .expect("it is an event");
        db.write(Write { buffered, ..event.into() }).await.expect("it is taken");
    };

    for in_flight in [256, 1] {
        let [mut puts, mut durable, mut buffered] = Series::several();
        for _ in bench.rounds() {
            puts.measure(bench, throughput(in_flight, turn, async || items.put(db).await)).await;
            durable.measure(bench, throughput(in_flight, turn, async || append(false).await)).await;
            buffered.measure(bench, throughput(in_flight, turn, async || append(true).await)).await;
            db.sync().await.expect("the buffer is written");
        }
        let figure = Figure::new(format!("{in_flight} in flight"), &durable, Unit::PerSecond);
        bench.show(figure.against("plain puts", puts).target(Target::RatioAtLeast(0.8)));
        bench
            .show(Figure::new("  buffered", buffered, Unit::PerSecond).against("durable", durable));
    }
    assert_eq!(
        items::count(db, Scope::new("events", "")).await,
        appended.get(),
        "events are missing"
    );
}
