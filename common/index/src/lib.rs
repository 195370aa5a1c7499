//! A node's vector indexes. They are derived from its commit log, off the write path.
//!
//! ```text
//! commit log --follow--> head --spill--> flat segments --build--> segments with graphs
//! ```
//!
//! Each index has a [`Worker`], which publishes immutable `State`s on the [`PublishedIndexes`]. A search takes
//! the shelf and then a view, and brings its own copy of the state up to that view. So it waits for
//! no one and sees every write. Without a state, it reads the namespace itself.

mod build;
mod files;
mod follow;
#[cfg(feature = "plugins")]
mod plugin;
mod search;
mod state;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use foreshore_model::catalog::Plugin;
use foreshore_model::{FieldIndex, Index, IndexStage, IndexStatus, Namespace, Result, VectorIndex};
use foreshore_state::{Catalog, Snapshot, View};
pub use foreshore_vector::Custom;
use foreshore_vector::Metric;
use parking_lot::{Mutex, RwLock};

#[cfg(feature = "plugins")]
pub use self::plugin::custom_metric;
pub use self::search::SearchRun;
use self::state::State;
pub use self::worker::Worker;

/// Makes a deployed metric ready to measure with. It may block, to compile it.
pub type LoadMetric<S> = Box<dyn Fn(&View<S>, &Plugin) -> Result<Arc<dyn Custom>> + Send + Sync>;

/// The state of each index. Of two for one index, the first is the one in service.
#[derive(Clone, Default)]
pub struct PublishedIndexes(Arc<Vec<Arc<State>>>);

pub struct Indexes<S> {
    dir: PathBuf,
    disk_reserve: u64,
    load_metric: LoadMetric<S>,
    /// Oldest first.
    workers: Mutex<Vec<Arc<Worker>>>,
    published: RwLock<PublishedIndexes>,
}

/// All that decides what an index holds and how it is linked.
struct Spec {
    ns: Namespace,
    index: VectorIndex,
    plugin: Option<Arc<Plugin>>,
    /// A hash of the rest.
    folder: String,
}

impl Spec {
    /// Fails if the catalog lacks its metric.
    fn new(catalog: &Catalog, ns: &Namespace, index: &VectorIndex) -> Result<Self> {
        let plugin = index.plugin().map(|name| catalog.plugin(name).cloned()).transpose()?;
        let version = plugin.as_ref().map(|plugin| (&plugin.hash, &plugin.settings.config));
        let identity = rmp_serde::to_vec_named(&(&ns.name, ns.incarnation, index, version));
        let folder = blake3::hash(&identity.expect("it is plain data")).to_hex()[..32].to_owned();
        Ok(Self { ns: ns.clone(), index: index.clone(), plugin, folder })
    }

    /// Whether it is for that index, under any version of its metric.
    fn serves(&self, ns: &Namespace, index: &VectorIndex) -> bool {
        (&self.ns.name, self.ns.incarnation, &self.index) == (&ns.name, ns.incarnation, index)
    }
}

/// The indexes of the namespaces that the view holds any of.
fn held<S: Snapshot>(view: &View<S>) -> impl Iterator<Item = (&Namespace, &VectorIndex)> {
    let is_held =
        |ns: &&Arc<Namespace>| view.held.as_ref().is_some_and(|held| held.touches(&ns.name));
    let namespaces = view.catalog().namespaces.values().filter(is_held);
    namespaces.flat_map(|ns| ns.vector_indexes.iter().map(move |index| (&**ns, index)))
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

    /// Take it before the view that it is to be used with, so that it is not ahead.
    pub fn published(&self) -> PublishedIndexes {
        self.published.read().clone()
    }

    fn metric(&self, view: &View<S>, spec: &Spec) -> Result<Metric> {
        Ok(match (&spec.plugin, &spec.index.metric) {
            (Some(plugin), _) => Metric::Custom((self.load_metric)(view, plugin)?),
            (None, foreshore_model::Metric::Cosine) => Metric::Cosine,
            (None, foreshore_model::Metric::Dot) => Metric::Dot,
            (None, _) => Metric::L2,
        })
    }

    /// Gives each index a worker, and removes those no longer wanted, files and all. An index whose
    /// metric has changed keeps its old worker until the new one has caught up.
    ///
    /// Returns the workers, and whether any is waiting to be replaced.
    pub fn arrange(&self, view: &View<S>) -> (Vec<Arc<Worker>>, bool) {
        let (before, mut after, mut is_replacing) =
            (self.workers.lock().clone(), Vec::new(), false);
        for spec in held(view).filter_map(|(ns, index)| Spec::new(view.catalog(), ns, index).ok()) {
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
        self.restock();
        for retired in before.iter().filter(|old| !after.iter().any(|new| Arc::ptr_eq(old, new))) {
            retired.cancel();
        }
        files::remove_all_but(&self.dir, |name| after.iter().any(|it| it.spec.folder == name));
        (after, is_replacing)
    }

    fn restock(&self) {
        let workers = self.workers.lock();
        *self.published.write() =
            PublishedIndexes(Arc::new(workers.iter().filter_map(|it| it.state()).collect()));
    }

    /// After rows have changed with no commit to say so.
    pub fn reread(&self) {
        self.workers.lock().iter().for_each(|worker| worker.reread());
    }

    pub fn statuses(&self, view: &View<S>) -> Vec<IndexStatus> {
        let workers = self.workers.lock().clone();
        let status = |(ns, index): (&Namespace, &VectorIndex)| {
            let mut status =
                IndexStatus::new(&ns.name, Index::Vector(index.clone()), IndexStage::Reading);
            let folder =
                Spec::new(view.catalog(), ns, index).map(|spec| spec.folder).unwrap_or_default();
            let mut generations = workers.iter().filter(|it| it.spec.serves(ns, index)).enumerate();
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
        let namespaces = view.catalog().namespaces.values();
        let namespaces =
            namespaces.filter(|ns| view.held.as_ref().is_some_and(|it| it.touches(&ns.name)));
        let of_fields =
            namespaces.flat_map(|ns| ns.field_indexes.iter().map(|it| of_field(ns, it)));
        let mut all = Vec::from_iter(held(view).map(status).chain(of_fields));
        all.sort_by(|a, b| a.ns.cmp(&b.ns));
        all
    }
}
