//! Builds `tests/bench/embedder` with more and more of Foreshore, and weighs it.

use std::fs;
use std::path::Path;
use std::process::Command;

use foreshore::Role;
use foreshore_tests::{Cluster, binary, grant};

use crate::child::Child;
use crate::items::{Items, VALUE_BYTES};
use crate::report::{Bench, Figure, Target, Unit};

/// A feature of the program, the role that it enrols in, and the figure's label and target.
type Case = (&'static str, Role, &'static str, Option<Target>);

pub async fn run(bench: &Bench) {
    let client = ("client", Role::Client, "a client alone adds", None);
    let edge = ("edge", Role::Edge, "an embedded edge adds", Some(Target::AtMost(12e6)));
    weigh(bench, [client, edge]).await;
}

pub mod binary_size_plugins {
    use super::*;

    pub async fn run(bench: &Bench) {
        weigh(bench, [("plugins", Role::Edge, "an embedded edge with plugins adds", None)]).await;
    }
}

async fn weigh(bench: &Bench, cases: impl IntoIterator<Item = Case>) {
    if bench.scale(false, true) {
        return bench.note("Left out of a quick run, since it takes several release builds.");
    }
    bench.note("Cargo's default release profile, stripped, beyond a program that only prints.");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("embedder");
    // So that it has the versions that the workspace has.
    fs::copy(source.join("../../../Cargo.lock"), source.join("Cargo.lock")).expect("it is copied");
    let target = binary().with_file_name("embedder-target");
    let program = target.join("release/embedder");
    let build = async |features: &str| {
        let mut cargo = Command::new("cargo");
        cargo.args(["build", "--quiet", "--release", "--features", features, "--target-dir"]);
        Child::start(cargo.arg(&target).current_dir(&source)).finish().await;
        fs::metadata(&program).expect("it is built").len() as f64
    };

    let (bare, cluster) = (build("").await, Cluster::start().await);
    let items = Items::loaded(&cluster.admin, 1).await;
    for (feature, role, label, target) in cases {
        let size = build(feature).await;
        // It must work, or the linker may have dropped what was to be weighed.
        let ticket = cluster.ticket(feature, role, grant("*", "*")).await;
        let mut command = Command::new(&program);
        command.arg(cluster.path(feature)).args([&ticket, items.ns, &items.id(0)]);
        assert_eq!(Child::start(&mut command).finish().await.trim(), VALUE_BYTES.to_string());
        bench.show(Figure::new(label, size - bare, Unit::Bytes).target(target));
    }
}
