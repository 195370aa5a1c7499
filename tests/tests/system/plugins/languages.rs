//! The examples in Python and JavaScript. Each holds an interpreter and takes many seconds to
//! compile, which is also the chance to show that compiling holds up nothing else.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use foreshore::{Mode, Put};
use foreshore_tests::{Cluster, eventually};
use serde_json::json;

use super::{call, calling, contents, core_with, deploy, reaching};

async fn it_sells(cluster: &Cluster, plugin: &str) {
    cluster.admin.write(Put::new("stock", "thé", "5")).await.unwrap();
    let cli = cluster.core.cli();
    let sell = |sku, count| {
        cli.run(&["call", plugin, "sell", &json!({"sku": sku, "count": count}).to_string()])
    };
    assert_eq!(sell("thé", 2).ok(), "3");
    sell("thé", 4).fails(1, "only 3 left");
    sell("coffee", 1).fails(1, "no such product");
    assert_eq!(sell("thé", 3).ok(), "0");
    assert_eq!(contents(&cluster.admin, "stock").await, ["thé/=0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_python_function_sells_and_other_calls_go_on_while_it_compiles() {
    let cluster = core_with("counter").await;
    cluster.namespace("stock", Mode::Serial).await;
    let (is_deployed, began) = (AtomicBool::new(false), Instant::now());
    let deploying = async {
        deploy(&cluster, "python-function", reaching("stock")).await;
        is_deployed.store(true, Ordering::Relaxed);
    };
    let calling = async {
        let mut longest = Duration::ZERO;
        let add = async || {
            let asked = Instant::now();
            call(&cluster.admin, "counter", "add", json!({"ns": "n", "id": "hits"})).await.unwrap();
            asked.elapsed()
        };
        while !is_deployed.load(Ordering::Relaxed) {
            longest = longest.max(add().await);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        longest
    };
    // A call that had waited for the compiler would have taken nearly all of the deploy's time.
    let ((), longest) = tokio::join!(deploying, calling);
    assert!(longest < began.elapsed() / 2, "{longest:?} of {:?}", began.elapsed());
    it_sells(&cluster, "python-function").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_javascript_function_sells_and_an_edge_follows_while_it_compiles() {
    let cluster = Cluster::start().await;
    cluster.namespace("stock", Mode::Serial).await;
    let edge = cluster.edge("shop", calling("javascript-function", "stock"), &[]).await;
    let shop = edge.db().await;
    shop.sync().await.unwrap();
    deploy(&cluster, "javascript-function", reaching("stock")).await;
    it_sells(&cluster, "javascript-function").await;

    let has_followed = async || (contents(&shop, "stock").await == ["thé/=0"]).then_some(());
    eventually("the edge has the sales", has_followed).await;
    let hash = &shop.plugins().await.unwrap()[0].hash;
    let compiled = |node: &foreshore_tests::Process| node.dir.join("compiled").join(hash).exists();
    assert_eq!([&cluster.core, &edge].map(compiled), [true, false]);
}
