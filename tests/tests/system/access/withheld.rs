//! Text that a node has for whoever runs it, and that can name anything.

use foreshore::{Db, ErrorKind, Event, Grant, Put, Watch, Write};
use foreshore_tests::{Proxy, grant, scopes};
use futures::TryStreamExt;

use crate::scene::*;

async fn problem(db: &Db) -> String {
    status_when(db, "there is a problem", |status| status.problem.is_some()).await.problem.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_learns_that_a_node_has_a_problem_and_not_what_it_is() {
    let mut cluster = cluster(&[]).await;
    let (relay, _) = synced_edge(&cluster, "relay", grant("stock", ""), &[]).await;
    let upstream = ["--upstream", &relay.address.to_string(), "--follow", "stock"];
    let (edge, own) = synced_edge(&cluster, "edge", grant("stock", ""), &upstream).await;
    let narrow = || grant("stock/ours/", "");
    let at_edge = cluster.client("at-edge", narrow(), Some(&edge.address.to_string())).await;
    let at_core = cluster.client("at-core", narrow(), None).await;
    assert_eq!(at_edge.status().await.unwrap().problem, None);

    relay.cli().ok(&["follow", "stock/ours/"]);
    status_when(&own, "the edge is no longer fed", |status| {
        status.problem.as_ref().is_some_and(|it| it.contains("does not follow stock"))
    })
    .await;
    assert!(!problem(&at_edge).await.contains("stock"));
    let unsynced = at_edge.with_timeout(SHORT_TIMEOUT).sync().await.unwrap_err();
    assert!(!unsynced.message().contains("stock"), "{unsynced}");

    cluster.core.stop();
    cluster.core.args.extend(["--disk-reserve".into(), "1000000TiB".into()]);
    cluster.core.start();
    assert!(problem(&cluster.admin).await.contains("disk"));
    assert!(!problem(&at_core).await.contains("disk"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watcher_is_not_told_why_a_write_that_reached_beyond_its_grant_was_undone() {
    let cluster = cluster(&[]).await;
    let proxy = Proxy::start(cluster.core.address, Default::default());
    let upstream = ["--upstream", &proxy.address().to_string()];
    let (edge, own) = synced_edge(&cluster, "edge", Grant::everything(), &upstream).await;
    let address = edge.address.to_string();
    let watcher = cluster.client("watcher", grant("notes/ours/", ""), Some(&address)).await;
    let watch = || Watch::new("notes/ours/".parse().unwrap());
    let mut watches = [own.watch(watch()).await.unwrap(), watcher.watch(watch()).await.unwrap()];

    proxy.partition(true);
    let only_ours = Grant { write: scopes("notes/ours/"), ..Grant::everything() };
    cluster.admin.set_grant("edge", only_ours).await.unwrap();
    let both = ["ours/1", "canary/1"].map(|id| Put::new("notes", id, "1"));
    own.write(Write::from_iter(both)).await.unwrap();
    for events in &mut watches {
        while !matches!(events.try_next().await.unwrap().unwrap(), Event::Pending { .. }) {}
    }
    proxy.partition(false);
    for (events, is_told) in watches.iter_mut().zip([true, false]) {
        let cause = loop {
            if let Event::Undone { cause, .. } = events.try_next().await.unwrap().unwrap() {
                break cause;
            }
        };
        assert_eq!(cause.kind(), ErrorKind::Denied);
        assert_eq!(cause.message().contains("canary"), is_told, "{cause}");
    }
}
