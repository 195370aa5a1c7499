//! Finding the way through a repository to one commit. After a restore it holds several histories,
//! so the way is found backwards: each commit has only one past.

use std::collections::HashMap;

use foreshore_model::{Epoch, Error, Position, Result, Timestamp};

use super::manifest::Backup;
use super::repository::{Contents, Repository};
use super::segment::Segment;

/// The last commit to restore.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Until {
    #[default]
    Latest,
    /// The last that was made at or before this time.
    Time(Timestamp),
    Position(Position),
}

/// A segment, of which the commits up to `through` are wanted.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    pub segment: &'a Segment,
    pub through: Position,
}

impl Step<'_> {
    pub fn holds(&self, commit: Position) -> bool {
        self.segment.holds(commit) && commit.seq <= self.through.seq
    }
}

#[derive(Debug)]
pub struct Route<'a> {
    /// None if the log is replayed from the very first commit.
    pub base: Option<&'a Backup>,
    pub steps: Vec<Step<'a>>,
}

pub struct History<'a> {
    /// By their last commit.
    epochs: HashMap<Epoch, Vec<&'a Segment>>,
}

impl<'a> History<'a> {
    pub fn of(log: &'a [Segment]) -> Self {
        let mut epochs = HashMap::<_, Vec<_>>::new();
        log.iter().for_each(|it| epochs.entry(it.through.epoch).or_default().push(it));
        epochs.values_mut().for_each(|all| all.sort_by_key(|it| it.through.seq));
        Self { epochs }
    }

    /// Segments may overlap, since several writers may have archived the same commits.
    pub fn holding(&self, commit: Position) -> Option<&'a Segment> {
        let all = self.epochs.get(&commit.epoch)?;
        let first = all.partition_point(|it| it.through.seq < commit.seq);
        all[first..].iter().copied().find(|it| it.holds(commit))
    }

    /// The log that leads up to `through`, newest first, for as long as it has no gap.
    pub fn back_from(&self, through: Position) -> impl Iterator<Item = Step<'a>> {
        let step = move |through| self.holding(through).map(|segment| Step { segment, through });
        std::iter::successors(step(through), move |last| step(last.segment.after))
    }

    /// The shortest way to `target` from one of `bases`, or if allowed, from the very beginning.
    pub fn route(
        &self,
        target: Position,
        bases: &[&'a Backup],
        from_origin: bool,
    ) -> Option<Route<'a>> {
        let newest = |fits: &dyn Fn(Position) -> bool| {
            bases
                .iter()
                .copied()
                .filter(|it| fits(it.position))
                .max_by_key(|it| (it.position.seq, it.taken))
        };
        let mut base = newest(&|at| at == target);
        let (mut steps, mut back) = (Vec::<Step>::new(), self.back_from(target));
        while base.is_none() {
            let Some(step) = back.next() else {
                let is_whole = steps.last().is_some_and(|it| it.segment.after == Position::ORIGIN);
                (from_origin && is_whole).then_some(())?;
                break;
            };
            base = newest(&|at| step.holds(at) || at == step.segment.after);
            steps.push(step);
        }
        steps.reverse();
        Some(Route { base, steps })
    }
}

impl Repository {
    /// The last commit of `route`, and its time.
    pub(super) async fn end_of(&self, route: &Route<'_>) -> Result<(Position, Timestamp)> {
        let end = match route.steps.last() {
            None => route.base.map(|base| (base.position, base.time)),
            Some(step) => (self.segment(step.segment).await?.commits.iter())
                .map(|commit| (commit.position, commit.time))
                .find(|(position, _)| *position == step.through),
        };
        end.ok_or_else(|| Error::internal("the log lacks a commit that its names promise"))
    }

    pub(super) async fn find(&self, contents: &Contents, until: Until) -> Result<Position> {
        let (newest_time, newest) =
            contents.newest().ok_or_else(|| self.holds_no_backup(contents))?;
        let time = match until {
            Until::Time(time) if time < newest_time => time,
            Until::Latest | Until::Time(_) => return Ok(newest),
            Until::Position(position) => {
                let absent = format!(
                    "{} does not hold position {position}; its newest is {newest}",
                    self.url
                );
                return contents
                    .holds(position)
                    .then_some(position)
                    .ok_or(Error::not_found(absent));
            }
        };

        if let Some(segment) =
            contents.log.iter().rfind(|it| it.first_time <= time && time < it.last_time)
        {
            let commits = self.segment(segment).await?.commits;
            return Ok(commits[commits.partition_point(|it| it.time <= time) - 1].position);
        }
        let mut before = contents.clone();
        before.backups.retain(|it| it.time <= time);
        before.log.retain(|it| it.last_time <= time);
        let Some((last_time, last)) = before.newest() else {
            return Err(Error::not_found(format!(
                "{} holds nothing from as early as {time}",
                self.url
            )));
        };
        if last_time == time || contents.log.iter().any(|it| it.continues(last)) {
            return Ok(last);
        }
        Err(Error::not_found(format!(
            "{} lacks the log around {time}; the last commit that it has before then is {last}, of \
             {last_time}, and `--until {last}` restores that",
            self.url
        )))
    }
}
