//! Values that a core keeps in blob files: their sizes, their space, and their damage.

use foreshore::Mode;
use foreshore_tests::Cluster;
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;

use super::*;

fn blob_files(cluster: &Cluster) -> Vec<PathBuf> {
    let mut files = files_in(cluster.core.dir.join("state"));
    files.retain(|file| file.extension().is_some_and(|it| it == "blob"));
    files
}

fn blob_bytes(cluster: &Cluster) -> u64 {
    blob_files(cluster).iter().map(|file| file.metadata().map_or(0, |it| it.len())).sum()
}

/// A core flushes as it stops.
fn flush(cluster: &mut Cluster) {
    cluster.core.stop();
    cluster.core.start();
}

#[tokio::test(flavor = "multi_thread")]
async fn namespaces_that_share_a_blob_file_are_measured_apart_and_freed_apart() {
    let mut cluster = cluster(&[]).await;
    cluster.namespace("small", Mode::Serial).await;
    fill(&cluster.admin, "stock", "item", 400, 10_000).await;
    fill(&cluster.admin, "notes", "item", 200, 10_000).await;
    fill(&cluster.admin, "small", "item", 2_000, 100).await;
    let kept = items(&cluster.admin, "notes").await;
    flush(&mut cluster);
    assert_eq!(blob_files(&cluster).len(), 1);
    cluster.admin.sync().await.unwrap();
    let sizes = cluster.admin.disk_use().await.unwrap().namespaces;
    let kilobytes = ["stock", "notes", "small"].map(|ns| sizes[ns] / 1_000);
    assert!(matches!(kilobytes, [3_600..4_400, 1_800..2_200, 100..600]), "{kilobytes:?}");

    cluster.admin.drop_namespace("stock").await.unwrap();
    let is_back = || blob_bytes(&cluster) < 3_200_000;
    eventually("the space is back", async || is_back().then_some(())).await;
    assert!(items(&cluster.admin, "notes").await == kept);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_core_that_refuses_puts_frees_even_a_small_share_of_its_blob_files() {
    let mut cluster = cluster(&[]).await;
    fill(&cluster.admin, "notes", "item", 120, 10_000).await;
    fill(&cluster.admin, "stock", "item", 2_100, 10_000).await;
    cluster.core.args.extend(["--disk-reserve".into(), (1u64 << 50).to_string()]);
    flush(&mut cluster);
    let before = blob_bytes(&cluster);

    cluster.core.cli().ok(&["ns", "drop", "notes"]);
    let is_back = || blob_bytes(&cluster) < before - 1_000_000;
    eventually("the space is back", async || is_back().then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_core_frees_large_values_that_were_overwritten() {
    let mut cluster = cluster(&[]).await;
    let [first, second] = [1, 2].map(|seed| {
        format!("\"{}\"", Alphanumeric.sample_string(&mut StdRng::seed_from_u64(seed), 500_000))
    });
    let put_all = async |cluster: &Cluster, text: &str| {
        for number in 0..40 {
            put(&cluster.admin, "stock", &format!("item{number}"), text).await;
        }
    };
    put_all(&cluster, first.as_str()).await;
    flush(&mut cluster);
    let old = blob_files(&cluster);
    assert!(!old.is_empty());

    put_all(&cluster, second.as_str()).await;
    let are_gone = || !old.iter().any(|file| file.exists());
    eventually("the old values are gone", async || are_gone().then_some(())).await;
    assert!(value(&cluster.admin, "stock", "item0").await == Some(second));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_value_that_has_rotted_is_refused_and_the_others_are_served() {
    let mut cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "item", 21, 10_000).await;
    let whole = items(&cluster.admin, "stock").await;
    cluster.core.stop();
    let [file] = &blob_files(&cluster)[..] else { panic!("there is not one blob file") };
    let mut bytes = fs::read(file).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(file, bytes).unwrap();
    cluster.core.start();

    let mut errors = Vec::new();
    for item in whole {
        match cluster.admin.get("stock", &item.id, "").await {
            Ok(found) => assert!(found == Some(item)),
            Err(error) => errors.push(error.to_string()),
        }
    }
    let name = file.to_str().unwrap();
    assert!(matches!(&errors[..], [error] if error.contains(name)), "{errors:?}");
    cluster.core.cli().run(&["scan", "stock"]).fails(1, name);
}
