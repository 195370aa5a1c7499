//! `foreshore plugin build`: from Rust source to components, with no tool but cargo.
//!
//! Cargo makes a core module in which the guest SDK has left a description of the contract.
//! `wit-component` reads that description and wraps the module as a component.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use foreshore::{Error, Result};
use serde::Deserialize;
use wit_component::ComponentEncoder;

/// Unlike the WASI targets, it adds no imports of its own.
const TARGET: &str = "wasm32-unknown-unknown";

/// Builds the package in `dir`, or the default members if it is a workspace, and returns the files
/// written. They go to `out`, or else to `plugins` in cargo's target folder.
pub fn build(dir: &Path, out: Option<&Path>) -> Result<Vec<PathBuf>> {
    if !dir.join("Cargo.toml").is_file() {
        let dir = dir.display();
        return Err(Error::invalid(format!("{dir} has no Cargo.toml; name a plugin's folder")));
    }
    let metadata = cargo(dir, &["metadata", "--no-deps", "--format-version=1"])?;
    let workspace: Workspace = serde_json::from_slice(&metadata)
        .map_err(|cause| Error::internal(format!("cannot read cargo's metadata: {cause}")))?;
    let plugins: Vec<_> = workspace.plugins().collect();
    if plugins.is_empty() {
        return Err(Error::invalid(format!(
            "{} holds no plugin; its Cargo.toml needs `crate-type = [\"cdylib\"]` under `[lib]`",
            dir.display()
        )));
    }

    check_target(dir)?;
    let format = "--message-format=json-render-diagnostics";
    let messages = cargo(dir, &["build", "--lib", "--release", "--target", TARGET, format])?;
    let artifacts = artifacts(&messages);

    let out = out.map_or_else(|| workspace.target_directory.join("plugins"), Path::to_owned);
    let finish = |package: &Package| {
        let path = out.join(format!("{}.wasm", package.name));
        let component = componentize(module_of(package, &artifacts)?)?;
        replace(&out, &path, &component).map_err(|cause| {
            Error::internal(format!("cannot write {}: {cause}", path.display()))
        })?;
        Ok(path)
    };
    let named = |package| finish(package).map_err(|error: Error| error.context(&package.name));
    plugins.into_iter().map(named).collect()
}

#[derive(Deserialize)]
struct Workspace {
    packages: Vec<Package>,
    /// What a plain `cargo build` in that folder builds.
    workspace_default_members: Vec<String>,
    target_directory: PathBuf,
}

impl Workspace {
    fn plugins(&self) -> impl Iterator<Item = &Package> {
        self.packages.iter().filter(|package| {
            self.workspace_default_members.contains(&package.id)
                && package.targets.iter().any(Target::is_plugin)
        })
    }
}

#[derive(Deserialize)]
struct Package {
    id: String,
    name: String,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
}

impl Target {
    fn is_plugin(&self) -> bool {
        self.kind.iter().any(|kind| kind == "cdylib")
    }
}

#[derive(Deserialize)]
struct Artifact {
    package_id: String,
    target: Target,
    filenames: Vec<PathBuf>,
}

/// Runs cargo in `dir`, so that the project's own configuration and toolchain apply, and returns
/// its output. Progress and diagnostics go straight to the user.
fn cargo(dir: &Path, args: &[&str]) -> Result<Vec<u8>> {
    let output =
        Command::new("cargo").args(args).current_dir(dir).stderr(Stdio::inherit()).output();
    let output = output.map_err(|cause| {
        Error::internal(format!("cannot run cargo: {cause}; install Rust from https://rustup.rs"))
    })?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(Error::invalid(format!("cargo could not build {}; see its messages", dir.display())))
}

/// Without the target, every dependency fails with an error about a missing `core`.
fn check_target(dir: &Path) -> Result<()> {
    let rustc = std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let args = ["--print", "target-libdir", "--target", TARGET];
    match Command::new(rustc).args(args).current_dir(dir).output() {
        Ok(output) if output.status.success() => {
            if Path::new(String::from_utf8_lossy(&output.stdout).trim_end()).is_dir() {
                return Ok(());
            }
            Err(Error::internal(format!(
                "this Rust toolchain lacks the {TARGET} target; run `rustup target add {TARGET}`, \
                 or with conda install `rust-std-{TARGET}`"
            )))
        }
        // Cargo may be set up with a compiler of its own, and complains well enough if not.
        _ => Ok(()),
    }
}

/// Picks the artifacts out of cargo's messages, among which macros may print anything.
fn artifacts(messages: &[u8]) -> Vec<Artifact> {
    let lines = messages.split(|byte| *byte == b'\n');
    lines.filter_map(|line| serde_json::from_slice(line).ok()).collect()
}

fn module_of<'a>(package: &Package, artifacts: &'a [Artifact]) -> Result<&'a PathBuf> {
    artifacts
        .iter()
        .filter(|artifact| artifact.package_id == package.id && artifact.target.is_plugin())
        .flat_map(|artifact| &artifact.filenames)
        .find(|file| file.extension().is_some_and(|extension| extension == "wasm"))
        .ok_or_else(|| Error::internal("cargo reported no WebAssembly module for it"))
}

fn componentize(module: &Path) -> Result<Vec<u8>> {
    let module = fs::read(module)
        .map_err(|cause| Error::internal(format!("cannot read {}: {cause}", module.display())))?;
    let described = wit_component::metadata::decode(&module);
    if described.is_ok_and(|(_, found)| found.resolve.worlds[found.world].exports.is_empty()) {
        return Err(Error::invalid(
            "it exports nothing; name its functions in `foreshore_plugin::functions!(...)`, \
             or use `policy!` or `metric!`",
        ));
    }
    let encoder = ComponentEncoder::default().validate(true).module(&module);
    encoder.and_then(|mut encoder| encoder.encode()).map_err(|cause| {
        Error::invalid(format!(
            "cannot make a component ({cause:#}); a plugin and its dependencies can use nothing \
             from JavaScript, WASI or the operating system"
        ))
    })
}

/// Renames the file into place, so that a deploy running meanwhile never reads half of it.
fn replace(dir: &Path, path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    fs::create_dir_all(dir)?;
    fs::write(&partial, bytes)?;
    fs::rename(&partial, path)
}

#[cfg(test)]
mod tests {
    use foreshore::ErrorKind;

    use super::*;

    fn refusal(dir: &Path) -> String {
        let error = build(dir, None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        error.to_string()
    }

    #[test]
    fn a_folder_that_is_no_plugin_is_told_what_it_lacks() {
        let dir = tempfile::tempdir().unwrap();
        assert!(refusal(dir.path()).contains("has no Cargo.toml"));

        let manifest = "package.name = 'plain'\nlib.path = 'lib.rs'\n[workspace]";
        fs::write(dir.path().join("Cargo.toml"), manifest).unwrap();
        assert!(refusal(dir.path()).contains("crate-type"));
    }

    #[test]
    fn a_module_without_functions_is_told_how_to_export_them() {
        let module = tempfile::NamedTempFile::new().unwrap();
        fs::write(&module, b"\0asm\x01\0\0\0").unwrap();
        assert!(componentize(module.path()).unwrap_err().message().contains("functions!"));
    }

    #[test]
    fn the_module_is_the_packages_own_and_not_a_dependencys() {
        let messages = br#"
            {"package_id":"dep","target":{"kind":["cdylib","rlib"]},"filenames":["dep.wasm"]}
            printed by a macro
            {"package_id":"own","target":{"kind":["custom-build"]},"filenames":["build"]}
            {"package_id":"own","target":{"kind":["rlib","cdylib"]},"filenames":["a.rlib","a.wasm"]}
            {"reason":"build-finished","success":true}"#;
        let package = Package { id: "own".into(), name: "a".into(), targets: Vec::new() };
        assert_eq!(module_of(&package, &artifacts(messages)).unwrap(), Path::new("a.wasm"));
    }
}
