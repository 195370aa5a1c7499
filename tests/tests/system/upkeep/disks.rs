//! Disks that fill.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use foreshore::{Db, Delete, DeleteRange, Mode, Watch};
use foreshore_tests::Cores;
use futures::{StreamExt, TryStreamExt, stream};
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

/// A small file system, mounted where only its holder and that process's `/proc` entry show it.
struct SmallDisk {
    holder: Child,
    path: PathBuf,
}

impl SmallDisk {
    fn mount(over: &Path) -> Option<Self> {
        fs::create_dir(over).unwrap();
        let script = r#"mount -t tmpfs -o size=512m tmpfs "$0" && echo mounted && exec cat"#;
        let mut unshare = Command::new("unshare");
        unshare
            .args(["-rm", "sh", "-c", script])
            .arg(over)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let disk = unshare.spawn().ok().and_then(|holder| {
            let mut disk = Self {
                path: format!("/proc/{}/root{}", holder.id(), over.display()).into(),
                holder,
            };
            BufReader::new(disk.holder.stdout.as_mut()?).lines().next().map(|_| ())?;
            Some(disk)
        });
        if disk.is_none() {
            foreshore_tests::skip("this user may not mount a small disk");
        }
        disk
    }

    /// The folder for a node, by a name outside the disk, so that its log has room.
    fn folder_at(&self, link: PathBuf) -> PathBuf {
        fs::create_dir(self.path.join("node")).unwrap();
        std::os::unix::fs::symlink(self.path.join("node"), &link).unwrap();
        link
    }

    fn free_bytes(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.path).unwrap();
        disk.f_bavail * disk.f_frsize
    }

    fn fill(&self) {
        let mut filler =
            fs::File::options().create(true).append(true).open(self.path.join("filler")).unwrap();
        while filler.write_all(&vec![0; 1 << 20]).is_ok() {}
    }

    fn free(&self, bytes: u64) {
        let filler = fs::File::options().write(true).open(self.path.join("filler")).unwrap();
        filler.set_len(filler.metadata().unwrap().len().saturating_sub(bytes)).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.holder.kill().ok();
        self.holder.wait().ok();
    }
}

/// Writes until one fails, and gives how many were acknowledged.
async fn write_until_refused(db: &foreshore::Db, ns: &str) -> usize {
    let (db, value) = (db.with_timeout(SHORT_TIMEOUT), format!("{:?}", "x".repeat(500_000)));
    let mut count = 0;
    while db.write(Put::new(ns, format!("late{count:04}"), value.clone())).await.is_ok() {
        count += 1;
        assert!(count < 1000, "the disk never fills");
    }
    count
}

const MIB: u64 = 1 << 20;
const VALUE_BYTES: usize = 16 << 10;
const BATCH: usize = 64;

/// The ids of a batch, which are spread over the key space, as makes compaction the most work.
fn batch_ids(batch: usize) -> impl Iterator<Item = String> {
    (batch * BATCH..(batch + 1) * BATCH).map(|number| format!("{:016x}", number.reverse_bits()))
}

/// Puts up to `most` batches of 1 MiB, many at a time, until they are refused. Gives how many it
/// sent, and the refusal.
async fn load(db: &Db, ns: &str, most: usize) -> (usize, Option<foreshore::Error>) {
    let text = Alphanumeric.sample_string(&mut StdRng::seed_from_u64(1), 4 << 20);
    let write = |batch: usize| {
        let mut random = StdRng::seed_from_u64(batch as u64);
        let put = |id| {
            let start = random.random_range(0..text.len() - VALUE_BYTES);
            Put::new(ns, id, format!("\"{}\"", &text[start..start + VALUE_BYTES - 2]))
        };
        db.write(foreshore::Write::from_iter(batch_ids(batch).map(put)))
    };
    let (mut sent, mut refusal) = (0, None);
    while sent < most && refusal.is_none() {
        let wave = sent..most.min(sent + 32);
        sent = wave.end;
        refusal =
            futures::future::join_all(wave.map(write)).await.into_iter().find_map(Result::err);
    }
    (sent, refusal)
}

async fn delete_loaded(db: &Db, ns: &str, batches: usize) {
    let delete = |batch| {
        db.write(foreshore::Write::from_iter(batch_ids(batch).map(|id| Delete::new(ns, id))))
    };
    let deletes = stream::iter(0..batches).map(delete).buffer_unordered(32);
    deletes.try_for_each(async |_| Ok(())).await.unwrap();
}

async fn part_bytes(db: &Db, part: &str) -> u64 {
    db.disk_use().await.unwrap().parts[part]
}

#[tokio::test(flavor = "multi_thread")]
async fn a_core_filled_to_its_reserve_is_emptied_by_deletes_and_takes_as_much_again() {
    let scratch = tempfile::tempdir().unwrap();
    let Some(disk) = SmallDisk::mount(&scratch.path().join("disk")) else { return };
    let core = Process::core(disk.folder_at(scratch.path().join("core")), &[]);
    core.cli().ok(&["ns", "create", "stock"]);
    let db = core.db().await;

    let (sent, refusal) = load(&db.with_timeout(SHORT_TIMEOUT * 3), "stock", 1000).await;
    assert!(refusal.unwrap().message().contains("takes no more data"));
    // The data is most of what is stored, so both logs have given way.
    let stored = db.disk_use().await.unwrap().namespaces["stock"];
    assert!(stored > 150 * MIB && disk.free_bytes() > 128 * MIB, "{stored} stored");

    delete_loaded(&db, "stock", sent).await;
    assert_eq!(ids(&db, "stock").await, [""; 0]);
    eventually("the space is back", async || {
        (part_bytes(&db, "data").await < 32 * MIB).then_some(())
    })
    .await;
    assert_eq!(load(&db, "stock", 128).await, (128, None));
    assert!(!core.log().contains("No space left"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_logs_give_way_on_a_disk_that_is_smaller_than_their_retention() {
    let scratch = tempfile::tempdir().unwrap();
    let Some(disk) = SmallDisk::mount(&scratch.path().join("disk")) else { return };
    let core = Process::core(disk.folder_at(scratch.path().join("core")), &[]);
    core.cli().ok(&["ns", "create", "stock"]);
    let db = core.db().await;
    // Each round logs 32 MiB of new values, and as much of those that they replace.
    for _ in 0..10 {
        assert_eq!(load(&db, "stock", 32).await, (32, None));
    }
    assert!(!core.log().contains("No space left"));
}

#[tokio::test(flavor = "multi_thread")]
async fn space_comes_back_by_itself_on_every_core_after_a_drop_and_after_deletes() {
    let mut cores = Cores::around(cluster(&[]).await).await;
    let standby = cores.add(&["--standby"]).await;
    let (admin, standby) = (cores.cluster.admin.clone(), cores[standby].db().await);
    cores.cluster.namespace("dropped", Mode::Serial).await;
    // Idle readers must not keep the deleted rows alive.
    let grant = foreshore_tests::grant("other", "other");
    let _edge = synced_edge(&cores.cluster, "edge", grant, &[]).await;
    let _watch = admin.watch(Watch::new("stock/none".parse().unwrap())).await.unwrap();
    put(&admin, "stock", "kept", 1).await;
    for ns in ["dropped", "stock", "notes"] {
        assert_eq!(load(&admin, ns, 24).await, (24, None));
    }
    assert!(part_bytes(&admin, "data").await > 24 * MIB);

    admin.drop_namespace("dropped").await.unwrap();
    delete_loaded(&admin, "stock", 24).await;
    delete_loaded(&admin, "notes", 24).await;
    for db in [&admin, &standby] {
        db.sync().await.unwrap();
        eventually("the space is back", async || {
            (part_bytes(db, "data").await < 8 * MIB).then_some(())
        })
        .await;
        assert_eq!(ids(db, "stock").await, ["kept"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_core_gives_back_the_log_that_is_beyond_its_retention() {
    let mut cluster = cluster(&[]).await;
    assert_eq!(load(&cluster.admin, "stock", 48).await, (48, None));
    assert!(part_bytes(&cluster.admin, "commit log").await > 48 * MIB);
    cluster.core.stop();
    cluster.core.args.extend(["--log-retention".into(), "1MiB".into()]);
    cluster.core.start();

    let is_removed_segment = |file: fs::DirEntry| {
        fs::read_link(file.path()).is_ok_and(|it| it.to_string_lossy().ends_with(".log (deleted)"))
    };
    eventually("the segments are removed and closed", async || {
        let is_small = part_bytes(&cluster.admin, "commit log").await < 32 * MIB;
        let open = fs::read_dir(format!("/proc/{}/fd", cluster.core.pid())).into_iter().flatten();
        (is_small && !open.flatten().any(is_removed_segment)).then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_followers_reserve_is_heeded_while_it_answers() {
    let mut cores = Cores::around(cluster(&[]).await).await;
    cores.add(&[]).await;
    let Some(disk) = SmallDisk::mount(&cores.cluster.path("disk")) else { return };
    disk.folder_at(cores.cluster.path("core2"));
    cores.add(&[]).await;
    cores.wait_for_voters(3).await;
    cores.admin.transfer_leader(Some("core")).await.unwrap();
    put(&cores.admin, "stock", "a", 1).await;

    fs::write(disk.path.join("filler"), vec![0; 300 << 20]).unwrap();
    let (db, cli) = (cores[0].db().await, cores[0].cli());
    status_when(&db, "the leader knows", |status| status.problem.is_some()).await;
    cli.run(&["put", "stock", "b", "1", "--timeout", "1s"]).fails(5, "core \"core2\"");
    cli.ok(&["delete", "stock", "a"]);
    cores[2].kill();
    put(&db, "stock", "b", 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn near_full_a_core_refuses_puts_and_still_deletes_drops_and_revokes() {
    let mut cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "item", 2000, 1000).await;
    cluster.client("client", Grant::everything(), None).await;
    let cli = cluster.core.cli();
    let disk = &cli.json(&["status"])[0]["disk"];
    let bytes = |of: &serde_json::Value| of.as_u64().unwrap();
    assert!(
        bytes(&disk["namespaces"]["stock"]) > 1_000_000
            && bytes(&disk["namespaces"]["notes"]) < 10_000,
        "{disk}"
    );
    assert!(
        disk["parts"].as_object().unwrap().values().map(bytes).sum::<u64>() > 1_000_000,
        "{disk}"
    );
    assert!(cli.ok(&["status"]).contains("stock "));

    cluster.core.stop();
    cluster.core.args.extend(["--disk-reserve".into(), (bytes(&disk["free"]) * 100).to_string()]);
    cluster.core.start();
    cli.run(&["put", "stock", "a", "1", "--timeout", "1s"]).fails(5, "takes no more data");
    assert!(cli.ok(&["status"]).contains("takes no more data"));
    let (db, large) = (&cluster.admin, format!("{:?}", "x".repeat(2 << 20)));
    let refusal =
        db.with_timeout(SHORT_TIMEOUT).write(Put::new("stock", "a", large)).await.unwrap_err();
    assert!(refusal.kind() == ErrorKind::Unavailable && refusal.message().contains("disk"));
    db.write(Delete::new("stock", "item00000")).await.unwrap();
    db.write(DeleteRange::record("stock", "item00001")).await.unwrap();
    cli.ok(&["compact", "stock"]);
    cli.ok(&["ns", "drop", "notes"]);
    cli.ok(&["member", "revoke", "client"]);
    assert_eq!(ids(db, "stock").await.len(), 1998);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_truly_full_disk_a_core_comes_back_by_itself() {
    let scratch = tempfile::tempdir().unwrap();
    let Some(disk) = SmallDisk::mount(&scratch.path().join("disk")) else { return };
    let core = Process::core(disk.folder_at(scratch.path().join("core")), &["--disk-reserve", "0"]);
    core.cli().ok(&["ns", "create", "stock"]);
    let db = core.db().await;
    fill(&db, "stock", "item", 1000, 1000).await;

    disk.fill();
    let acknowledged = write_until_refused(&db, "stock").await;
    eventually("it says why", async || core.log().find("No space left")).await;
    disk.free(u64::MAX);
    eventually("it is back", async || db.write(Put::new("stock", "after", "1")).await.ok()).await;
    assert_eq!(ids(&db, "stock/item").await.len(), 1000);
    assert!(ids(&db, "stock/late").await.len() >= acknowledged);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_truly_full_disk_an_edge_comes_back_with_its_outbox() {
    let mut cluster = cluster(&[]).await;
    let Some(disk) = SmallDisk::mount(&cluster.path("disk")) else { return };
    disk.folder_at(cluster.path("edge"));
    let (edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    cluster.core.stop();
    put(&db, "notes", "queued", 1).await;

    disk.fill();
    let acknowledged = write_until_refused(&db, "notes").await;
    cluster.core.start();
    fill(&cluster.admin, "stock", "item", 4000, 1000).await;
    eventually("it says why", async || edge.log().find("No space left")).await;
    disk.free(u64::MAX);
    eventually("it is back", async || db.sync().await.ok()).await;
    edge.cli().ok(&["verify"]);
    assert_eq!(value(&cluster.admin, "notes", "queued").await.unwrap(), "1");
    assert!(ids(&cluster.admin, "notes/late").await.len() >= acknowledged);
}
