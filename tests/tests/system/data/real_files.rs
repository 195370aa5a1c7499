//! Public files that are not in the repository. They are looked for in `FORESHORE_DATA`, and then
//! in `../shared/data`; without them these tests say so and check nothing.

use std::collections::BTreeMap;

use foreshore::{Grant, Query};
use foreshore_tests::{Cli, real_file};
use serde_json::{Value, json};

use super::{cluster, items, scope, text};

/// The rows as an independent reader has them.
fn rows_of(path: &str) -> Vec<Value> {
    let mut reader = csv::Reader::from_path(path).unwrap();
    reader.deserialize::<BTreeMap<String, String>>().map(|row| json!(row.unwrap())).collect()
}

fn count(cli: &Cli, ns: &str, filter: &str) -> usize {
    cli.json(&["scan", ns, "--where", filter, "--keys-only"]).len()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_airports_are_exported_identically_from_an_edge_with_the_core_down() {
    let Some(file) = real_file("airports.csv") else { return };
    let mut cluster = cluster().await;
    let (mut edge, core) =
        (cluster.edge("edge", Grant::everything(), &[]).await, cluster.core.cli());
    let tally = core.json(&["import", "stamped", &file, "--id", "icao"]).remove(0);
    assert_eq!(json!([tally["applied"], tally["repeated"]]), json!([28_291, 0]));

    let exported = core.ok(&["export", "stamped"]);
    let mut rows = rows_of(&file);
    for row in &mut rows {
        for name in ["elevation", "lat", "lon"] {
            row[name] = row[name].as_str().unwrap().parse().unwrap();
        }
    }
    rows.sort_by_key(|row| row["icao"].as_str().map(String::from));
    let values = exported.lines().map(|line| line.parse::<Value>().unwrap()["value"].take());
    assert!(values.eq(rows));

    edge.cli().ok(&["sync"]);
    cluster.core.kill();
    edge.kill();
    edge.start();
    assert!(edge.cli().ok(&["export", "stamped"]) == exported);
    assert_eq!(count(&edge.cli(), "stamped", "country = 'FR'"), 462);
    assert_eq!(count(&edge.cli(), "stamped", "country = 'NA'"), 63);
    let countries = edge.cli().json(&["aggregate", "stamped", "count", "--group-by", "country"]);
    assert!(countries.contains(&json!({"group": ["FR"], "value": 462})));
    assert_eq!(countries.iter().filter_map(|it| it["value"].as_u64()).sum::<u64>(), 28_291);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shops_read_back_equal_with_their_nested_fields() {
    let Some(file) = real_file("bestbuy-stores.json") else { return };
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    cli.ok(&["import", "serial", &file, "--id", "id"]);

    let mut shops: Vec<Value> = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    shops.sort_by_key(|shop| shop["id"].to_string());
    let stored = items(&cluster.admin, Query::scope(scope("serial"))).await;
    assert_eq!(stored.len(), 1_565);
    assert!(stored.iter().map(|item| item.json::<Value>().unwrap()).eq(shops.iter().cloned()));

    let is_wanted = |shop: &&Value| {
        let services = shop["services"].as_array();
        shop["location"]["lat"].as_f64() > Some(45.0)
            && services.is_some_and(|services| services.contains(&json!("Apple Shop")))
    };
    let filter = "location.lat > 45 and services contains 'Apple Shop'";
    assert_eq!(count(&cli, "serial", filter), shops.iter().filter(is_wanted).count());

    let services = cli.json(&["aggregate", "serial", "count", "--group-by", "services"]);
    let offering = count(&cli, "serial", "services contains 'Apple Shop'");
    assert!(services.contains(&json!({"group": ["Apple Shop"], "value": offering})));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_questions_read_back_equal_with_their_line_breaks() {
    let Some(file) = real_file("banking77-train.csv") else { return };
    let cluster = cluster().await;
    let import = ["import", "serial", &file, "--id", "category", "--key", "text"];
    let tally = cluster.core.cli().json(&import).remove(0);
    assert_eq!(json!([tally["applied"], tally["repeated"]]), json!([10_003, 0]));

    let stored = items(&cluster.admin, Query::scope(scope("serial"))).await;
    assert!(stored.iter().any(|item| text(&item.key).contains('\n')));
    let mut values = Vec::from_iter(stored.iter().map(|item| item.json::<Value>().unwrap()));
    let mut rows = rows_of(&file);
    [&mut values, &mut rows].into_iter().for_each(|all| all.sort_by_cached_key(Value::to_string));
    assert!(values == rows);
}
