//! A metric at work on one search or one build.

use foreshore_model::{Error, Result};
use wasmtime::ensure;

use crate::Component;
use crate::component::explain;
use crate::instance::Instance;
use crate::ticker::Ticking;

/// How many components go into the plugin at once, unless one vector has more. They stay in cache,
/// and leave its memory small.
const BATCH_COMPONENTS: usize = 16 << 10;

/// One instance of a metric, for any number of calls from one thread at a time.
///
/// Each batch is held to the time limit by itself. In the plugin's usage, the whole is one call.
pub struct Measurer {
    component: Component,
    /// Taken only when this is dropped.
    instance: Option<Instance>,
    /// The cause of the first failure, after which every call fails.
    failure: Option<String>,
    _ticking: Ticking,
}

impl Measurer {
    pub(crate) fn new(component: Component, instance: Instance, ticking: Ticking) -> Self {
        Self { component, instance: Some(instance), failure: None, _ticking: ticking }
    }

    /// Replaces `out` with the distance from `query` to each of the vectors that lie end to end in
    /// `points`. None is NaN.
    pub fn distances(&mut self, query: &[f32], points: &[f32], out: &mut Vec<f32>) -> Result<()> {
        if query.is_empty() || !points.len().is_multiple_of(query.len()) {
            return Err(Error::invalid("the points are not vectors of the query's length"));
        }
        let instance = self.instance.as_mut().expect("it has not been dropped");
        out.clear();
        let batch = BATCH_COMPONENTS.next_multiple_of(query.len());
        let mut measure = |points: &[f32]| {
            let returned = instance.run_again(self.component.exports(), |metric, store| {
                metric.distances(store, query, points)
            });
            let distances = returned?.map_err(wasmtime::Error::msg)?;
            let (got, wanted) = (distances.len(), points.len() / query.len());
            ensure!(got == wanted, "returned {got} distances for {wanted} vectors");
            ensure!(!distances.iter().any(|it| it.is_nan()), "returned NaN as a distance");
            out.extend(distances);
            Ok(())
        };
        if self.failure.is_none()
            && let Err(stop) = points.chunks(batch).try_for_each(&mut measure)
        {
            self.failure = Some(explain(&stop));
        }
        let Some(cause) = &self.failure else { return Ok(()) };
        Err(Error::plugin(format!("metric {:?}: {cause}", instance.session().invocation.plugin)))
    }
}

impl Drop for Measurer {
    fn drop(&mut self) {
        if let Some(mut instance) = self.instance.take() {
            instance.session().end::<()>(self.failure.take());
            self.component.give_back(instance);
        }
    }
}
