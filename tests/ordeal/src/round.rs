//! One round: new namespaces, clients at work through the faults, healing, and the checks.

use std::time::Instant;

use foreshore::admin::NewNamespace;
use foreshore::{Db, Event, Mode, Position, Query, ReadLevel, Result, Scope, Start, Watch};
use foreshore_tests::eventually;
use futures::TryStreamExt;

use crate::checks::{self, Checker};
use crate::faults;
use crate::record::{Commit, Journal, SeenPosition, Shown, Space};
use crate::schedule::Episode;
use crate::site::{Node, Route, Site};
use crate::workload::{Workload, trace_of};

#[derive(Clone, Copy)]
pub struct Round {
    pub seed: u64,
    pub number: u64,
}

impl Round {
    pub fn ns(self, space: Space) -> String {
        format!("{space:?}{}", self.number).to_lowercase()
    }

    pub fn scope(self, space: Space) -> Scope {
        self.ns(space).parse().expect("a namespace is a scope")
    }

    pub async fn play(
        self,
        site: &mut Site,
        episodes: &[Episode],
        journal: &Journal,
        checker: Option<&Checker>,
    ) -> Result<(), String> {
        let admin = site.cores.admin.clone();
        let start = self.create_namespaces(&admin).await.map_err(doing("creating namespaces"))?;
        let workload = Workload::start(site, self, journal).await;
        let began = Instant::now();
        for episode in episodes {
            faults::inflict(site, episode, journal).await?;
        }
        journal.records().under_faults = began.elapsed();
        Node::all().try_for_each(|node| site.check_health(node))?;

        let watchers = workload.finish().await?;
        for edge in Node::EDGES {
            let db = site.connect(Route::Beside(edge)).await;
            self.drain(&db, journal).await.map_err(doing(format!("draining {}", edge.name())))?;
        }
        let end = admin.sync().await.map_err(doing("asking for the last position"))?;
        watchers.finish(end).await?;
        for node in Node::all() {
            let db = site.connect(Route::Beside(node)).await;
            self.inspect(node, &db, end, journal).await.map_err(doing(node.name()))?;
            site.check_health(node)?;
        }
        // Last, so that it covers every position that anyone has seen.
        self.read_log(&admin, start, journal).await.map_err(doing("reading the log"))?;

        checks::against_the_log(&journal.records())?;
        if let Some(checker) = checker {
            let mut records = journal.records();
            records.histories_checked =
                checker.check(&records, &site.cores.cluster.path("history.jsonl"))?;
        }
        for space in Space::ALL {
            admin.drop_namespace(&self.ns(space)).await.map_err(doing("dropping namespaces"))?;
        }
        Ok(())
    }

    async fn create_namespaces(self, admin: &Db) -> Result<Position> {
        let mut position = Position::ORIGIN;
        for space in Space::ALL {
            let mode = if space == Space::Notes { Mode::Timestamp } else { Mode::Serial };
            position = admin.create_namespace(NewNamespace::new(self.ns(space)).mode(mode)).await?;
        }
        Ok(position)
    }

    /// Waits for an edge's outbox to be decided, and takes its rejected list.
    async fn drain(self, edge: &Db, journal: &Journal) -> Result<()> {
        edge.sync().await?;
        for entry in edge.rejected().try_collect::<Vec<_>>().await? {
            let (ns, id) = trace_of(&entry);
            let space = Space::ALL.into_iter().find(|space| self.ns(*space) == ns);
            journal.records().rejected.extend(space.map(|space| (space, id)));
        }
        edge.discard_rejected(None).await.map(drop)
    }

    /// Records all that a node holds itself, once it has reached `end`.
    async fn inspect(self, node: Node, db: &Db, end: Position, journal: &Journal) -> Result<()> {
        let handle = format!("{} at the end", node.name());
        eventually(&format!("{} has caught up", node.name()), async || {
            let status = db.status().await.ok()?;
            (status.position?.seq >= end.seq && status.pending == 0).then_some(())
        })
        .await;
        let local = db.with_read_level(ReadLevel::Local);
        for space in Space::ALL {
            let page = eventually("a namespace is read in one page", async || {
                local
                    .page(Query::scope(self.scope(space)))
                    .await
                    .ok()
                    .filter(|it| it.next.is_none())
            })
            .await;
            let (position, shown) = (page.position, Shown::items(space, None, &page.items));
            journal.records().sightings.push(SeenPosition {
                handle: handle.clone(),
                position,
                shown,
            });
        }
        if Node::EDGES.contains(&node) {
            let found = db.verify(false).await?;
            if !found.matches() {
                journal.records().complaints.push(format!("{handle} differs: {found:?}"));
            }
        }
        Ok(())
    }

    async fn read_log(self, admin: &Db, start: Position, journal: &Journal) -> Result<()> {
        // A watch that starts after a position takes its freshness from what the handle has seen.
        admin.sync().await?;
        for space in Space::ALL {
            let watch = Watch::new(self.scope(space)).start(Start::After(start)).finite();
            let events: Vec<_> = admin.watch(watch).await?.try_collect().await?;
            let commit =
                |event| if let Event::Commit(it) = event { Some(Commit::from(it)) } else { None };
            journal.records().log.insert(space, events.into_iter().filter_map(commit).collect());
        }
        Ok(())
    }
}

fn doing(what: impl std::fmt::Display) -> impl FnOnce(foreshore::Error) -> String {
    move |error| format!("with no fault in force, {what}: {error}")
}
