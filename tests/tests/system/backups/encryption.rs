//! What a place gives away, and how one of format 1 becomes encrypted.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use super::*;

const CANARY: &str = "Zq7-kX2vW9-pLm4";

/// The core and the backups that the release of format 1 made.
fn format_1() -> tempfile::TempDir {
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/1.tar.gz");
    let dir = tempfile::tempdir().unwrap();
    let status = Command::new("tar").arg("-xzf").arg(archive).current_dir(&dir).status();
    assert!(status.unwrap().success());
    dir
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

#[track_caller]
fn assert_is_private(place: impl AsRef<Path>) {
    for file in files_in(place) {
        assert_eq!((mode(&file), mode(file.parent().unwrap())), (0o600, 0o700), "{file:?}");
    }
}

#[track_caller]
fn assert_is_unreadable(file: &Path) {
    let (bytes, zstd) = (fs::read(file).unwrap(), [0x28, 0xb5, 0x2f, 0xfd]);
    assert!(!bytes.starts_with(&zstd), "{file:?}");
    for text in [CANARY, "stock", "MANIFEST", "rocksdb", "PRIVATE KEY"] {
        assert_eq!(find(&bytes, text.as_bytes()), None, "{file:?} has {text}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_into_an_open_folder_is_private_and_shows_no_data() {
    let site = Site::start(&[]).await;
    let shared = site.cluster.path("shared");
    for dir in [Path::new(&site.url), &shared] {
        fs::create_dir(dir).unwrap();
        fs::set_permissions(dir, Permissions::from_mode(0o755)).unwrap();
    }
    put(site.db(), "stock", CANARY, format!("{CANARY:?}")).await;
    site.back_up();
    assert_is_private(&site.url);
    files_in(&site.url).iter().for_each(|file| assert_is_unreadable(file));

    // A folder that holds other things keeps its own mode.
    fs::write(shared.join("notes.txt"), "").unwrap();
    site.cli.ok(&["backup", "create", shared.to_str().unwrap()]);
    assert_eq!((mode(&shared), mode(shared.join("foreshore-backup.json"))), (0o755, 0o600));
    assert_is_private(shared.join("chunks"));

    // The same files under the same passphrase, so a name is no hash that a stranger could work out.
    let names = |place: &Path| {
        let chunks = files_in(place.join("chunks"));
        BTreeSet::from_iter(chunks.iter().map(|it| it.file_name().unwrap().to_owned()))
    };
    assert!(!names(&shared).is_empty() && names(&shared).is_disjoint(&names(site.url.as_ref())));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_place_takes_no_other_passphrase_and_no_plain_text() {
    let site = Site::start(&[]).await;
    site.back_up();
    let (before, bare) = (files_in(&site.url), site.cluster.core.cli());
    let mistyped = bare.clone().with_env(PASSPHRASE.0, "low tied");
    mistyped.run(&["backup", "create", &site.url]).fails(6, "passphrase");
    assert_eq!(files_in(&site.url), before);
    site.back_up();
    bare.ok(&["backup", "prune", &site.url, "--keep", "1"]);
    assert_eq!(bare.json(&["backup", "list", &site.url]).len(), 1);
    site.backup("verify", &[]).ok();

    let release = format_1();
    for part in ["backups", "chunks", "log"] {
        copy_part(&release.path().join("backups"), site.url.as_ref(), part);
    }
    site.backup("verify", &[]).fails(1, "not encrypted");
    let planted = site.list().into_iter().find(|it| it["encrypted"] == false).unwrap();
    site.try_restore("none", &["--until", planted["position"].as_str().unwrap()])
        .fails(1, "not encrypted");
}

#[tokio::test(flavor = "multi_thread")]
async fn either_copy_of_the_key_will_do_and_the_next_backup_replaces_the_other() {
    let site = Site::start(&[]).await;
    site.put("a", 1).await;
    site.back_up();
    let keys = Path::new(&site.url).join("keys");
    let copies = files_in(&keys);
    assert_eq!(copies.len(), 2);
    for copy in &copies {
        fs::write(copy, "rot").unwrap();
        assert_eq!(site.stock_after_restore(&[]).await, ["a=1"]);
        site.back_up();
        site.backup("verify", &[]).ok();
    }
    fs::remove_dir_all(keys).unwrap();
    site.cluster.core.cli().run(&["backup", "verify", &site.url]).fails(1, "missing from keys/");
    site.try_restore("none", &[]).fails(1, "missing from keys/");

    for advice in ["missing from keys/", "--start-anew"] {
        site.backup("create", &[]).fails(3, advice);
    }
    assert!(files_in(Path::new(&site.url).join("keys")).is_empty());
    site.backup("create", &["--start-anew"]).ok();
    assert_eq!(site.stock_after_restore(&[]).await, ["a=1"]);
}

/// Copies the files of one subfolder to another place.
fn copy_part(from: &Path, to: &Path, part: &str) {
    for file in files_in(from.join(part)) {
        fs::copy(&file, to.join(part).join(file.file_name().unwrap())).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_label_of_format_1_does_not_let_plain_text_in() {
    let site = Site::start(&[]).await;
    site.back_up();
    let (place, release) = (Path::new(&site.url), format_1());
    for part in ["keys", "backups", "log"] {
        fs::remove_dir_all(place.join(part)).unwrap();
    }
    let file = place.join("foreshore-backup.json");
    let mut label: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    label["format"] = json!(1);
    fs::write(file, label.to_string()).unwrap();
    site.back_up();
    site.backup("verify", &[]).ok();
    copy_part(&release.path().join("backups"), place, "log");
    site.backup("verify", &[]).fails(1, "not encrypted");
}

#[test]
fn a_place_of_format_1_keeps_its_passphrase_and_takes_only_the_plain_text_that_it_had() {
    let release = format_1();
    let (dir, place) = (release.path().join("core"), release.path().join("backups"));
    let (core, url) = (Process::core(dir, &[]), place.to_str().unwrap());
    let [cli, mistyped] = ["fixture", "fixtrue"].map(|it| core.cli().with_env(PASSPHRASE.0, it));
    let before = files_in(&place);
    mistyped.run(&["backup", "create", url]).fails(6, "passphrase");
    mistyped.run(&["backup", "create", url, "--start-anew"]).fails(6, "passphrase");
    assert_eq!(files_in(&place), before);

    let (segment, aside) = (files_in(place.join("log")).remove(0), release.path().join("aside"));
    fs::rename(&segment, &aside).unwrap();
    cli.ok(&["backup", "create", url]);
    let restored = release.path().join("restored");
    cli.ok(&["restore", url, "--data", restored.to_str().unwrap()]);
    fs::rename(&aside, &segment).unwrap();
    cli.run(&["backup", "verify", url]).fails(1, "since its first encrypted backup");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_place_of_format_1_stays_whole_and_gets_no_more_plain_text() {
    let release = format_1();
    let (dir, place) = (release.path().join("core"), release.path().join("backups"));
    let (old, url) = (files_in(&place), place.to_str().unwrap());
    let cli = Cli::new(&dir).with_env(PASSPHRASE.0, "fixture");
    let first = cli.json(&["backup", "list", url]).remove(0);
    cli.run(&["backup", "list", url]).fails(0, "not encrypted: 2");

    let schedule = ["--backup-to", url, "--backup-every", "36500d", "--backup-log-every", "100ms"];
    let mut core = Process::spawn(cli.clone(), "core", &dir, &schedule);
    assert_eq!(cli.json(&["sink", "list"])[0]["attempts"], 0);
    eventually("an encrypted backup is taken at once", async || {
        cli.json(&["backup", "list", url]).pop().filter(|it| it["encrypted"] == true)
    })
    .await;
    cli.ok(&["put", "stock", "new", &format!("{CANARY:?}")]);
    core.stop();
    assert_is_private(&place);
    files_in(&place).iter().filter(|it| !old.contains(it)).for_each(|it| assert_is_unreadable(it));

    let assert_restores = |name: &str, args: &[&str]| {
        cli.ok(&["backup", "verify", url]);
        let dir = release.path().join(name);
        cli.ok(&[&["restore", url, "--data", dir.to_str().unwrap()], args].concat());
        let restored = Process::core(dir, &[]);
        assert_eq!(restored.cli().ok(&["get", "notes", "kept"]), "1");
        assert_eq!(restored.cli().ok(&["get", "stock", "new"]), format!("{CANARY:?}"));
    };
    assert_restores("from plain", &["--from", first["name"].as_str().unwrap()]);
    cli.ok(&["backup", "prune", url, "--keep", "1"]);
    let left = Vec::from_iter(old.iter().filter(|file| file.try_exists().unwrap()));
    assert_eq!(left, [&place.join("foreshore-backup.json")]);
    assert_restores("pruned", &[]);
}
