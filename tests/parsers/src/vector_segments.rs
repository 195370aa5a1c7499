//! A vector segment. The input is a byte each for the dimension and the metric, two for the length
//! of the points' file, then that file and the graph's, both without their checksums.

use std::fs;
use std::path::Path;

use foreshore_model::ErrorKind::Internal;
use foreshore_model::steps::finish;
use foreshore_vector::{
    Build, DistanceComputer, Graph, Metric, Nearest, Point, PointMeta, Points, Progress,
};
use tempfile::NamedTempFile;

use crate::{Budget, Parser, accepted};

pub const VECTOR_SEGMENTS: Parser = Parser { seeds, check };

/// The files are mapped, so only their tables of sections are in memory.
const BUDGET: Budget = Budget { fixed: 4 << 10, per_byte: 2 };
const METRICS: [Metric; 3] = [Metric::L2, Metric::Cosine, Metric::Dot];

/// The second is the least that a search walks, and the third the least that it walks by codes.
fn seeds() -> Vec<Vec<u8>> {
    vec![seed(2, 1, 1), seed(21, 2, 2), seed(61, 32, 0)]
}

fn seed(count: u8, dim: u8, metric: u8) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let paths = ["points", "graph"].map(|name| dir.path().join(name));
    let vector = |point| blake3::hash(&[point]).as_bytes().map(|byte| f32::from(byte) + 1.0);
    let items = Vec::from_iter((0..count).map(|point| ([point], vector(point))));
    let points = items.iter().map(|(key, vector)| Point {
        key,
        vector: &vector[..dim.into()],
        meta: PointMeta::default(),
    });
    let points = &finish(Points::write(&paths[0], dim.into(), points)).unwrap();
    let (progress, measure) = (&Progress::default(), &METRICS[usize::from(metric)]);
    let build = Build { points, metric: measure, quantise: true, threads: 1, progress };
    finish(build.run(&paths[1])).unwrap();
    let content = |path: &Path| {
        let file = fs::read(path).unwrap();
        file[..file.len() - blake3::OUT_LEN].to_vec()
    };
    let (points, graph) = (content(&paths[0]), content(&paths[1]));
    [&[dim, metric], &(points.len() as u16).to_le_bytes()[..], &points, &graph].concat()
}

fn with_checksum(content: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, [content, blake3::hash(content).as_bytes()].concat()).unwrap();
    file
}

fn check(input: &[u8]) -> bool {
    let Some((&[dim @ 1..=u8::MAX, metric, low, high], files)) = input.split_first_chunk() else {
        return false;
    };
    let split = files.split_at_checked(u16::from_le_bytes([low, high]).into());
    let Some((points, graph)) = split else { return false };
    let (dim, metric) = (usize::from(dim), &METRICS[usize::from(metric) % METRICS.len()]);

    let file = with_checksum(points);
    let points = BUDGET.hold(points.len(), || finish(Points::open(file.path(), dim)));
    let Some(points) = accepted(points, Internal) else { return false };
    for point in (0..points.count()).map(|point| points.point(point)) {
        let found = points.find(point.key).map(|found| points.key(found));
        assert_eq!(found, Some(point.key), "a point cannot be found by its key");
    }
    search(&points, None, metric, dim);

    let file = with_checksum(graph);
    let graph = BUDGET.hold(graph.len(), || finish(Graph::open(file.path(), &points)));
    accepted(graph, Internal).inspect(|graph| search(&points, Some(graph), metric, dim)).is_some()
}

/// However poor the graph, `k` are found whenever `k` pass, with their exact distances.
fn search(points: &Points, graph: Option<&Graph>, metric: &Metric, dim: usize) {
    let (all, query) = (0..points.count(), vec![100.0; dim]);
    let (mut computer, mut exact) = (DistanceComputer::new(metric, "check").unwrap(), Vec::new());
    computer.measure(&query, all.clone().map(|point| points.vector(point)), &mut exact).unwrap();
    for (k, every) in [(1, 1), (1, 7), (4, 2)] {
        let nearest = Nearest { points, graph, ranges: std::slice::from_ref(&all), k, effort: 1 };
        let found = nearest.find(&mut computer, &query, |point| Ok(point % every == 0)).unwrap();
        assert_eq!(found.len(), k.min(points.count().div_ceil(every) as usize));
        assert!(found.is_sorted_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)).is_lt()));
        for (distance, point) in found {
            let exact = exact[point as usize];
            assert!(
                point % every == 0 && (distance == exact || distance.is_nan() && exact.is_nan())
            );
        }
    }
}
