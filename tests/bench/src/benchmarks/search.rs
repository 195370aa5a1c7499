//! Search on one corpus, against the peers, with filters, beside other work and after a restart.

use std::time::{Duration, Instant};

use foreshore::{Db, Metric, Search};
use foreshore_tests::{Cluster, grant};

use crate::report::{Bench, Figure, Target, Unit};
use crate::vectors::{self, Corpus, Measured, NS, Truth, peer_script, speed_at_recall};

pub mod search_fashion {
    pub async fn run(bench: &super::Bench) {
        super::run(bench, "fashion", "Fashion-MNIST", super::Metric::L2).await;
    }
}

pub mod search_wordnet {
    pub async fn run(bench: &super::Bench) {
        super::run(bench, "wordnet", "WordNet glosses", super::Metric::Cosine).await;
    }
}

async fn run(bench: &Bench, name: &str, title: &str, metric: Metric) {
    let corpus = Corpus::load(name, metric, bench.scale(usize::MAX, 10_000));
    let (truth, mut cluster) = (corpus.truth(1), corpus.cluster().await);
    let build = vectors::build(&cluster, corpus.index("near")).await.as_secs_f64();
    let over_quic = corpus.curve(&truth, async |it| cluster.admin.search(it.clone()).await).await;
    let opening = reopen(&mut cluster).await;

    let edge = cluster.embedded("edge", grant(NS, "")).await;
    let beside_build = p99_of_gets(&cluster.admin, vectors::wait(&edge)).await;
    let local = async |search: &Search| edge.local().expect("it is embedded").search(search);
    let embedded = corpus.curve(&truth, local).await;

    let measured = peer_script(
        "rivals.py",
        &[&corpus.folder, &corpus.base.len().to_string(), &corpus.metric.to_string()],
    );
    let mut all: Vec<Measured> =
        measured.lines().map(|line| serde_json::from_str(line).expect("JSON")).collect();
    let speed = |it: &Measured| speed_at_recall(&it.curve);
    all.iter().for_each(|it| {
        bench.show(Figure::new(
            format!("{}, built in {:.0} s", it.name, it.build),
            speed(it),
            Unit::PerSecond,
        ))
    });
    let best = all.iter().filter(|it| it.name != "pgvector").map(speed).reduce(f64::max);
    let pgvector = all.iter().find(|it| it.name == "pgvector").map(speed);
    let faiss_build =
        all.iter().filter(|it| it.name.starts_with("faiss")).map(|it| it.build).reduce(f64::min);
    let at_recall = |label, curve| Figure::new(label, speed_at_recall(curve), Unit::PerSecond);
    bench.show(
        at_recall("embedded, at recall 0.98", &embedded)
            .against("the best peer", best)
            .target(Target::RatioAtLeast(1.5)),
    );
    bench.show(
        at_recall("over QUIC, one at a time", &over_quic)
            .against("pgvector", pgvector)
            .target(Target::RatioAtLeast(5.0)),
    );
    bench.show(
        Figure::new("building", build, Unit::Seconds)
            .against("faiss", faiss_build)
            .target(Target::RatioAtMost(2.0)),
    );
    bench.show(
        Figure::time("opening", opening)
            .against("building", build)
            .target(Target::RatioAtMost(0.01)),
    );

    for (every, share) in [(1, "all"), (2, "50%"), (100, "1%"), (1_000, "0.1%")] {
        let filter = format!("every >= {every}").parse().expect("a filter");
        let mut searches =
            corpus.searches(|it| if every == 1 { it } else { it.filter(Clone::clone(&filter)) });
        searches.truncate(if every < 100 { usize::MAX } else { 100 });
        show_recall(
            bench,
            &format!("with {share} passing"),
            corpus.truth(every).pass(&searches, local).await,
        );
    }
    edge.close().await;
    under_load(bench, &cluster, &corpus, beside_build).await;
    replace_twice(bench, &cluster, &corpus, truth).await;

    let ours = [("Foreshore, embedded", embedded), ("Foreshore, over QUIC", over_quic)];
    all.splice(0..0, ours.map(|(name, curve)| Measured { name: name.into(), build, curve }));
    let plot = std::env::current_exe()
        .expect("it has a path")
        .with_file_name(format!("search-{name}.svg"));
    let curves = serde_json::to_string(&all).expect("plain data");
    peer_script("plot.py", &[title, &curves, &plot.to_string_lossy()]);
    println!("  recall against speed is drawn in {}", plot.display());
}

fn show_recall(bench: &Bench, when: &str, (recall, speed): (f64, f64)) {
    let label = format!("recall {when}, at {speed:.0}/s");
    bench.show(Figure::new(label, recall, Unit::FeedSubscription).target(Target::AtLeast(0.95)));
}

/// From when a restarted core serves until its index does. The files are in the page cache.
pub(super) async fn reopen(cluster: &mut Cluster) -> Duration {
    cluster.core.stop();
    cluster.core.start();
    let started = Instant::now();
    let db = cluster.core.db().await;
    while db.indexes().await.expect("the core answers")[0].stage != foreshore::IndexStage::Ready {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    started.elapsed()
}

/// Of a get each millisecond, for as long as `beside` runs.
async fn p99_of_gets(db: &Db, beside: impl Future) -> f64 {
    let mut times = Vec::new();
    let getting = async {
        loop {
            let started = Instant::now();
            db.get(NS, "0000001", "").await.expect("the core answers").expect("the item is there");
            times.push(started.elapsed());
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::select! {
        () = getting => {}
        _ = beside => {}
    }
    times.sort_unstable();
    times.get(times.len() * 99 / 100).map_or(f64::NAN, Duration::as_secs_f64)
}

async fn under_load(bench: &Bench, cluster: &Cluster, corpus: &Corpus, beside_build: f64) {
    let (reader, period) = (cluster.core.db().await, bench.seconds(3));
    let idle = p99_of_gets(&reader, tokio::time::sleep(period)).await;
    let (searches, until, mut times) =
        (corpus.searches(|it| it), Instant::now() + period, Vec::new());
    let keep_searching = async |first: usize| {
        let mut times = Vec::new();
        for search in searches.iter().cycle().skip(first).take_while(|_| Instant::now() < until) {
            let started = Instant::now();
            cluster.admin.search(search.clone()).await.expect("the search is answered");
            times.push(started.elapsed());
        }
        times
    };
    let flood = async {
        times = futures::future::join_all((0..32).map(|it| keep_searching(it * 31))).await.concat()
    };
    let beside_searches = p99_of_gets(&reader, flood).await;
    times.sort_unstable();
    bench.show(Figure::new(
        "over QUIC, 32 at a time",
        times.len() as f64 / period.as_secs_f64(),
        Unit::PerSecond,
    ));
    bench.show(Figure::time("  their p99", times[times.len() * 99 / 100]));
    bench.show(
        Figure::new("  p99 of gets beside them", beside_searches, Unit::Seconds)
            .against("idle", idle),
    );
    bench.show(
        Figure::new("p99 of gets beside a build", beside_build, Unit::Seconds)
            .against("idle", idle),
    );
}

async fn replace_twice(bench: &Bench, cluster: &Cluster, corpus: &Corpus, mut truth: Truth) {
    for shift in [1, 2] {
        corpus.write(&cluster.admin, shift).await;
    }
    vectors::wait(&cluster.admin).await;
    truth.0.iter_mut().flatten().for_each(|number| *number = (*number + 2) % corpus.base.len());
    let searches = corpus.searches(|it| it);
    let over_quic = async |search: &Search| cluster.admin.search(search.clone()).await;
    show_recall(bench, "after replacing twice", truth.pass(&searches, over_quic).await);
}
