//! An index's folder: `N.points` and `N.graph` for each segment, and a manifest that lists them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::units::format_size;
use foreshore_model::{Error, Position, Result, Scopes};
use foreshore_vector::{Bits, Graph, Points, SectionWriter, Sections};
use serde::{Deserialize, Serialize};

use super::state::{Segment, State};
use foreshore_storage::free_bytes;

const MANIFEST: &str = "manifest";

/// The manifest's first section. Each segment's dead points follow, a section each.
#[derive(Serialize, Deserialize)]
struct Manifest {
    position: Position,
    held: Scopes,
    segments: Vec<Listed>,
    /// Their vectors are in the store.
    head: Vec<Bytes>,
    unfit: u64,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    number: u64,
    has_graph: bool,
    must_shed: bool,
}

pub(super) struct Folder {
    pub path: PathBuf,
    pub disk_reserve: u64,
}

/// Whatever cannot be removed now is tried again at the next start.
pub(super) fn remove_all_but(dir: &Path, is_wanted: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if !is_wanted(&entry.file_name().to_string_lossy()) {
            fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path())).ok();
        }
    }
}

impl Folder {
    pub fn points(&self, segment: u64) -> PathBuf {
        self.path.join(format!("{segment}.points"))
    }

    pub fn graph(&self, segment: u64) -> PathBuf {
        self.path.join(format!("{segment}.graph"))
    }

    /// An index can be made again, so it never takes the room that the node's own data needs.
    pub fn check_room(&self, bytes: usize) -> Result<()> {
        let needed = self.disk_reserve.saturating_add(bytes as u64);
        match free_bytes(&self.path).filter(|free| *free < needed) {
            None => Ok(()),
            Some(free) => Err(self.failed(format_args!(
                "the disk has {} free, and the index needs {} with the reserve",
                format_size(free),
                format_size(needed)
            ))),
        }
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::internal(format!("{}: {cause}", self.path.display()))
    }

    /// Puts into `state` what the folder has that is sound. Returns the keys of the head, unless
    /// something is missing, so that the namespace must be gone through.
    pub fn load(&self, state: &mut State) -> Result<Option<Vec<Bytes>>> {
        fs::create_dir_all(&self.path).map_err(|cause| self.failed(cause))?;
        let path = self.path.join(MANIFEST);
        if !path.try_exists().map_err(|cause| self.failed(cause))? {
            return Ok(None);
        }
        let has_shape = |file: &Sections| file.try_get::<u8>(0).map(|_| true);
        let Some(file) = sound(Sections::open(&path, has_shape)) else { return Ok(None) };
        let manifest = rmp_serde::from_slice(file.get(0)).map_err(|cause| self.failed(cause));
        let Some(Manifest { position, held, segments, head, unfit }) = sound(manifest) else {
            return Ok(None);
        };
        (state.position, state.held, state.unfit) = (position, Arc::new(held), unfit);
        for (section, &Listed { number, has_graph, must_shed }) in (1..).zip(&segments) {
            let dim = state.spec.index.dim as usize;
            let Some(points) = sound(Points::open(&self.points(number), dim)) else { continue };
            // Without its graph it is a flat segment, and will be given one again.
            let graph =
                has_graph.then(|| sound(Graph::open(&self.graph(number), &points))).flatten();
            let dead = file.try_get(section).map(|words| Bits(words.to_vec()));
            let Some(dead) = dead.filter(|dead| dead.are_of(points.count())) else { continue };
            let (live, points) = (points.count() - dead.count(), Arc::new(points));
            state.segments.push(Segment {
                number,
                points,
                graph: graph.map(Arc::new),
                dead: Arc::new(dead),
                live,
                must_shed,
            });
        }
        if state.segments.len() < segments.len() {
            // A lost segment's number may be used again, and this manifest would misdescribe it.
            self.distrust();
            return Ok(None);
        }
        Ok(Some(head))
    }

    /// Writes the manifest, and removes the files of other segments than its own and `building`.
    pub fn save(&self, state: &State, building: Option<u64>) -> Result<()> {
        let listed = |it: &Segment| Listed {
            number: it.number,
            has_graph: it.graph.is_some(),
            must_shed: it.must_shed,
        };
        let manifest = Manifest {
            position: state.position,
            held: Scopes::clone(&state.held),
            segments: state.segments.iter().map(listed).collect(),
            head: state.head.keys().cloned().collect(),
            unfit: state.unfit,
        };
        let draft = self.path.join("manifest.new");
        fs::remove_file(&draft).ok();
        let mut out = SectionWriter::create(&draft)?;
        out.section(&rmp_serde::to_vec_named(&manifest).expect("it is plain data"))?;
        state.segments.iter().try_for_each(|segment| out.section(&segment.dead.0))?;
        out.finish()?;
        fs::rename(draft, self.path.join(MANIFEST)).map_err(|cause| self.failed(cause))?;
        self.tidy(state, building);
        Ok(())
    }

    pub fn tidy(&self, state: &State, building: Option<u64>) {
        let wanted: Vec<_> = state.segments.iter().map(|it| it.number).chain(building).collect();
        let number = |name: &str| name.split_once('.')?.0.parse().ok();
        remove_all_but(&self.path, |name| {
            name == MANIFEST || number(name).is_some_and(|it| wanted.contains(&it))
        });
    }

    /// So that the next start goes through the namespace.
    pub fn distrust(&self) {
        fs::remove_file(self.path.join(MANIFEST)).ok();
    }
}

fn sound<T>(opened: Result<T>) -> Option<T> {
    opened
        .inspect_err(|damage| tracing::warn!("part of an index will be made again: {damage}"))
        .ok()
}
