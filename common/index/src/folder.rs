//! An index's files: `N.points` for each segment, with `N.graph` or `N.postings`, and a manifest that
//! lists them.
//!
//! The manifest is replaced by a rename. Anything missing or damaged is rebuilt from the store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::units::format_size;
use foreshore_model::{Error, FilteredScopes, Position, Result, Rows, Scopes, msgpack};
use foreshore_storage::{free_bytes, fs};
use foreshore_vector::{Bitmap, Graph, Points, SectionWriter, Sections};
use serde::{Deserialize, Serialize};

use crate::state::{Segment, State};
use crate::text::Postings;

const MANIFEST: &str = "manifest";

/// The manifest's first section. Each segment's bitmap of deleted points follows as a section.
#[derive(Serialize, Deserialize)]
struct Manifest {
    position: Position,
    held: Scopes,
    #[serde(default, skip_serializing_if = "FilteredScopes::is_empty")]
    filtered: FilteredScopes,
    segments: Vec<SegmentEntry>,
    /// The keys of the head. Their contents are read from the store.
    head: Vec<Bytes>,
    unfit: u64,
}

#[derive(Serialize, Deserialize)]
struct SegmentEntry {
    number: u64,
    has_graph: bool,
    #[serde(rename = "must_shed")]
    must_rewrite: bool,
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

    pub fn postings(&self, segment: u64) -> PathBuf {
        self.path.join(format!("{segment}.postings"))
    }

    /// An index can be rebuilt, so it never takes the space reserved for the node's own data.
    pub fn check_free_space(&self, bytes: usize) -> Result<()> {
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

    /// Loads the intact segments into `state`, and returns the keys of the head. Returns `None` if
    /// anything is missing, in which case the namespace must be scanned.
    pub async fn load(&self, state: &mut State) -> Result<Option<Vec<Bytes>>> {
        fs::create_dir_all(&self.path).map_err(|cause| self.failed(cause))?;
        let path = self.path.join(MANIFEST);
        if !fs::exists(&path).map_err(|cause| self.failed(cause))? {
            return Ok(None);
        }
        let has_shape = |file: &Sections| file.try_get::<u8>(0).map(|_| true);
        let Some(file) = ok_or_warn(Sections::open(&path, has_shape).await) else {
            return Ok(None);
        };
        let manifest = msgpack::from_slice(file.get(0)).map_err(|cause| self.failed(cause));
        let Some(Manifest { position, held, filtered, segments, head, unfit }) =
            ok_or_warn(manifest)
        else {
            return Ok(None);
        };
        (state.position, state.held, state.unfit) =
            (position, Rows { whole: held, filtered }, unfit);
        for (section, &SegmentEntry { number, has_graph, must_rewrite }) in (1..).zip(&segments) {
            let Some(points) =
                ok_or_warn(Points::open(&self.points(number), state.spec.dim()).await)
            else {
                continue;
            };
            let postings = match state.spec.text() {
                Some(_) => Some(Postings::open(&self.postings(number), &points).await),
                None => None,
            };
            let Some(postings) = ok_or_warn(postings.transpose()) else { continue };
            // Without its graph it is a flat segment, and will be given one again.
            let graph = match has_graph {
                true => ok_or_warn(Graph::open(&self.graph(number), &points).await),
                false => None,
            };
            let deleted = file.try_get(section).map(|words| Bitmap(words.to_vec()));
            let Some(deleted) = deleted.filter(|deleted| deleted.fits(points.count())) else {
                continue;
            };
            let (live, points) = (points.count() - deleted.count(), Arc::new(points));
            let (graph, postings) = (graph.map(Arc::new), postings.map(Arc::new));
            let deleted = Arc::new(deleted);
            state.segments.push(Segment {
                number,
                points,
                graph,
                postings,
                deleted,
                live,
                must_rewrite,
            });
        }
        if state.segments.len() < segments.len() {
            // A lost segment's number may be used again, and this manifest would misdescribe it.
            self.remove_manifest();
            return Ok(None);
        }
        Ok(Some(head))
    }

    /// Writes the manifest, and removes the files of other segments than its own and `building`.
    pub fn save(&self, state: &State, building: Option<u64>) -> Result<()> {
        let listed = |it: &Segment| SegmentEntry {
            number: it.number,
            has_graph: it.graph.is_some(),
            must_rewrite: it.must_rewrite,
        };
        let manifest = Manifest {
            position: state.position,
            held: state.held.whole.clone(),
            filtered: state.held.filtered.clone(),
            segments: state.segments.iter().map(listed).collect(),
            head: state.head.keys().cloned().collect(),
            unfit: state.unfit,
        };
        let draft = self.path.join("manifest.new");
        fs::remove_file(&draft).ok();
        let mut out = SectionWriter::create(&draft)?;
        out.section(&msgpack::to_vec(&manifest).expect("it is plain data"))?;
        state.segments.iter().try_for_each(|segment| out.section(&segment.deleted.0))?;
        out.finish()?;
        fs::rename(draft, self.path.join(MANIFEST)).map_err(|cause| self.failed(cause))?;
        self.remove_unused_files(state, building);
        Ok(())
    }

    pub fn remove_unused_files(&self, state: &State, building: Option<u64>) {
        let wanted: Vec<_> = state.segments.iter().map(|it| it.number).chain(building).collect();
        let number = |name: &str| name.split_once('.')?.0.parse().ok();
        remove_all_but(&self.path, |name| {
            name == MANIFEST || number(name).is_some_and(|it| wanted.contains(&it))
        });
    }

    /// Makes the next start scan the namespace.
    pub fn remove_manifest(&self) {
        fs::remove_file(self.path.join(MANIFEST)).ok();
    }
}

fn ok_or_warn<T>(opened: Result<T>) -> Option<T> {
    opened.inspect_err(|damage| tracing::warn!("part of an index will be rebuilt: {damage}")).ok()
}
