//! Files that rot. A node names the damage or is unharmed by it, and never answers from it.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};

use foreshore::{Db, Item, Query, Result, Scope};
use foreshore_tests::{Cluster, WAIT_LIMIT};
use futures::TryStreamExt;
use rand::prelude::*;

use super::*;

const LAST_WRITE: &str = r#""the last write to be acknowledged""#;

/// Flips one bit in each of these bytes, in place.
fn flip(file: &Path, places: &[usize]) {
    let file = fs::File::options().read(true).write(true).open(file).unwrap();
    for place in places {
        let mut byte = [0];
        file.read_exact_at(&mut byte, *place as u64).unwrap();
        file.write_all_at(&[byte[0] ^ 1], *place as u64).unwrap();
    }
}

/// A file holds old versions of its pages too.
fn copies_of(text: &str, bytes: &[u8]) -> Vec<usize> {
    (0..bytes.len()).filter(|at| bytes[*at..].starts_with(text.as_bytes())).collect()
}

/// Where to damage a file: its header, its end, a key, the newest value, and at random.
fn damages(file: &Path) -> Vec<Vec<usize>> {
    let bytes = fs::read(file).unwrap();
    let used = Vec::from_iter((0..bytes.len()).filter(|at| bytes[*at] != 0));
    let Some(&last) = used.last() else { return Vec::new() };
    let mut places = vec![last, *used.choose(&mut StdRng::seed_from_u64(1)).unwrap()];
    if file.extension().is_some_and(|it| it == "redb") {
        // Which commit is the current one, the size of a page, and the roots of the two commits.
        places.extend([9, 13, 72, 200]);
    }
    places.dedup();
    let texts = ["item00100", LAST_WRITE].map(|text| copies_of(text, &bytes));
    places.into_iter().map(|at| vec![at]).chain(texts).filter(|it| !it.is_empty()).collect()
}

/// A node on a damaged folder, which may well refuse to start.
struct Trial {
    child: Child,
    log: PathBuf,
}

impl Trial {
    /// With a connection, if it has started.
    async fn start(kind: &str, dir: &Path) -> (Self, Option<Db>) {
        let log = dir.with_extension("trial");
        let mut command = Cli::new(dir).command(&[kind, "--listen", "127.0.0.1:0", "--data"]);
        command.arg(dir).stdout(Stdio::piped()).stderr(fs::File::create(&log).unwrap());
        let mut trial = Self { child: command.spawn().unwrap(), log };
        if BufReader::new(trial.child.stdout.as_mut().unwrap()).lines().next().is_none() {
            assert_eq!(trial.child.wait().unwrap().code(), Some(1), "{}", trial.log());
            return (trial, None);
        }
        (trial, Some(Db::connect_within(dir, WAIT_LIMIT).await.unwrap()))
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

async fn everything(db: &Db) -> Result<Vec<Item>> {
    let mut all = Vec::new();
    for ns in ["stock", "notes"] {
        all.extend(db.scan(Query::scope(Scope::new(ns, ""))).try_collect::<Vec<_>>().await?);
    }
    Ok(all)
}

/// Starts a stopped node once for each damage to each of these files. `name_of` says what an error
/// must call a file. Returns the files whose damage was named.
async fn rot_in_turn(
    (kind, dir): (&str, &Path),
    files: Vec<PathBuf>,
    name_of: fn(&Path) -> &Path,
    (whole, pending): (&[Item], u64),
) -> Vec<PathBuf> {
    let (sound, mut named) = (dir.with_extension("sound"), Vec::new());
    copy_folder(dir, &sound);
    for file in files {
        for places in damages(&file) {
            flip(&file, &places);
            let (trial, db) = Trial::start(kind, dir).await;
            let case = format!("{} at {places:?}", file.display());
            let read = match &db {
                Some(db) => {
                    let status = db.status().await.unwrap();
                    match status.problem.filter(|it| it.contains("lost outbox entries")) {
                        Some(loss) if status.pending == pending - 1 => Err(loss),
                        _ => {
                            assert_eq!(status.pending, pending, "{case}");
                            let briefly = db.with_timeout(SHORT_TIMEOUT * 5);
                            everything(&briefly).await.map_err(|it| it.to_string())
                        }
                    }
                }
                None => Err(String::new()),
            };
            match read {
                Ok(items) => assert!(items == whole, "{case} gives other items"),
                Err(error) => {
                    let said = error + &trial.log();
                    assert!(said.contains(name_of(&file).to_str().unwrap()), "{case}: {said}");
                    named.push(file.clone());
                }
            }
            drop(trial);
            copy_folder(&sound, dir);
        }
    }
    named
}

fn has_ending(files: &[PathBuf], folder: &str, ending: &str) -> bool {
    let mut names = files.iter().map(|file| file.to_str().unwrap());
    names.any(|name| name.contains(folder) && name.ends_with(ending))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flipped_bit_in_any_store_of_a_core_is_named_or_harmless() {
    let mut cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "item", 200, 1000).await;
    cluster.core.stop();
    cluster.core.start();
    put(&cluster.admin, "notes", "earlier", 1).await;
    put(&cluster.admin, "notes", "last", LAST_WRITE).await;
    let whole = everything(&cluster.admin).await.unwrap();
    cluster.core.kill();

    let dir = &cluster.core.dir;
    let mut files = [files_in(dir.join("log")), files_in(dir.join("state"))].concat();
    // RocksDB never reads its own reports.
    files.retain(|file| !["/LOG", "/OPTIONS"].iter().any(|it| file.to_str().unwrap().contains(it)));
    let named = rot_in_turn(("core", dir), files, |file| file.parent().unwrap(), (&whole, 0)).await;
    assert!(has_ending(&named, "/log/", ".log") && has_ending(&named, "/log/", "raft"));
    assert!(has_ending(&named, "/state/", ".sst"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flipped_bit_in_any_store_of_an_edge_is_named_or_harmless() {
    let mut cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "item", 200, 1000).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    put(&cluster.admin, "stock", "fed", 1).await;
    db.sync().await.unwrap();
    cluster.core.stop();
    put(&db, "notes", "earlier", 1).await;
    put(&db, "notes", "last", LAST_WRITE).await;
    let whole = everything(&db).await.unwrap();
    edge.kill();

    let mut files = files_in(&edge.dir);
    let log = edge.dir.join("log");
    files.retain(|file| file.starts_with(&log) || file.extension().is_some_and(|it| it == "redb"));
    let named = rot_in_turn(("edge", &edge.dir), files, |file| file, (&whole, 2)).await;
    assert!(has_ending(&named, "/log/", ".log") && has_ending(&named, "/state", ".redb"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_core_with_a_rotten_block_names_its_file_and_serves_the_other_blocks() {
    let mut cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "item", 2000, 1000).await;
    let whole = items(&cluster.admin, "stock").await;
    cluster.core.stop();
    let mut rotten = Vec::new();
    for file in files_in(cluster.core.dir.join("state")) {
        let len = file.metadata().unwrap().len() as usize;
        if len > 500_000 && file.extension().is_some_and(|it| it == "sst") {
            flip(&file, &[len / 2]);
            rotten.push(file.file_name().unwrap().to_str().unwrap().to_owned());
        }
    }
    cluster.core.start();

    let mut errors = Vec::new();
    for item in whole {
        match cluster.admin.get("stock", &item.id, "").await {
            Ok(found) => assert_eq!(found, Some(item)),
            Err(error) => errors.push(error.to_string()),
        }
    }
    assert!((1..1000).contains(&errors.len()));
    assert!(
        errors.iter().all(|error| rotten.iter().any(|name| error.contains(name))),
        "{errors:?}"
    );
}

/// A stopped edge, and its state file, in which item `a` is far from the rows that a start reads.
async fn edge_to_rot(cluster: &Cluster) -> (Process, PathBuf) {
    fill(&cluster.admin, "stock", "0", 100, 1000).await;
    put(&cluster.admin, "stock", "a", r#""a value that will rot""#).await;
    fill(&cluster.admin, "stock", "z", 100, 1000).await;
    let (mut edge, _) = synced_edge(cluster, "edge", Grant::everything(), &[]).await;
    edge.stop();
    let is_state =
        |file: &PathBuf| file.file_name().unwrap().to_string_lossy().starts_with("state");
    let file = files_in(&edge.dir).into_iter().find(is_state).unwrap();
    (edge, file)
}

fn rot_the_value(file: &Path) {
    flip(file, &copies_of("will rot", &fs::read(file).unwrap()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_rots_under_a_running_edge_is_named_and_repaired() {
    let cluster = cluster(&[]).await;
    let (mut edge, file) = edge_to_rot(&cluster).await;
    // With room to cache the row, it would be read from memory, unharmed.
    edge.args.extend(["--memory-budget".into(), "16KiB".into()]);
    edge.start();
    rot_the_value(&file);

    edge.cli().run(&["get", "stock", "a"]).fails(1, file.to_str().unwrap());
    edge.cli().ok(&["verify", "--repair"]);
    assert_eq!(edge.cli().ok(&["get", "stock", "a"]), r#""a value that will rot""#);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_embedded_edge_whose_every_page_rots_hides_nothing_and_copies_anew_by_itself() {
    let mut cluster = cluster(&[]).await;
    let (edge, file) = edge_to_rot(&cluster).await;
    let whole = items(&cluster.admin, "stock").await;
    cluster.core.stop();
    let mut options = foreshore::EdgeOptions::new(&edge.dir);
    options.memory_budget = 16 << 10;
    let db = Db::open(options).await.unwrap().with_timeout(WAIT_LIMIT);
    put(&db, "notes", "queued", 1).await;
    // Each page's count of rows and first offsets, redb's own lists included.
    let pages = (4096..file.metadata().unwrap().len() as usize).step_by(4096);
    flip(&file, &Vec::from_iter(pages.flat_map(|page| [page + 3, page + 6, page + 10])));

    let error = db.get("stock", "a", "").await.unwrap_err();
    assert!(error.message().contains(file.to_str().unwrap()), "{error}");
    status_when(&db, "it says so", |it| it.problem.iter().any(|it| it.contains("corrupt"))).await;
    cluster.core.start();
    db.sync().await.unwrap();
    assert_eq!(value(&cluster.admin, "notes", "queued").await.unwrap(), "1");
    cluster.core.stop();
    assert_eq!(items(&db, "stock").await, whole);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_whose_state_has_rotted_copies_anew_and_keeps_its_outbox() {
    let mut cluster = cluster(&[]).await;
    let (mut edge, file) = edge_to_rot(&cluster).await;
    cluster.core.stop();
    edge.start();
    edge.cli().ok(&["put", "notes", "queued", "1"]);
    edge.stop();
    rot_the_value(&file);

    // The second start finds no damaged file, and must not take the empty one for the truth.
    for _ in 0..2 {
        edge.kill();
        edge.start();
        edge.cli().run(&["get", "stock", "a"]).fails(5, "first copy");
        let status = edge.db().await.status().await.unwrap();
        assert_eq!((status.position, status.pending), (None, 1));
    }
    assert!(edge.log().contains(&format!("{} is corrupt", file.display())));

    cluster.core.start();
    edge.cli().ok(&["sync"]);
    edge.cli().ok(&["verify"]);
    cluster.core.stop();
    assert_eq!(edge.cli().ok(&["get", "stock", "a"]), r#""a value that will rot""#);
    assert_eq!(edge.cli().ok(&["get", "notes", "queued"]), "1");
}
