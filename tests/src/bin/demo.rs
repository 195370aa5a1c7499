//! A core and two edges through an outage, driven by the commands that a user would type.
//!
//! Every step is checked against a catalogue kept here, and a wrong one fails the demo.

use std::collections::BTreeMap;
use std::fs;
use std::process::ExitCode;
use std::time::Duration;

use foreshore_tests::{Cli, Process, plugin, unless_interrupted};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use serde_json::Value;
use tempfile::TempDir;

const PRODUCTS: u32 = 5_000;
const REPRICED: u32 = 500;

/// One row of a supplier's feed: what a product cost as of an hour of one day.
#[derive(Clone, Copy)]
struct Price {
    product: u32,
    pence: u32,
    hour: u32,
}

fn sku(product: u32) -> String {
    format!("sku-{product}")
}

fn time(hour: u32) -> String {
    format!("2025-06-02T{hour:02}:00:00Z")
}

struct Demo {
    dir: TempDir,
    /// The latest price of each product that any node has been told of.
    expected: BTreeMap<String, Price>,
}

impl Demo {
    /// Runs `foreshore --node NODE COMMAND` in the demo's folder. No argument has a space in it.
    async fn run(&self, node: &str, command: &str) -> String {
        let args: Vec<_> = command.split(' ').collect();
        let output = Cli::new(node).command(&args).current_dir(&self.dir).output();
        // Ctrl-C ends the command too. This pause lets it end the demo before that looks like a fault.
        tokio::time::sleep(Duration::from_millis(1)).await;
        let output = output.expect("foreshore starts");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "`{command}` failed on {node}: {errors}");
        String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
    }

    /// Shows a command and its answer, which must contain `expected`.
    async fn show(&self, node: &str, command: &str, expected: &str) {
        let answer = self.run(node, command).await;
        let typed = command.replace('{', "'{").replace('}', "}'");
        println!("   {node:>5}$ {typed}\n          {answer}");
        assert!(answer.contains(expected), "the answer should have said {expected:?}");
    }

    async fn edge(&self, name: &str) -> Process {
        let invite = format!("invite {name} --role edge --read * --write * --call counter");
        Process::edge(self.dir.path().join(name), &["--join", &self.run("core", &invite).await])
    }

    /// Notes a price, and says whether it is the latest so far.
    fn learn(&mut self, price: Price) -> bool {
        let known = self.expected.entry(sku(price.product)).or_insert(price);
        let is_latest = price.hour >= known.hour;
        if is_latest {
            *known = price;
        }
        is_latest
    }

    async fn import(&mut self, file: &str, prices: &[Price]) {
        let (mut csv, mut applied) = (String::from("sku,pence,at\n"), 0);
        for &price in prices {
            csv += &format!("{},{},{}\n", sku(price.product), price.pence, time(price.hour));
            applied += usize::from(self.learn(price));
        }
        fs::write(self.dir.path().join(file), csv).expect("the file is written");
        let command = format!("import prices {file} --id sku --timestamp at --number pence");
        let outcome = format!("{applied} applied, {} superseded", prices.len() - applied);
        self.show("core", &command, &outcome).await;
    }

    async fn put_offline(&mut self, edge: &str, price: Price) {
        self.learn(price);
        let (sku, pence, time) = (sku(price.product), price.pence, time(price.hour));
        let command = format!(r#"put prices {sku} {{"pence":{pence}}} --timestamp {time}"#);
        self.show(edge, &command, "queued").await;
    }

    async fn check_that_all_three_agree(&self) {
        // North again, since south may have delivered its writes after north had synced.
        for edge in ["north", "south", "north"] {
            self.run(edge, "sync").await;
        }
        let on_core = self.run("core", "export prices").await;
        for edge in ["north", "south"] {
            assert!(self.run(edge, "export prices").await == on_core, "{edge} differs");
        }
        let items = on_core.lines().map(|line| serde_json::from_str::<Value>(line).expect("JSON"));
        let found = items.map(|item| (item["id"].clone(), item["value"]["pence"].clone()));
        let expected = self.expected.iter().map(|(sku, it)| (sku[..].into(), it.pence.into()));
        assert!(found.eq(expected), "the nodes do not hold the latest price of each product");
        let count = self.expected.len();
        println!("   Checked: all three export the same {count} items, each at its latest price.");
    }
}

async fn story() -> ExitCode {
    let dir = TempDir::with_prefix("foreshore-demo-").expect("a temporary folder");
    let mut demo = Demo { dir, expected: BTreeMap::new() };

    println!("1. Start a core and an edge for each of two shops: three processes, over QUIC.");
    let mut core = Process::core(demo.dir.path().join("core"), &[]);
    demo.run("core", "ns create prices --mode timestamp").await;
    demo.run("core", "ns create stats").await;
    let (mut north, mut south) = (demo.edge("north").await, demo.edge("south").await);
    println!("   core {}, north {}, south {}", core.address, north.address, south.address);

    println!("\n2. Load a catalogue, then a feed of price changes that arrive out of order.");
    let price = |product, hour| Price { product, pence: 100 + product % 900 + hour, hour };
    let catalogue: Vec<_> = (0..PRODUCTS).map(|product| price(product, 6)).collect();
    demo.import("catalogue.csv", &catalogue).await;
    let changes = (0..REPRICED).flat_map(|product| [7, 8, 9].map(|hour| price(product, hour)));
    let mut changes: Vec<_> = changes.collect();
    changes.shuffle(&mut SmallRng::seed_from_u64(1));
    demo.import("changes.csv", &changes).await;
    demo.check_that_all_three_agree().await;

    println!("\n3. Kill the core. The shops go on reading and writing, and disagree about sku-7.");
    core.kill();
    demo.put_offline("north", Price { product: 7, pence: 95, hour: 12 }).await;
    demo.put_offline("south", Price { product: 7, pence: 80, hour: 11 }).await;
    demo.put_offline("south", Price { product: PRODUCTS, pence: 250, hour: 11 }).await;
    demo.show("south", "get prices sku-7", r#"{"pence":80}"#).await;

    println!("\n4. Restart the core. The queued writes arrive, and the later timestamp wins.");
    core.start();
    demo.check_that_all_three_agree().await;
    demo.show("south", "get prices sku-7", r#"{"pence":95}"#).await;

    println!("\n5. Deploy a WebAssembly function, and call it from both shops as a transaction.");
    fs::copy(plugin("counter"), demo.dir.path().join("counter.wasm")).expect("it is copied");
    let deploy = "plugin deploy counter counter.wasm --read stats --write stats";
    demo.show("core", deploy, "deployed").await;
    demo.show("north", r#"call counter add {"ns":"stats","id":"sold","by":40}"#, "40").await;
    demo.show("south", r#"call counter add {"ns":"stats","id":"sold","by":2}"#, "42").await;
    assert_eq!(demo.run("core", "get stats sold").await, "42");

    for node in [&mut north, &mut south, &mut core] {
        node.stop();
    }
    println!("\nEvery step was checked, and nothing is left running.");
    ExitCode::SUCCESS
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    unless_interrupted(story()).await
}
