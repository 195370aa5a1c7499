//! `foreshore plugin new`: a project that needs no Foreshore crate from any registry.
//!
//! The guest SDK and its WIT files are embedded in this binary, and are copied into the project. They
//! get here through the links in `embedded/`, which `cargo package` turns into files; a path that
//! left this crate would not survive packaging.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use foreshore::{Error, Result, limits};
use include_dir::{Dir, DirEntry, include_dir};
use toml::{Table, Value};

static SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/authoring/embedded/sdk");
static FUNCTION: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/authoring/embedded/function");
static POLICY: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/authoring/embedded/policy");
static METRIC: Dir = include_dir!("$CARGO_MANIFEST_DIR/src/authoring/embedded/metric");
// Under other names, since cargo leaves a folder with a Cargo.toml out of a package.
const PROJECT_MANIFEST: &str = include_str!("embedded/project.toml");
const SDK_MANIFEST: &str = include_str!("embedded/sdk.toml");
const GUESTS_LOCK: &str = include_str!("embedded/guests.lock");

const SDK_NAME: &str = "foreshore-plugin";

/// Crates that every plugin links, whose names a plugin therefore cannot have.
const TAKEN: [&str; 7] = ["alloc", "core", SDK_NAME, "proc-macro", "serde", "std", "test"];

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    /// Transactions that clients call by name
    Function,
    /// Decides which of a record's items to keep
    Policy,
    /// Says how far apart vectors are, for an index
    Metric,
}

/// A path within the project, and what goes there.
type ProjectFile = (PathBuf, Vec<u8>);

/// Writes a project into `dir`, which may exist, and returns its name. It replaces no file.
pub fn create(dir: &Path, name: Option<String>, kind: Kind) -> Result<String> {
    let name = name.unwrap_or_else(|| folder_name(dir));
    check_name(&name)?;
    let mut files = project(&name, kind);
    let exists = |path: &Path| dir.join(path).symlink_metadata().is_ok();
    if let Some((path, _)) = files.iter().find(|(path, _)| exists(path)) {
        return Err(Error::invalid(format!(
            "{} exists already, so nothing was written; name a new folder",
            dir.join(path).display()
        )));
    }
    if !exists(".gitignore".as_ref()) {
        files.push((".gitignore".into(), "/target\n".into()));
    }
    for (written, (path, bytes)) in files.iter().enumerate() {
        let path = dir.join(path);
        if let Err(cause) = write_new(&path, bytes) {
            // A half-written project would make the next attempt fail.
            files[..written].iter().for_each(|(path, _)| drop(fs::remove_file(dir.join(path))));
            return Err(Error::invalid(format!("cannot write {}: {cause}", path.display())));
        }
    }
    Ok(name)
}

/// The manifest of a workspace above `dir` that counts it as a member. Cargo refuses to build such
/// a workspace, since the project is a workspace too.
pub fn enclosing_workspace(dir: &Path) -> Option<PathBuf> {
    let dir = dir.canonicalize().ok()?;
    dir.ancestors().skip(1).find_map(|root| {
        let (path, inner) = (root.join("Cargo.toml"), dir.strip_prefix(root).ok()?);
        let manifest: Table = fs::read_to_string(&path).ok()?.parse().ok()?;
        let listed = |list: &str| {
            let paths = manifest.get("workspace").and_then(|it| it.get(list)?.as_array());
            paths.into_iter().flatten().filter_map(Value::as_str)
        };
        let member = listed("members").any(|it| inner == it || inner.with_file_name("*") == *it);
        (member && !listed("exclude").any(|it| inner.starts_with(it))).then_some(path)
    })
}

fn folder_name(dir: &Path) -> String {
    let dir = if dir.file_name().is_some() { Ok(dir.into()) } else { dir.canonicalize() };
    dir.unwrap_or_default().file_name().unwrap_or_default().to_string_lossy().into()
}

/// The name must be valid both as a crate and as a plugin.
fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    let fault =
        if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || !name.chars().all(is_plain) {
            "it must start with a letter, and have only ASCII letters, digits, - and _"
        } else if TAKEN.contains(&name.replace('_', "-").as_str()) {
            "a crate that it needs has that name"
        } else {
            return limits::check_name("plugin", name);
        };
    Err(Error::invalid(format!("{name:?} cannot name a project: {fault}; choose one with --name")))
}

fn project(name: &str, kind: Kind) -> Vec<ProjectFile> {
    let vendored = Path::new("vendor").join(SDK_NAME);
    let mut files = vec![
        ("Cargo.toml".into(), PROJECT_MANIFEST.replace("{name}", name).into()),
        ("Cargo.lock".into(), lock_file(name).into()),
        (vendored.join("Cargo.toml"), sdk_manifest().into()),
    ];
    let template = match kind {
        Kind::Function => &FUNCTION,
        Kind::Policy => &POLICY,
        Kind::Metric => &METRIC,
    };
    unpack(template, Path::new(""), &mut files);
    unpack(&SDK, &vendored, &mut files);
    files
}

fn unpack(dir: &Dir, to: &Path, files: &mut Vec<ProjectFile>) {
    for entry in dir.entries() {
        match entry {
            DirEntry::Dir(dir) => unpack(dir, to, files),
            DirEntry::File(file) => files.push((to.join(file.path()), file.contents().into())),
        }
    }
}

/// The SDK's manifest, without the line that ties it to the first-party plugins' workspace.
fn sdk_manifest() -> String {
    SDK_MANIFEST.split_inclusive('\n').filter(|line| !line.starts_with("workspace =")).collect()
}

/// Starts the project on the dependency versions that the SDK is tested with.
fn lock_file(name: &str) -> String {
    let mut lock: Table = GUESTS_LOCK.parse().expect("cargo wrote it");
    let packages = lock["package"].as_array_mut().expect("a lock file lists packages");
    packages.retain(|it| it.get("source").is_some() || it["name"].as_str() == Some(SDK_NAME));
    packages.push(Value::Table(toml::toml! {
        name = name
        version = "0.1.0"
        dependencies = [SDK_NAME, "serde"]
    }));
    lock.to_string()
}

fn write_new(path: &Path, bytes: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::create_new(path)?.write_all(bytes).inspect_err(|_| drop(fs::remove_file(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names_in(dir: &Path) -> Vec<String> {
        let entries = fs::read_dir(dir).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn a_file_in_the_way_stops_it_before_it_writes() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("cases.toml"), "mine").unwrap();
        let error = create(dir.path(), Some("shop".into()), Kind::Function).unwrap_err();
        assert!(error.message().contains("cases.toml exists already"), "{error}");
        assert_eq!(names_in(dir.path()), ["cases.toml"]);
        assert_eq!(fs::read(dir.path().join("cases.toml")).unwrap(), b"mine");
    }

    #[test]
    fn a_try_that_failed_halfway_can_be_repeated() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(".gitignore"), "mine").unwrap();
        fs::write(dir.path().join("src"), "a file where a folder must go").unwrap();
        let create = || create(dir.path(), Some("shop".into()), Kind::Function);
        assert!(create().unwrap_err().message().contains("cannot write"));
        fs::remove_file(dir.path().join("src")).unwrap();
        assert_eq!(create().unwrap(), "shop");
        assert_eq!(fs::read(dir.path().join(".gitignore")).unwrap(), b"mine");
    }

    #[test]
    fn a_name_that_cargo_could_not_build_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        for name in ["2fast", "my plugin", "a\"b", "v1.2", "test", "foreshore_plugin"] {
            let error = create(&dir.path().join(name), None, Kind::Function).unwrap_err();
            assert!(error.message().contains("--name"), "{error}");
        }
        assert!(names_in(dir.path()).is_empty());
    }

    #[test]
    fn a_workspace_claims_a_project_by_name_or_by_star_unless_it_excludes_it() {
        let root = tempfile::tempdir().unwrap();
        let project = root.path().join("crates/shop");
        fs::create_dir_all(&project).unwrap();
        for (workspace, claimed) in [
            ("members = ['crates/*']", true),
            ("members = ['crates/shop']", true),
            ("members = ['app']", false),
            ("members = ['crates/*']\nexclude = ['crates/shop']", false),
        ] {
            fs::write(root.path().join("Cargo.toml"), format!("[workspace]\n{workspace}")).unwrap();
            assert_eq!(enclosing_workspace(&project).is_some(), claimed, "{workspace}");
        }
    }
}
