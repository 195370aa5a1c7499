//! One core's index at two sizes.

use foreshore::Metric;

use super::search::reopen;
use crate::report::{Bench, Figure, Unit};
use crate::usage::peak_heap;
use crate::vectors::{self, Corpus, speed_at_recall};

pub async fn run(bench: &Bench) {
    let count = bench.scale(50_000, 1_000);
    let (small, large) = (measure(count).await, measure(10 * count).await);
    let labels = [
        ("building", Unit::Seconds),
        ("the core's peak heap while building", Unit::Bytes),
        ("opening", Unit::Seconds),
        ("over QUIC, at recall 0.98", Unit::PerSecond),
    ];
    for (((label, unit), small), large) in labels.into_iter().zip(small).zip(large) {
        bench.show(Figure::new(label, large, unit).against("a tenth the size", small));
    }
}

async fn measure(count: usize) -> [f64; 4] {
    let corpus = Corpus::load("wordnet-tenfold", Metric::Cosine, count);
    let (truth, mut cluster, mut build) = (corpus.truth(1), corpus.cluster().await, 0.0);
    let building =
        async { build = vectors::build(&cluster, corpus.index("near")).await.as_secs_f64() };
    let heap = peak_heap(cluster.core.pid(), building).await;
    let curve = corpus.curve(&truth, async |it| cluster.admin.search(it.clone()).await).await;
    [build, heap, reopen(&mut cluster).await.as_secs_f64(), speed_at_recall(&curve)]
}
