//! The plugin `weighted-l2`, with every weight one, against the built-in metric that it then equals.

use foreshore::catalog::PluginSettings;
use foreshore::{Metric, Search};
use foreshore_tests::{grant, plugin};

use crate::report::{Bench, Figure, Target, Unit};
use crate::vectors::{self, Corpus, NS, speed_at_recall};

pub async fn run(bench: &Bench) {
    let corpus = Corpus::load("wordnet", Metric::L2, bench.scale(20_000, 2_000));
    let (truth, mut cluster) = (corpus.truth(1), corpus.cluster().await);
    let config = serde_json::json!({"weights": vec![1.0; corpus.base[0].len()]}).to_string();
    let settings = PluginSettings { config: Some(config), ..Default::default() };
    let component = std::fs::read(plugin("weighted-l2")).expect("it is built").into();
    cluster.admin.deploy("weighted", component, settings).await.expect("it is deployed");
    let mut custom = corpus.index("plugin");
    custom.metric = Metric::Plugin("weighted".into());
    let edge = cluster.embedded("edge", grant(NS, "")).await;
    for index in [corpus.index("built-in").unquantised(), custom] {
        cluster.admin.create_vector_index(NS, index).await.expect("the index is created");
    }
    // Or the core would be building the same two beside it.
    edge.sync().await.expect("the edge syncs");
    cluster.core.stop();
    vectors::wait(&edge).await;

    let speed = async |index: &str| {
        let local = async |search: &Search| {
            edge.local().expect("it is embedded").search(&search.clone().index(index))
        };
        speed_at_recall(&corpus.curve(&truth, local).await)
    };
    let (built_in, custom) = (speed("built-in").await, speed("plugin").await);
    let figure = Figure::new("embedded, at recall 0.98", custom, Unit::PerSecond);
    bench.show(figure.against("built-in, unquantised", built_in).target(Target::RatioAtLeast(0.5)));
    edge.close().await;
}
