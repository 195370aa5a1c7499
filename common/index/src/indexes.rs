//! The set of a node's indexes: one worker for each index in the catalog, and their latest states.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use foreshore_model::catalog::Plugin;
use foreshore_model::{FieldIndex, Index, IndexStage, IndexStatus, Namespace, Result, sort_by};
use foreshore_state::{Snapshot, View};
use foreshore_vector::{Custom, Metric};
use parking_lot::{Mutex, RwLock};

use crate::folder::remove_all_but;
use crate::state::{Spec, State};
use crate::text::HAS_TEXT;
use crate::worker::Worker;

/// Loads a metric plugin. It may block to compile it.
pub type LoadMetric<S> = Box<dyn Fn(&View<S>, &Plugin) -> Result<Arc<dyn Custom>> + Send + Sync>;

/// A snapshot of every index's state. If an index has two, searches use the first.
#[derive(Clone, Default)]
pub struct PublishedIndexes(pub(super) Arc<Vec<Arc<State>>>);

impl PublishedIndexes {
    pub(super) fn find(&self, ns: &Namespace, index: &Index) -> Option<&Arc<State>> {
        self.0.iter().find(|state| state.spec.serves(ns, index))
    }
}

pub struct Indexes<S> {
    dir: PathBuf,
    disk_reserve: u64,
    load_metric: LoadMetric<S>,
    /// Oldest first.
    workers: Mutex<Vec<Arc<Worker>>>,
    published: RwLock<PublishedIndexes>,
}

/// The namespaces of which the view holds any part.
fn held<S: Snapshot>(view: &View<S>) -> impl Iterator<Item = &Namespace> {
    let namespaces = view.catalog().namespaces.values().map(|ns| &**ns);
    let held = view.held_rows();
    namespaces.filter(move |ns| held.touches(&ns.name))
}

/// The indexes that the node builds for itself.
fn local_indexes<S: Snapshot>(view: &View<S>) -> impl Iterator<Item = (&Namespace, Index)> {
    held(view).flat_map(|ns| {
        let of_vectors = ns.vector_indexes.iter().cloned().map(Index::Vector);
        let of_text = ns.text_indexes.iter().filter(|_| HAS_TEXT).cloned().map(Index::Text);
        of_vectors.chain(of_text).map(move |index| (ns, index))
    })
}

impl<S: Snapshot> Indexes<S> {
    pub fn new(data_dir: &Path, disk_reserve: u64, load_metric: LoadMetric<S>) -> Arc<Self> {
        let (workers, published) = Default::default();
        Arc::new(Self {
            dir: data_dir.join("indexes"),
            disk_reserve,
            load_metric,
            workers,
            published,
        })
    }

    /// Call this before taking the view to search, so that no state is ahead of that view.
    pub fn published(&self) -> PublishedIndexes {
        self.published.read().clone()
    }

    /// A text index never uses the one that it is given.
    pub(super) fn metric(&self, view: &View<S>, spec: &Spec) -> Result<Metric> {
        Ok(match (&spec.plugin, spec.vectors().map(|index| &index.metric)) {
            (Some(plugin), _) => Metric::Custom((self.load_metric)(view, plugin)?),
            (None, Some(foreshore_model::Metric::Cosine)) => Metric::Cosine,
            (None, Some(foreshore_model::Metric::Dot)) => Metric::Dot,
            (None, _) => Metric::L2,
        })
    }

    /// Gives each index a worker, and removes those no longer wanted, files and all. An index whose
    /// metric has changed keeps its old worker until the new one has caught up.
    ///
    /// Returns the workers, and whether any is waiting to be replaced.
    pub fn reconcile(&self, view: &View<S>) -> (Vec<Arc<Worker>>, bool) {
        let (before, mut after, mut is_replacing) =
            (self.workers.lock().clone(), Vec::new(), false);
        let spec = |(ns, index)| Spec::new(view.catalog(), ns, index).ok();
        for spec in local_indexes(view).filter_map(spec) {
            let serving = before.iter().find(|it| it.spec.serves(&spec.ns, &spec.index));
            let current = before.iter().find(|it| it.spec.folder == spec.folder).cloned();
            let current =
                current.unwrap_or_else(|| Worker::new(&self.dir, self.disk_reserve, spec));
            let outgoing =
                serving.filter(|old| !Arc::ptr_eq(old, &current) && old.state().is_some());
            let outgoing = outgoing.filter(|_| !current.has_been_ready());
            is_replacing |= outgoing.is_some();
            after.extend(outgoing.cloned().into_iter().chain([current]));
        }
        *self.workers.lock() = after.clone();
        self.republish();
        for retired in before.iter().filter(|old| !after.iter().any(|new| Arc::ptr_eq(old, new))) {
            retired.cancel();
        }
        remove_all_but(&self.dir, |name| after.iter().any(|it| it.spec.folder == name));
        (after, is_replacing)
    }

    fn republish(&self) {
        let workers = self.workers.lock();
        *self.published.write() =
            PublishedIndexes(Arc::new(workers.iter().filter_map(|it| it.state()).collect()));
    }

    /// Rescans every index. Needed after rows change without a commit, as in a repair.
    pub fn reread(&self) {
        self.workers.lock().iter().for_each(|worker| worker.reread());
    }

    pub fn statuses(&self, view: &View<S>) -> Vec<IndexStatus> {
        let workers = self.workers.lock().clone();
        let status = |(ns, index): (&Namespace, Index)| {
            let mut status = IndexStatus::new(&ns.name, index.clone(), IndexStage::Reading);
            let folder = Spec::new(view.catalog(), ns, index.clone())
                .map(|spec| spec.folder)
                .unwrap_or_default();
            let mut generations =
                workers.iter().filter(|it| it.spec.serves(ns, &index)).enumerate();
            if let Some((earlier, worker)) = generations.find(|(_, it)| it.spec.folder == folder) {
                worker.describe(view, &mut status);
                if earlier > 0 && status.stage == IndexStage::Ready {
                    status.stage = IndexStage::Building;
                }
            }
            status
        };
        let of_field = |ns: &Namespace, index: &FieldIndex| {
            let stage = if index.is_ready() { IndexStage::Ready } else { IndexStage::Building };
            IndexStatus::new(&ns.name, Index::Field(index.clone()), stage)
        };
        let of_fields =
            held(view).flat_map(|ns| ns.field_indexes.iter().map(|it| of_field(ns, it)));
        let mut all = Vec::from_iter(local_indexes(view).map(status).chain(of_fields));
        sort_by(&mut all, |a, b| a.ns.cmp(&b.ns));
        all
    }
}

/// What the node's indexing tasks call. Each publishes the state that it leaves. They are made of
/// [steps](foreshore_model::steps), and natively they block.
impl Worker {
    /// Brings the index up to `view`. It takes long if it has to scan the namespace.
    pub async fn follow<S: Snapshot>(&self, indexes: &Indexes<S>, view: &View<S>) -> Result<()> {
        let outcome = self.catch_up(view, || indexes.metric(view, &self.spec)).await;
        indexes.republish();
        outcome
    }

    /// Makes one merge. It takes minutes if it is large, while searches and writes continue.
    pub async fn build<S: Snapshot>(&self, indexes: &Indexes<S>, threads: usize) -> Result<()> {
        let outcome = self.merge_next(threads).await;
        indexes.republish();
        outcome
    }
}
