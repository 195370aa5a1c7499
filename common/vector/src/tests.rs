//! Whole files, built and searched, against plain arithmetic.

use std::sync::Arc;

use foreshore_model::steps::finish;
use foreshore_model::{Error, Result};
use rand::prelude::*;
use tempfile::TempDir;

use super::*;

const COUNT: usize = 4_000;
const DIM: usize = 48;
const K: usize = 10;

/// Vectors that vary in eight directions and hardly in the rest, as real embeddings do.
fn cloud(count: usize, shape: impl Fn(usize, &mut [f32])) -> Vec<Vec<f32>> {
    let mut random = StdRng::seed_from_u64(7);
    let mut draw = |len| Vec::from_iter((0..len).map(|_| random.random_range(-1.0..1.0f32)));
    let axes: Vec<_> = (0..DIM).map(|_| draw(8)).collect();
    let vector = |index| {
        let (place, noise) = (draw(8), draw(DIM));
        let along = |axis: &Vec<f32>| axis.iter().zip(&place).map(|(a, b)| a * b).sum::<f32>();
        let mut vector: Vec<_> =
            axes.iter().zip(noise).map(|(axis, noise)| along(axis) + noise / 10.0).collect();
        shape(index, &mut vector);
        vector
    };
    (0..count).map(vector).collect()
}

fn plain(metric: &Metric, a: &[f32], b: &[f32]) -> f64 {
    let sum = |a: &[f32], b: &[f32], term: fn(f64, f64) -> f64| -> f64 {
        a.iter().zip(b).map(|(a, b)| term((*a).into(), (*b).into())).sum()
    };
    let dot = |a, b| sum(a, b, |a, b| a * b);
    match metric {
        Metric::Cosine => 1.0 - dot(a, b) / (dot(a, a) * dot(b, b)).sqrt(),
        Metric::Dot => -dot(a, b),
        Metric::L2 => sum(a, b, |a, b| (a - b).powi(2)).sqrt(),
        Metric::Custom(_) => sum(a, b, |a, b| (a - b).abs()) - 100.0,
    }
}

/// Manhattan less a hundred, so mostly negative. It fails once it has measured this many.
struct Manhattan(usize);

impl Custom for Manhattan {
    fn start(&self, _: &str) -> Result<Box<dyn Instance>> {
        Ok(Box::new(Self(self.0)))
    }
}

impl Instance for Manhattan {
    fn distances(&mut self, query: &[f32], points: &[f32], out: &mut Vec<f32>) -> Result<()> {
        let distance = |point: &[f32]| {
            point.iter().zip(query).map(|(a, b)| (a - b).abs()).sum::<f32>() - 100.0
        };
        *out = points.chunks(query.len()).map(distance).collect();
        self.0 = self.0.checked_sub(out.len()).ok_or_else(|| Error::plugin("worn out"))?;
        Ok(())
    }
}

struct Built {
    metric: Metric,
    points: Points,
    graph: Graph,
    dir: TempDir,
}

impl Built {
    fn new(metric: Metric, vectors: &[Vec<f32>]) -> Result<Self> {
        Self::linked(metric, vectors, false)
    }

    fn linked(metric: Metric, vectors: &[Vec<f32>], is_serial: bool) -> Result<Self> {
        let dir = tempfile::tempdir().unwrap();
        let keys: Vec<_> =
            (0..vectors.len() as u32).map(|point| (2 * point + 1).to_be_bytes()).collect();
        let points = keys.iter().zip(vectors).map(|(key, vector)| Point {
            key,
            vector,
            meta: PointMeta::default(),
        });
        let points = finish(Points::write(&dir.path().join("points"), DIM, points))?;
        let progress = &Progress::default();
        let build =
            Build { points: &points, metric: &metric, quantise: true, threads: 2, progress };
        let path = dir.path().join("graph");
        let built =
            if is_serial { finish(build.run_serially(&path)) } else { finish(build.run(&path)) };
        built?;
        Ok(Self { graph: finish(Graph::open(&path, &points))?, metric, points, dir })
    }

    /// Checks that every answer is whole and exact, and returns how much of the truth they hold.
    fn recall<'a>(
        &self,
        queries: impl Iterator<Item = &'a Vec<f32>>,
        range: std::ops::Range<u32>,
        passes: fn(u32) -> bool,
    ) -> f64 {
        let (ranges, mut computer) =
            (std::slice::from_ref(&range), DistanceComputer::new(&self.metric, "test").unwrap());
        let nearest =
            Nearest { points: &self.points, graph: Some(&self.graph), ranges, k: K, effort: 64 };
        let (mut right, mut all) = (0, 0);
        for query in queries {
            let distance = |point| plain(&self.metric, query, self.points.vector(point));
            let mut truth: Vec<_> =
                range.clone().filter(|point| passes(*point)).map(distance).collect();
            truth.sort_by(f64::total_cmp);
            truth.truncate(K);
            let found = nearest.find(&mut computer, query, |point| Ok(passes(point))).unwrap();
            assert_eq!(found.len(), truth.len());
            assert!(found.is_sorted_by(|a, b| a.0 <= b.0));
            for (reported, point) in found {
                assert!(range.contains(&point) && passes(point));
                assert!(
                    (f64::from(reported) - distance(point)).abs()
                        <= 1e-4 * distance(point).abs().max(1.0)
                );
                right += usize::from(distance(point) <= truth[truth.len() - 1]);
            }
            all += truth.len();
        }
        right as f64 / all as f64
    }
}

const ALL: std::ops::Range<u32> = 0..COUNT as u32;

/// Builds over a cloud, and searches for every `step`th of a thousand more vectors like it.
fn recall_of(metric: Metric, step: usize, shape: impl Fn(usize, &mut [f32])) -> (f64, bool) {
    let vectors = cloud(COUNT + 1_000, shape);
    let built = Built::new(metric, &vectors[..COUNT]).unwrap();
    (
        built.recall(vectors[COUNT..].iter().step_by(step), ALL, |_| true),
        built.graph.codes().is_some(),
    )
}

#[test]
fn every_metric_finds_the_nearest_and_reports_exact_distances() {
    let uneven_lengths = |index: usize, vector: &mut [f32]| {
        vector.iter_mut().for_each(|it| *it *= (1 + index % 7) as f32)
    };
    for metric in [Metric::Cosine, Metric::Dot, Metric::L2] {
        let (recall, has_codes) = recall_of(metric, 23, uneven_lengths);
        assert!(recall >= 0.97 && has_codes, "{recall}");
    }
    let (recall, has_codes) =
        recall_of(Metric::Custom(Arc::new(Manhattan(usize::MAX))), 23, |_, _| ());
    assert!(recall >= 0.97 && !has_codes, "{recall}");
}

#[test]
fn the_builder_of_a_browser_finds_the_nearest_and_reports_a_failed_metric() {
    let vectors = cloud(COUNT + 40, |index, vector| {
        vector.iter_mut().for_each(|it| *it *= (1 + index % 7) as f32)
    });
    let manhattan = |life| Metric::Custom(Arc::new(Manhattan(life)));
    for metric in [Metric::Cosine, Metric::Dot, Metric::L2, manhattan(usize::MAX)] {
        let built = Built::linked(metric, &vectors[..COUNT], true).unwrap();
        let recall = built.recall(vectors[COUNT..].iter(), ALL, |_| true);
        assert!(recall >= 0.95, "{recall}");
    }
    for count in [1, 16, 17] {
        let built = Built::linked(Metric::L2, &vectors[..count], true).unwrap();
        assert_eq!(built.recall(vectors[COUNT..].iter(), 0..count as u32, |_| true), 1.0);
    }
    let failure = Built::linked(manhattan(50_000), &vectors, true).err();
    assert_eq!(failure, Some(Error::plugin("worn out")));
}

#[test]
fn codes_cope_with_an_offset_and_with_outliers_even_when_the_query_is_one() {
    let (recall, has_codes) = recall_of(Metric::L2, 23, |_, vector| vector[3] += 5_000.0);
    assert!(recall >= 0.97 && has_codes, "{recall}");
    for step in [23, 20] {
        let spike = |index: usize, vector: &mut [f32]| {
            vector[5] += if index.is_multiple_of(20) { 3_000.0 } else { 0.0 }
        };
        let (recall, has_codes) = recall_of(Metric::L2, step, spike);
        assert!(recall >= 0.95 && has_codes, "{recall} with every {step}th as a query");
    }
}

#[test]
fn one_dimension_that_dwarfs_the_rest_does_not_hide_them() {
    let (recall, _) =
        recall_of(Metric::L2, 23, |index, vector| vector[0] = (index % 5) as f32 * 1_000.0);
    assert!(recall >= 0.95, "{recall}");
}

#[test]
fn k_are_found_however_few_pass_and_wherever_the_range_lies() {
    let mut vectors = cloud(COUNT + 20, |_, _| ());
    // So that a range of keys is one side of the space, and often far from the query.
    vectors[..COUNT].sort_by(|a, b| a[0].total_cmp(&b[0]));
    let built = Built::new(Metric::L2, &vectors[..COUNT]).unwrap();
    let filters: [fn(u32) -> bool; 4] =
        [|it| it % 2 == 0, |it| it % 10 == 0, |it| it % 100 == 0, |it| it % 1_000 == 0];
    for (range, passes) in filters
        .into_iter()
        .flat_map(|passes| [(ALL, passes), (0..3_000, passes), (990..1_020, passes)])
    {
        let recall = built.recall(vectors[COUNT..].iter(), range.clone(), passes);
        assert!(recall >= 0.97, "{recall} in {range:?}");
    }
}

#[test]
fn every_point_can_be_reached_even_among_many_copies_of_one_vector() {
    let vectors = cloud(COUNT, |index, vector| {
        if index % 2 == 0 {
            vector.fill((index % 6) as f32);
        }
    });
    let built = Built::new(Metric::L2, &vectors).unwrap();
    let mut any = |points: &[u32], out: &mut Vec<f32>| {
        *out = points.iter().map(|point| *point as f32).collect();
        Ok(())
    };
    assert_eq!(built.graph.beam_search(COUNT, &mut any).unwrap().len(), COUNT);
    // The last of those copies, with all the others deleted.
    assert_eq!(
        built.recall([&vectors[3_998]].into_iter(), ALL, |it| it % 2 == 1 || it == 3_998),
        1.0
    );
}

#[test]
fn a_metric_that_fails_part_way_fails_the_build() {
    let failure =
        Built::new(Metric::Custom(Arc::new(Manhattan(50_000))), &cloud(COUNT, |_, _| ())).err();
    assert_eq!(failure, Some(Error::plugin("worn out")));
}

#[test]
fn keys_are_found_by_order_and_any_damage_to_a_file_is_noticed() {
    let Built { points, dir, .. } = Built::new(Metric::L2, &cloud(5, |_, _| ())).unwrap();
    for key in 0..12u32 {
        assert_eq!(points.rank(&key.to_be_bytes()), (key / 2).min(5));
        assert_eq!(points.find(&key.to_be_bytes()), (key % 2 == 1 && key < 10).then_some(key / 2));
    }
    let (whole, damaged) =
        (std::fs::read(dir.path().join("points")).unwrap(), dir.path().join("damaged"));
    for at in (0..whole.len()).step_by(7) {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x80;
        for bytes in [&flipped, &whole[..at]] {
            std::fs::write(&damaged, bytes).unwrap();
            assert!(finish(Points::open(&damaged, DIM)).is_err(), "damage at {at}");
        }
    }
    assert_eq!(finish(Points::open(&dir.path().join("points"), DIM)).unwrap().count(), 5);
}
