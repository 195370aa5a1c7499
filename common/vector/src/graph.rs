//! An immutable HNSW (hierarchical navigable small world) graph, stored as flat arrays.
//!
//! In the bottom layer, every point links to up to [`DEGREE`] near neighbours. Each layer above
//! holds a random fraction of the one below, so its links span longer distances. A search starts at
//! the entry point in the top layer, moves greedily towards the query in each upper layer, and ends
//! with a beam search of the bottom one: it keeps the best points seen so far and follows their
//! links until none improves. A wider beam is slower, and misses fewer of the true neighbours.
//!
//! Every point is reachable from the entry point in the bottom layer. [`Graph::open`] checks that
//! every link is in range, so a search can index without failing.

use std::path::Path;

use foreshore_model::{Result, prefetch};

use crate::codes::Codes;
use crate::metric::{from_sortable, sortable};
use crate::points::{Bitmap, Points};
use crate::sections::{SectionWriter, Sections};

pub(crate) const UPPER_DEGREE: usize = 16;
pub(crate) const DEGREE: usize = 2 * UPPER_DEGREE;
/// Fills the slots after a point's last link.
pub(crate) const NO_LINK: u32 = u32::MAX;

const CENTRE: usize = 0;
const TERMS: usize = 1;
const CODES: usize = 2;
const ENTRY: usize = 3;
const BOTTOM: usize = 4;
/// From here on, the members and then the links of each upper layer, the highest first.
const UPPER: usize = 5;

/// One of the sparse layers that lead a search to the right part of the bottom one.
#[derive(Default)]
pub(crate) struct Layer {
    /// Ascending.
    pub members: Vec<u32>,
    pub links: Vec<[u32; UPPER_DEGREE]>,
}

/// A point and its score, packed so that they sort by score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Scored(u64);

impl Scored {
    #[inline]
    pub fn new(score: f32, point: u32) -> Self {
        Self(u64::from(sortable(score)) << 32 | u64::from(point))
    }

    pub fn score(self) -> f32 {
        from_sortable((self.0 >> 32) as u32)
    }

    #[inline]
    pub fn point(self) -> u32 {
        self.0 as u32
    }
}

/// Replaces its second argument with the score of each point in its first.
pub(crate) trait Scorer: FnMut(&[u32], &mut Vec<f32>) -> Result<()> {}
impl<F: FnMut(&[u32], &mut Vec<f32>) -> Result<()>> Scorer for F {}

pub(crate) fn linked(slots: &[u32]) -> impl Iterator<Item = u32> {
    slots.iter().copied().take_while(|link| *link != NO_LINK)
}

fn codes_in(file: &Sections) -> Option<Codes<'_>> {
    Some(Codes {
        centre: file.try_get(CENTRE)?.into(),
        terms: file.try_get(TERMS)?.into(),
        codes: file.try_get(CODES)?.into(),
    })
}

pub struct Graph(Sections);

impl Graph {
    /// Every point can be reached from `entry` in `bottom`. `upper` starts with the highest layer.
    pub(crate) fn write(
        path: &Path,
        codes: Option<&Codes>,
        entry: u32,
        bottom: &[[u32; DEGREE]],
        upper: &[Layer],
    ) -> Result<Self> {
        let mut out = SectionWriter::create(path)?;
        out.section(codes.map_or(&[][..], |codes| &codes.centre))?;
        out.section(codes.map_or(&[][..], |codes| &codes.terms))?;
        out.section(codes.map_or(&[][..], |codes| &codes.codes))?;
        out.section(&[entry])?;
        out.section(bottom)?;
        for layer in upper {
            out.section(&layer.members)?;
            out.section(&layer.links)?;
        }
        out.finish().map(Self)
    }

    /// Refuses a graph that is not over `points`.
    pub async fn open(path: &Path, points: &Points) -> Result<Self> {
        let count = points.count();
        let links_are_valid =
            |links: &[u32]| links.iter().all(|link| *link < count || *link == NO_LINK);
        let has_shape = |file: &Sections| {
            let (codes, bottom) = (codes_in(file)?, file.try_get::<[u32; DEGREE]>(BOTTOM)?);
            let mut fits = (codes.centre.is_empty() || codes.fits(points))
                && *file.try_get::<u32>(ENTRY)?.first()? < count
                && bottom.len() == count as usize
                && links_are_valid(bottom.as_flattened());
            for layer in (UPPER..file.count()).step_by(2) {
                let links = file.try_get::<[u32; UPPER_DEGREE]>(layer + 1)?;
                fits &= file.try_get::<u32>(layer)?.len() == links.len()
                    && links_are_valid(links.as_flattened());
            }
            Some(fits)
        };
        Sections::open(path, has_shape).await.map(Self)
    }

    pub(crate) fn codes(&self) -> Option<Codes<'_>> {
        codes_in(&self.0).filter(|codes| !codes.centre.is_empty())
    }

    fn entry(&self) -> u32 {
        self.0.get(ENTRY)[0]
    }

    /// Goes greedily down the upper layers, to a point near the query.
    fn descend(&self, score: &mut impl Scorer) -> Result<u32> {
        let (mut scores, mut batch, mut tried) = (Vec::new(), Vec::new(), vec![self.entry()]);
        score(&tried, &mut scores)?;
        let mut best = Scored::new(scores[0], self.entry());
        for layer in (UPPER..self.0.count()).step_by(2) {
            let (members, links) =
                (self.0.get::<u32>(layer), self.0.get::<[u32; UPPER_DEGREE]>(layer + 1));
            while let Ok(at) = members.binary_search(&best.point()) {
                batch.clear();
                batch.extend(linked(&links[at]).filter(|link| !tried.contains(link)));
                tried.extend(&batch);
                score(&batch, &mut scores)?;
                let scored =
                    scores.iter().zip(&batch).map(|(score, point)| Scored::new(*score, *point));
                let Some(nearer) = scored.min().filter(|nearest| *nearest < best) else { break };
                best = nearer;
            }
        }
        Ok(best.point())
    }

    /// Returns the best `beam_width` points that the search finds, best first.
    pub(crate) fn beam_search(
        &self,
        beam_width: usize,
        score: &mut impl Scorer,
    ) -> Result<Vec<Scored>> {
        let links: &[[u32; DEGREE]] = self.0.get(BOTTOM);
        let (mut seen, mut followed) =
            (Bitmap::new(links.len() as u32), Bitmap::new(links.len() as u32));
        // Start from the entry too, since only it is sure to reach every point.
        let mut batch = vec![self.descend(score)?, self.entry()];
        batch.retain(|point| seen.insert(*point));
        let (mut best, mut scores) = (Vec::<Scored>::with_capacity(beam_width + 1), Vec::new());
        // Every point before this place in `best` has had its links followed.
        let mut next = 0;
        loop {
            score(&batch, &mut scores)?;
            for found in scores.iter().zip(&batch).map(|(score, point)| Scored::new(*score, *point))
            {
                if best.get(beam_width - 1).is_none_or(|worst| found < *worst) {
                    let place = best.partition_point(|other| *other < found);
                    best.insert(place, found);
                    best.truncate(beam_width);
                    prefetch(&links[found.point() as usize]);
                    next = next.min(place);
                }
            }
            let Some(ahead) = best[next..].iter().position(|it| followed.insert(it.point())) else {
                return Ok(best);
            };
            next += ahead;
            // Branch-free, because whether a link was seen is unpredictable.
            let mut unseen = 0;
            batch.resize(DEGREE, 0);
            for link in linked(&links[best[next].point() as usize]) {
                batch[unseen] = link;
                unseen += usize::from(seen.insert(link));
            }
            batch.truncate(unseen);
        }
    }
}
