//! Disks that fill.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use foreshore::{Delete, DeleteRange};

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
            writeln!(std::io::stderr(), "skipped: this user may not mount a small disk").ok();
        }
        disk
    }

    /// The folder for a node, by a name outside the disk, so that its log has room.
    fn folder_at(&self, link: PathBuf) -> PathBuf {
        fs::create_dir(self.path.join("node")).unwrap();
        std::os::unix::fs::symlink(self.path.join("node"), &link).unwrap();
        link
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
    let (db, value) = (db.with_timeout(BRIEFLY), format!("{:?}", "x".repeat(500_000)));
    let mut count = 0;
    while db.write(Put::new(ns, format!("late{count:04}"), value.clone())).await.is_ok() {
        count += 1;
        assert!(count < 1000, "the disk never fills");
    }
    count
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
    let refusal = db.with_timeout(BRIEFLY).write(Put::new("stock", "a", large)).await.unwrap_err();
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
