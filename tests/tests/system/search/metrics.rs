//! Metric plugins behind indexes.

use foreshore::catalog::PluginSettings;
use foreshore::{ErrorKind, IndexStage};
use foreshore_tests::{eventually, grant, plugin, real_file};
use serde_json::{Value, json};

use super::*;

async fn deploy(cluster: &Cluster, name: &str, config: Value) {
    let settings = PluginSettings { config: Some(config.to_string()), ..Default::default() };
    cluster
        .admin
        .deploy("metric", std::fs::read(plugin(name)).unwrap().into(), settings)
        .await
        .unwrap();
}

fn custom() -> Metric {
    Metric::Plugin("metric".into())
}

fn kilometres([lat_a, lon_a]: [f64; 2], [lat_b, lon_b]: [f64; 2]) -> f64 {
    let on_sphere = |lat: f64, lon: f64| {
        let (lat, lon) = (lat.to_radians(), lon.to_radians());
        [lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()]
    };
    let chord = on_sphere(lat_a, lon_a)
        .into_iter()
        .zip(on_sphere(lat_b, lon_b))
        .map(|(a, b)| (a - b).powi(2));
    2.0 * 6_371.0 * (chord.sum::<f64>().sqrt() / 2.0).asin()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_nearest_airports_on_an_offline_edge_are_those_that_brute_force_finds() {
    let Some(airports) = real_file("airports.csv") else { return };
    let mut cluster = Cluster::start().await;
    let core = cluster.core.cli();
    core.ok(&["ns", "create", "airports"]);
    core.ok(&["import", "airports", &airports, "--id", "icao", "--vector", "lat,lon"]);
    core.ok(&["plugin", "deploy", "haversine", plugin("haversine").to_str().unwrap()]);
    let edge = cluster.edge("edge", grant("airports", ""), &[]).await;
    core.ok(&["index", "create", "airports", "near", "--dim", "2", "--metric", "plugin:haversine"]);
    edge.cli().ok(&["sync"]);
    cluster.core.stop();
    assert_eq!(edge.cli().json(&["index", "wait", "airports"])[0]["built"], 28_291);

    let mut rows = csv::Reader::from_path(&airports).unwrap();
    let place = |row: csv::StringRecord| {
        (row[0].to_owned(), [7, 8].map(|column| row[column].parse().unwrap()))
    };
    let all: Vec<(String, [f64; 2])> = rows.records().map(|row| place(row.unwrap())).collect();
    // Paris, Kansas, the date line, the middle of the Pacific and the North Pole.
    for here in [[48.86, 2.35], [38.5, -98.0], [-16.8, 179.99], [-30.0, -130.0], [90.0, 0.0]] {
        let mut truth: Vec<_> =
            all.iter().map(|(icao, there)| (kilometres(here, *there), icao)).collect();
        truth.sort_by(|a, b| a.0.total_cmp(&b.0));
        let found = edge.cli().json(&["search", "airports", "--vector", &json!(here).to_string()]);
        assert_eq!(found.len(), 10);
        for (hit, (distance, icao)) in found.iter().zip(truth) {
            assert_eq!(hit["id"], **icao, "near {here:?}");
            assert!(
                (hit["distance"].as_f64().unwrap() - distance).abs() < 0.02,
                "{hit} is not {distance} km away"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_gets_the_metric_with_the_index_and_needs_no_grant_to_call_it() {
    let mut cluster = cluster(1_500).await;
    let db = cluster.embedded("edge", grant(NS, "")).await;
    deploy(&cluster, "weighted-l2", json!({"weights": vec![1.0; DIM]})).await;
    create_index(&cluster, "near", custom()).await;
    assert_eq!(nearest_id(&db, 7).await, "shop1/00007");
    db.sync().await.unwrap();
    assert!(db.verify(false).await.unwrap().matches());
    let in_use = cluster.admin.remove_plugin("metric").await.unwrap_err();
    assert!(in_use.message().contains("index drop things near"), "{in_use}");

    cluster.core.stop();
    built(&db).await;
    assert_like_brute_force(&db, NS, None).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_version_takes_over_once_it_is_built_and_one_that_cannot_be_leaves_the_old_serving() {
    let cluster = cluster(600).await;
    let db = &cluster.admin;
    deploy(&cluster, "probe-metric", json!({})).await;
    create_index(&cluster, "near", custom()).await;
    built(db).await;
    let second = async || hits(db, near(NS, 7)).await[1].distance;
    let plain = second().await;

    deploy(&cluster, "probe-metric", json!({"fault": "nan"})).await;
    let failure = db.wait_for_indexes(NS, None, |_| ()).await.unwrap_err();
    assert!(failure.message().contains(r#"metric "metric": returned NaN"#), "{failure}");
    assert_eq!(db.indexes().await.unwrap()[0].stage, IndexStage::Failed);
    assert_eq!(second().await, plain);

    deploy(&cluster, "probe-metric", json!({"scale": 2.0})).await;
    eventually("the new version serves", async || {
        let distance = second().await;
        assert!(distance == plain || distance == 2.0 * plain);
        (distance != plain).then_some(())
    })
    .await;
    assert_eq!(built(db).await.built, 600);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_metric_that_traps_or_spins_fails_that_query_by_name_and_no_other() {
    let cluster = cluster(50).await;
    let db = &cluster.admin;
    let mut cursed = vector(0);
    cursed[0] = 66.0;
    for (fault, cause) in [("trap", "told to trap"), ("spin", "time")] {
        deploy(&cluster, "probe-metric", json!({"fault": fault, "at": 66.0})).await;
        create_index(&cluster, "near", custom()).await;
        built(db).await;
        let failure = db.search(Search::new(NS.parse().unwrap(), &cursed)).await.unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::Plugin);
        assert!(
            failure.message().contains(r#"metric "metric""#) && failure.message().contains(cause),
            "{failure}"
        );
        assert_eq!(nearest_id(db, 7).await, "shop1/00007");
        db.drop_index(NS, "near").await.unwrap();
    }
}
