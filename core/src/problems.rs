//! All that needs an operator, as one line of a core's status.

use foreshore_server::Node;

use crate::node::CoreNode;

const NOT_ACTIVATED: &str = "this cluster was restored, so its sinks, delayed tasks and scheduled \
                             backups are held; if it is the real one, run `cluster activate`";

impl CoreNode {
    pub fn problem(&self) -> Option<String> {
        let others = [
            self.view().catalog().cluster.awaits_activation.then(|| NOT_ACTIVATED.into()),
            self.backups.problem(),
            crate::sinks::problem(self),
            crate::delayed::problem(self),
            self.sightings.rejected_writes(),
        ];
        let mut problems = self.node_problems();
        problems.extend(others.into_iter().flatten());
        (!problems.is_empty()).then(|| problems.join("; "))
    }
}
