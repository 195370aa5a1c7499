//! Restarts, and files that have come to harm.

use std::path::PathBuf;

use foreshore::Delete;

use super::*;

fn files_ending(cluster: &Cluster, ending: &str) -> Vec<PathBuf> {
    let all = index_files(&cluster.core.dir).into_iter();
    all.filter(|path| path.to_string_lossy().ends_with(ending)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_killed_among_deletes_keeps_its_graph_and_agrees_with_its_items() {
    let mut cluster = cluster(2_000).await;
    create_index(&cluster, "near", Metric::L2).await;
    built(&cluster.admin).await;
    let graphs = files_ending(&cluster, "graph");
    for round in 0..2 {
        for number in round * 50..round * 50 + 50 {
            let write = Write::new()
                .and(Delete::new(NS, thing(number, 0).id))
                .and(thing(5_000 + number, 5_000 + number));
            cluster.admin.write(write).await.unwrap();
        }
        cluster.core.kill();
        cluster.core.start();
        assert_ne!(nearest_id(&cluster.admin, round * 50).await, thing(round * 50, 0).id);
        assert_eq!(built(&cluster.admin).await.items, 2_000);
    }
    let all = hits(&cluster.admin, near(NS, 0).k(3_000).keys_only()).await;
    let mut numbers: Vec<u64> = all.iter().map(|hit| hit.item.id[6..].parse().unwrap()).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq((100..2_000).chain(5_000..5_100)));
    assert!(graphs.len() == 1 && graphs == files_ending(&cluster, "graph"), "it was built again");
}

#[tokio::test(flavor = "multi_thread")]
async fn any_damaged_file_of_an_index_is_named_and_made_again() {
    let mut cluster = cluster(1_500).await;
    create_index(&cluster, "near", Metric::L2).await;
    for ending in ["graph", "points", "manifest"] {
        built(&cluster.admin).await;
        cluster.core.stop();
        let path = files_ending(&cluster, ending).remove(0);
        let mut bytes = std::fs::read(&path).unwrap();
        let half = bytes.len() / 2;
        bytes[..half].reverse();
        std::fs::write(&path, bytes).unwrap();
        cluster.core.start();
        assert_eq!(built(&cluster.admin).await.built, 1_500);
        assert_like_brute_force(&cluster.admin, NS, None).await;
        assert!(cluster.core.log().contains(&format!("{}: its checksum is wrong", path.display())));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_leaves_the_disk_reserve_alone_and_searches_are_answered_without_it() {
    let mut cluster = cluster(1_500).await;
    cluster.core.stop();
    cluster.core.args.extend(["--disk-reserve".into(), "1000TiB".into()]);
    cluster.core.start();
    create_index(&cluster, "near", Metric::L2).await;
    let failure = cluster.admin.wait_for_indexes(NS, None, |_| ()).await.unwrap_err();
    assert!(failure.message().contains("with the reserve"), "{failure}");
    assert_eq!(files_ending(&cluster, "points"), [] as [PathBuf; 0]);
    assert_like_brute_force(&cluster.admin, NS, None).await;
}
