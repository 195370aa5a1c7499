//! What takes the space in a node's folder.

use std::path::Path;

use foreshore_model::Role;
use foreshore_model::cluster::DiskUse;
use foreshore_state::{Table, keys};
use foreshore_storage::free_bytes;
use foreshore_storage::fs::{self, MetadataExt};

use crate::Node;

/// Blocks.
pub(crate) fn usage(node: &impl Node) -> DiskUse {
    let mut usage = DiskUse { free: free_bytes(node.dir()), ..DiskUse::default() };
    let is_core = node.member().role == Role::Core;
    for entry in fs::read_dir(node.dir()).into_iter().flatten().flatten() {
        let part = part_of(&entry.file_name().to_string_lossy(), is_core);
        *usage.parts.entry(part.into()).or_default() += bytes_under(&entry.path());
    }
    if is_core {
        for ns in node.view().catalog().namespaces.values() {
            let tables = Table::SCOPED.into_iter().chain([Table::Field]);
            let rows = Vec::from_iter(tables.map(|table| keys::scope(table, ns, "")));
            usage.namespaces.insert(ns.name.clone(), node.approximate_bytes(&rows).unwrap_or(0));
        }
    }
    usage
}

fn part_of(name: &str, is_core: bool) -> &'static str {
    match name {
        "log" if is_core => "commit log",
        "log" | "outcomes.redb" => "commit log and outbox",
        "checkpoints" => "snapshots in transit",
        "indexes" => "indexes",
        "compiled" => "compiled plugins",
        _ if name.starts_with("state") => "data",
        _ => "other",
    }
}

/// Files come and go meanwhile, and one that has gone takes nothing.
fn bytes_under(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(folder) if folder.is_dir() => fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|it| bytes_under(&it.path()))
            .sum(),
        file => file.map_or(0, |file| file.blocks() * 512),
    }
}
