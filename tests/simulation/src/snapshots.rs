//! A reader of snapshots who is so slow that the node takes its view back before each is read.

use std::sync::Arc;

use foreshore_model::{ErrorKind, Query, Scope, limits};
use foreshore_state::{PinnedQuery, Snapshot, View};
use tokio::sync::watch;

use crate::setting::NAMESPACES;
use crate::world::World;

pub async fn read_slowly<S: Snapshot>(world: &World, views: &watch::Receiver<Arc<View<S>>>) {
    loop {
        world.pause(50..300).await;
        let scope = Scope::new(world.rng.pick(&NAMESPACES), world.rng.pick(&["", "a/"]));
        let (view, query) = (views.borrow().clone(), Query::scope(scope.clone()));
        let reader = view.reader(view.replica.time);
        let Some(Ok(expected)) = view.holds_all(&scope).then(|| reader.page(&query, || false))
        else {
            continue;
        };
        let mut pinned = PinnedQuery::new(&view, &reader, query).unwrap();
        drop(view);
        pinned.lease().elapse(limits::VIEW_IDLE);
        world.pause(10..1000).await;
        let newest = views.borrow().clone();
        match pinned.next_page(&newest, || false) {
            Ok(page) => {
                assert_eq!(page.as_ref(), Some(&expected), "G2: a snapshot of {scope} has changed");
                if newest.position() != expected.position {
                    world.note("snapshot rewound", scope);
                }
            }
            Err(end) => {
                assert_ne!(end.kind(), ErrorKind::Internal, "{end}");
                world.note("snapshot too old", end);
            }
        }
    }
}
