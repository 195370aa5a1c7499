//! Backups that the cores take by themselves.

use foreshore_tests::Cores;

use super::*;

/// Flags for a core, from a config file in `dir` that names the folder `backups` there.
fn configured(dir: &Path, settings: &str) -> [String; 2] {
    std::fs::write(dir.join("passphrase"), PASSPHRASE.1).unwrap();
    let config =
        format!("backup-to = 'backups'\nbackup-passphrase-file = 'passphrase'\n{settings}");
    std::fs::write(dir.join("core.toml"), config).unwrap();
    ["--config".into(), dir.join("core.toml").to_str().unwrap().into()]
}

async fn scheduled(dir: &Path, settings: &str) -> Site {
    let site = Site::start(&configured(dir, settings).each_ref().map(String::as_str)).await;
    Site { url: dir.join("backups").to_str().unwrap().into(), ..site }
}

pub(super) async fn archived(site: &Site, position: &str) {
    let has_it = async || site.backup("list", &[]).stderr.find(&format!("is {position},"));
    eventually("the log is archived", has_it).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_is_archived_as_it_grows_and_to_its_end_at_a_stop() {
    let dir = tempfile::tempdir().unwrap();
    let mut site = scheduled(dir.path(), "backup-log-every = '100ms'").await;
    archived(&site, &site.put("a", 1).await).await;
    archived(&site, &site.put("b", 2).await).await;
    site.cluster.core.kill();
    assert_eq!(site.stock_after_restore(&[]).await, ["a=1", "b=2"]);

    configured(dir.path(), "backup-log-every = '1h'");
    site.cluster.core.start();
    site.put("c", 3).await;
    site.cluster.core.stop();
    assert_eq!(site.stock_after_restore(&[]).await, ["a=1", "b=2", "c=3"]);
    assert_eq!(site.list().len(), 1);
    site.backup("verify", &[]).ok();

    site.cluster.core.start();
    site.back_up();
    site.cluster.core.stop();
    std::fs::remove_dir_all(Path::new(&site.url).join("log")).unwrap();
    site.backup("verify", &[]).fails(1, "is missing");
}

#[tokio::test(flavor = "multi_thread")]
async fn old_backups_make_way_for_new_ones() {
    let dir = tempfile::tempdir().unwrap();
    let mut site = scheduled(dir.path(), "backup-every = '300ms'\nbackup-keep = 2").await;
    let names = || files_in(Path::new(&site.url).join("backups"));
    let first = eventually("there is one", async || {
        names().into_iter().find(|it| it.extension().unwrap() == "json")
    })
    .await;
    site.put("a", 1).await;
    eventually("it is pruned", async || (!first.exists()).then_some(())).await;
    site.cluster.core.stop();
    assert!((2..=3).contains(&site.list().len()));
    site.backup("verify", &[]).ok();
    assert_eq!(site.stock_after_restore(&[]).await, ["a=1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_next_leader_carries_the_archive_on() {
    let dir = tempfile::tempdir().unwrap();
    let flags = configured(dir.path(), "backup-log-every = '100ms'");
    let Site { cluster, cli, url } = scheduled(dir.path(), "backup-log-every = '100ms'").await;
    let mut cores = Cores::around(cluster).await;
    for _ in 0..2 {
        cores.add(&flags.each_ref().map(String::as_str)).await;
    }
    cores.wait_for_voters(3).await;
    put(&cores.admin, "stock", "a", 1).await;
    let leader = cores.leader().await;
    cores[leader].kill();
    put(&cores.admin, "stock", "b", 2).await;

    let site = Site { cluster: Cluster::start().await, cli, url };
    let count = async || {
        let name = format!("{:x}", rand::random::<u32>());
        (site.try_restore(&name, &[]).code == Some(0)).then_some(())?;
        let core = Process::core(site.cluster.path(&name), &[]);
        (core.cli().run(&["get", "stock", "b"]).code == Some(0)).then_some(core)
    };
    let restored = eventually("a restore has both", count).await;
    assert_eq!(ids(&restored.db().await, "stock").await, ["a", "b"]);
    assert_eq!(restored.cli().json(&["cluster", "status"]).len(), 1);
    site.backup("verify", &[]).ok();
}

async fn told_of_unmounting(db: &Db) {
    let says_so = |problem: &String| problem.contains("no longer mounted");
    status_when(db, "it is reported", |status| status.problem.as_ref().is_some_and(says_so)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unmounted_folder_is_made_anew_only_on_request() {
    let dir = tempfile::tempdir().unwrap();
    let mut site = scheduled(dir.path(), "backup-log-every = '100ms'").await;
    archived(&site, &site.put("a", 1).await).await;
    let disk = dir.path().join("disk");
    std::fs::rename(&site.url, &disk).unwrap();
    site.put("a", 2).await;
    told_of_unmounting(site.db()).await;
    assert!(!Path::new(&site.url).try_exists().unwrap());

    // As an empty mount point, and across a restart.
    std::fs::create_dir(&site.url).unwrap();
    site.cluster.core.stop();
    site.cluster.core.start();
    told_of_unmounting(site.db()).await;
    site.backup("create", &[]).fails(3, "--start-anew");
    assert_eq!(std::fs::read_dir(&site.url).unwrap().count(), 0);

    std::fs::rename(&disk, &site.url).unwrap();
    archived(&site, &site.put("a", 3).await).await;
    assert_eq!(site.stock_after_restore(&[]).await, ["a=3"]);

    // The new place has another key, which the archiving must take up.
    std::fs::rename(&site.url, &disk).unwrap();
    site.backup("create", &["--start-anew"]).ok();
    archived(&site, &site.put("a", 4).await).await;
    assert_eq!(site.stock_after_restore(&[]).await, ["a=4"]);
    status_when(site.db(), "all is well", |status| status.problem.is_none()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_core_that_has_never_led_does_not_make_an_unmounted_folder_anew() {
    let dir = tempfile::tempdir().unwrap();
    let flags = configured(dir.path(), "backup-log-every = '100ms'");
    let site = scheduled(dir.path(), "backup-log-every = '100ms'").await;
    archived(&site, &site.put("a", 1).await).await;
    let mut cores = Cores::around(site.cluster).await;
    let next = cores.add(&flags.each_ref().map(String::as_str)).await;
    cores.wait_for_voters(2).await;
    let is_record = |file: PathBuf| file.to_str().unwrap().contains("backup-folder-");
    eventually("it has seen the folder", async || {
        let files = std::fs::read_dir(&cores[next].dir).unwrap();
        files.map(|it| it.unwrap().path()).any(is_record).then_some(())
    })
    .await;

    std::fs::rename(&site.url, dir.path().join("disk")).unwrap();
    cores.admin.transfer_leader(Some(&Cores::name(next))).await.unwrap();
    told_of_unmounting(&cores[next].db().await).await;
    assert!(!Path::new(&site.url).try_exists().unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_schedule_shows_in_the_status_until_it_works() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("backups"), "a file is in the way").unwrap();
    let site = scheduled(dir.path(), "backup-log-every = '100ms'").await;
    let status = status_when(site.db(), "it is reported", |status| status.problem.is_some()).await;
    assert!(status.problem.unwrap().contains("backups are failing"));
    let position = site.put("a", 1).await;
    std::fs::remove_file(&site.url).unwrap();
    archived(&site, &position).await;
    status_when(site.db(), "all is well", |status| status.problem.is_none()).await;

    let other = site.cluster.path("other");
    site.cli
        .run(&["core", "--data", other.to_str().unwrap(), "--backup-keep", "3"])
        .fails(2, "--backup-to");
}
