//! Corpora of vectors, their true neighbours, and curves of recall against speed.
//!
//! The scripts in `tests/peers` make the first two, and measure the peers.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use foreshore::{Db, Found, Metric, Mode, Put, Search, VectorIndex, Write};
use foreshore_tests::Cluster;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

pub const NS: &str = "vectors";
/// The recall at which speeds are compared.
pub const RECALL: f64 = 0.98;
const EFFORTS: [u32; 12] = [10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320, 448];
const WAIT_LIMIT: Duration = Duration::from_hours(1);

pub fn peer_script(name: &str, args: &[&str]) -> String {
    let python = std::env::var_os("FORESHORE_PEERS_PYTHON").expect("use ./x bench");
    let script = crate::peers::script(name);
    let output = Command::new(python).arg(script).args(args).stderr(Stdio::inherit()).output();
    let output = output.expect("Python starts");
    assert!(output.status.success(), "{name} failed");
    String::from_utf8(output.stdout).expect("it prints text")
}

/// Reads a `.npy` file of 32-bit floats, as `corpora.py` writes them.
fn read_rows(path: &Path) -> Vec<Vec<f32>> {
    let file = std::fs::read(path).expect("the corpus is there");
    let (header, floats) = file[10..].split_at(u16::from_le_bytes([file[8], file[9]]).into());
    let shape = str::from_utf8(header).ok().and_then(|it| it.rsplit_once(')')?.0.rsplit_once(' '));
    let dim = shape.and_then(|(_, dim)| dim.parse().ok()).expect("it has two dimensions");
    let row = |row: &[[u8; 4]]| row.iter().copied().map(f32::from_le_bytes).collect();
    floats.as_chunks().0.chunks(dim).map(row).collect()
}

pub struct Corpus {
    pub folder: String,
    pub base: Vec<Vec<f32>>,
    pub queries: Vec<Vec<f32>>,
    pub metric: Metric,
}

/// For each query, the numbers of its ten nearest.
pub struct Truth(pub Vec<Vec<usize>>);

#[derive(Serialize, Deserialize)]
pub struct Measured {
    pub name: String,
    pub build: f64,
    /// Recall, and queries a second.
    pub curve: Vec<(f64, f64)>,
}

impl Corpus {
    /// At most the first `count` vectors.
    pub fn load(name: &str, metric: Metric, count: usize) -> Self {
        let cache = std::env::var("FORESHORE_CORPORA").expect("use ./x bench");
        let folder = peer_script("corpora.py", &[name, &cache]).trim_end().to_owned();
        let [mut base, queries] =
            ["base.npy", "queries.npy"].map(|file| read_rows(&Path::new(&folder).join(file)));
        base.truncate(count);
        Self { folder, base, queries, metric }
    }

    /// Among the vectors whose numbers are multiples of `every`.
    pub fn truth(&self, every: usize) -> Truth {
        let found = peer_script(
            "truth.py",
            &[&self.folder, &self.base.len().to_string(), &every.to_string()],
        );
        Truth(serde_json::from_str(&found).expect("it prints JSON"))
    }

    /// A core that holds the vectors, and has no index yet.
    pub async fn cluster(&self) -> Cluster {
        let mut cluster = Cluster::start().await;
        cluster.admin = cluster.admin.with_timeout(WAIT_LIMIT);
        cluster.namespace(NS, Mode::Serial).await;
        self.write(&cluster.admin, 0).await;
        cluster
    }

    /// Gives each vector to the item `shift` after its own number. Its value says what divides that.
    pub async fn write(&self, db: &Db, shift: usize) {
        let put = |number: usize| {
            let every = [1_000, 100, 2, 1].into_iter().find(|every| number.is_multiple_of(*every));
            let id = format!("{:07}", (number + shift) % self.base.len());
            Put::new(NS, id, format!(r#"{{"every":{}}}"#, every.unwrap_or(1)))
                .vector(&self.base[number])
        };
        let batch =
            |first: usize| Write::from_iter((first..self.base.len().min(first + 250)).map(put));
        let writes =
            stream::iter((0..self.base.len()).step_by(250)).map(|first| db.write(batch(first)));
        writes.buffered(4).try_for_each(async |_| Ok(())).await.expect("the vectors are written");
    }

    pub fn index(&self, name: &str) -> VectorIndex {
        VectorIndex::new(name, self.base[0].len() as u32, self.metric.clone())
    }

    /// One search for each query, for ids alone.
    pub fn searches(&self, adjust: impl Fn(Search) -> Search) -> Vec<Search> {
        let search =
            |query: &Vec<f32>| adjust(Search::new(NS.parse().expect("a scope"), query).keys_only());
        self.queries.iter().map(search).collect()
    }

    /// The best of three passes at each effort, until recall is all but whole.
    pub async fn curve(
        &self,
        truth: &Truth,
        search: impl AsyncFn(&Search) -> foreshore::Result<Found>,
    ) -> Vec<(f64, f64)> {
        let mut curve: Vec<(f64, f64)> = Vec::new();
        for effort in EFFORTS {
            let (searches, mut point) = (self.searches(|it| it.effort(effort)), (0.0, 0.0));
            for _ in 0..3 {
                let (recall, speed) = truth.pass(&searches, &search).await;
                point = (recall, speed.max(point.1));
            }
            curve.push(point);
            if point.0 >= 0.99 {
                break;
            }
        }
        curve
    }
}

/// Creates an index, and returns how long the core took to build it.
pub async fn build(cluster: &Cluster, index: VectorIndex) -> Duration {
    let started = Instant::now();
    cluster.admin.create_vector_index(NS, index).await.expect("the index is created");
    wait(&cluster.admin).await;
    started.elapsed()
}

pub async fn wait(db: &Db) {
    db.with_timeout(WAIT_LIMIT)
        .wait_for_indexes(NS, None, |_| ())
        .await
        .expect("the index is built");
}

impl Truth {
    /// Makes the searches one after another. Returns their recall, and how many were made a second.
    pub async fn pass(
        &self,
        searches: &[Search],
        search: impl AsyncFn(&Search) -> foreshore::Result<Found>,
    ) -> (f64, f64) {
        let (started, mut answers) = (Instant::now(), Vec::with_capacity(searches.len()));
        for asked in searches {
            answers.push(search(asked).await.expect("the search is answered"));
        }
        let speed = searches.len() as f64 / started.elapsed().as_secs_f64();
        let right = |(found, truth): (&Found, &Vec<usize>)| {
            assert_eq!(found.hits[0].len(), truth.len(), "a search found too few");
            found.hits[0]
                .iter()
                .filter(|hit| truth.contains(&hit.item.id.parse().expect("a number")))
                .count()
        };
        let right: usize = answers.iter().zip(&self.0).map(right).sum();
        (right as f64 / (searches.len() * self.0[0].len()) as f64, speed)
    }
}

/// Queries a second at [`RECALL`], between the two measurements around it. Zero if it is not reached.
pub fn speed_at_recall(curve: &[(f64, f64)]) -> f64 {
    match curve.iter().position(|(recall, _)| *recall >= RECALL) {
        None => 0.0,
        Some(0) => curve[0].1,
        Some(above) => {
            let ((low, fast), (high, slow)) = (curve[above - 1], curve[above]);
            fast * (slow / fast).powf((RECALL - low) / (high - low))
        }
    }
}
