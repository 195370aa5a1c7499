//! Importing a CSV file, and one ten times its size.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use foreshore::Mode;
use foreshore_tests::Cluster;
use serde_json::Value;

use crate::child::Child;
use crate::items::{ordered_id, scattered_id};
use crate::report::{Bench, Figure, Target, Unit};
use crate::usage;

const ROW_BYTES: u64 = 200;

pub async fn run(bench: &Bench) {
    let megabytes = bench.scale(100, 1);
    let (small, _) = import(megabytes).await;
    let (large, rate) = import(megabytes * bench.scale(10, 2)).await;
    let figure = Figure::new("a file of 1 GB", large, Unit::Bytes).against("100 MB", small);
    bench.show(figure.target(Target::RatioAtMost(1.1)));
    bench.show(Figure::new("rows of 200 bytes", rate, Unit::PerSecond));
}

/// The importer's peak heap, and its rows a second.
async fn import(megabytes: u64) -> (f64, f64) {
    let cluster = Cluster::start().await;
    cluster.namespace("rows", Mode::Serial).await;
    let (file, rows) = (cluster.path("rows.csv"), megabytes * 1_000_000 / ROW_BYTES);
    generate(&file, rows).expect("the file is written");

    let args = ["import", "rows", &file.to_string_lossy(), "--id", "id", "--number", "pence"];
    let (importer, started) = (Child::foreshore(&cluster.core.cli(), &args), Instant::now());
    let heap = usage::peak_heap(importer.0.id(), async {
        let tally: Value = serde_json::from_str(&importer.finish().await).expect("it is JSON");
        assert_eq!(tally["applied"], rows, "{tally}");
    });
    let figures = (heap.await, rows as f64 / started.elapsed().as_secs_f64());

    for n in [0, rows / 2, rows - 1] {
        let item = cluster.core.db().await.get("rows", &ordered_id(n), "").await.expect("it reads");
        let row: Value = item.expect("the row is there").json().expect("it is JSON");
        assert_eq!(row["code"], scattered_id(n));
    }
    figures
}

fn generate(path: &Path, rows: u64) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "id,code,pence,description")?;
    for n in 0..rows {
        let (id, code, pence) = (ordered_id(n), scattered_id(n), 1000 + n % 9000);
        writeln!(file, "{id},{code},{pence},{:.<160}", format!("product {n} in lot {code}"))?;
    }
    file.into_inner()?.sync_all()
}
