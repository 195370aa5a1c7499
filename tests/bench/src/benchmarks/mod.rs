//! The benchmarks, a file each.

mod append;
mod backup;
mod binary_size;
mod browser_edge;
mod catch_up;
mod copy;
mod copy_memory;
mod counter;
mod dead_sink;
mod delayed;
mod durable_put;
mod embedded_get;
mod failover;
mod fleet_behind;
mod fleet_copies;
mod fleet_relay;
mod fleet_sizes;
mod fleet_users;
mod fleet_watches;
mod get_under_writes;
mod group_sum;
mod growth_items;
mod idle_edge;
mod import_memory;
mod indexed_query;
mod keyword_search;
mod lag;
mod live_queries;
mod long_copy;
mod node_get;
mod overload;
mod partial_edge;
mod pipelined_get;
mod policy_sweep;
mod previous_values;
mod python;
mod range_deletes;
mod record_delete;
mod recovery;
mod relay;
mod replicated_put;
mod request_cost;
mod search;
mod search_plugin;
mod search_scale;
mod spinning_plugin;
mod stalled_edge;
mod timestamp_put;
mod top_twenty;
mod visible;
mod websocket_copy;
mod websocket_fallback;

use futures::future::LocalBoxFuture;

use self::binary_size::binary_size_plugins;
use self::python::{python_get, python_search};
use self::search::{search_fashion, search_wordnet};
use crate::report::Bench;

pub struct Benchmark {
    module: &'static str,
    pub about: &'static str,
    pub run: fn(&Bench) -> LocalBoxFuture<'_, ()>,
}

impl Benchmark {
    pub fn name(&self) -> String {
        self.module.replace('_', "-")
    }
}

macro_rules! benchmarks {
    ($($module:ident: $about:literal,)*) => {
        &[$(Benchmark {
            module: stringify!($module),
            about: $about,
            run: |bench| Box::pin($module::run(bench)),
        }),*]
    };
}

pub const GROUPS: [(&str, &[Benchmark]); 9] = [
    ("peers", PEERS),
    ("growth", GROWTH),
    ("fleet", FLEET),
    ("scenarios", SCENARIOS),
    ("queries", QUERIES),
    ("search", SEARCH),
    ("python", PYTHON),
    ("node", NODE),
    ("browser", BROWSER),
];

pub fn all() -> impl Iterator<Item = &'static Benchmark> {
    GROUPS.into_iter().flat_map(|(_, group)| group)
}

const PEERS: &[Benchmark] = benchmarks! {
    embedded_get: "warm random reads of an embedded edge, on one thread",
    get_under_writes: "the same at 10,000 a second, while the edge applies 20,000 writes a second",
    pipelined_get: "random reads over one connection",
    durable_put: "puts of new items over one connection, each acknowledged once it is synced",
    replicated_put: "the same with three voters, 256 in flight",
    timestamp_put: "durable puts that replace an item if they are newer, 256 in flight",
    visible: "from when a put is due until an edge's watcher hears of it, at 5,000 a second",
    catch_up: "an edge applies the commits that it missed, of one new item each",
    copy: "a new edge's first copy, on loopback",
};

const GROWTH: &[Benchmark] = benchmarks! {
    growth_items: "copies, restarts, gets, puts, memory and disk, with 1M items and with 10M",
};

const FLEET: &[Benchmark] = benchmarks! {
    fleet_sizes: "a core's costs, lag, enrolment and restarts, with 100, 1,000 and 10,000 edges",
    fleet_users: "10,000 users under `owner = {sub}`, against the same users under prefixes",
    fleet_relay: "a relay's costs with 1,000 edges",
    fleet_behind: "the lag of 1,000 edges while 1,000 more are behind, or frozen",
    fleet_copies: "1,000 first copies at once, of 2 MB each",
    fleet_watches: "puts beside 2,000 watches of other prefixes",
};

const SCENARIOS: &[Benchmark] = benchmarks! {
    lag: "from sending a put to the core until an edge's watcher hears of it",
    record_delete: "how soon the delete of a whole record is acknowledged",
    range_deletes: "overlapping range deletes, in one batch and pending on an edge",
    import_memory: "the peak heap of `foreshore import`",
    overload: "a core under ten times the load that saturates it",
    previous_values: "a core's and its edge's bounds while 50,000 values of 16 KiB are replaced",
    long_copy: "a first copy over 100 Mbit/s with a 230 ms round trip",
    websocket_copy: "a first copy over a WebSocket and over UDP, on loopback and on a lossy link",
    websocket_fallback: "how soon a client is answered when UDP is dropped",
    copy_memory: "an edge's peak heap during its first copy",
    idle_edge: "the resident memory of an edge daemon with nothing to do",
    partial_edge: "the bytes sent to an edge that follows 1% of the data",
    relay: "the core's traffic for ten edges behind a relay",
    recovery: "how soon an edge is fed again, at worst of three tries",
    stalled_edge: "an edge's lag while another is frozen",
    failover: "the longest that a client's writes pause when the leader of three goes",
    backup: "ordinary puts during a backup, and the time to restore it",
    counter: "the plugin call `counter.add` on spread keys, each synced",
    spinning_plugin: "ordinary puts while another caller's function spins",
    policy_sweep: "ordinary puts while a compaction policy sweeps",
    indexed_query: "a query through an index of a field, with 100,000 items and with 10M",
    append: "appending events, durably and buffered",
    delayed: "how late delayed writes are, with 1M waiting",
    dead_sink: "ordinary puts beside a sink whose endpoint hangs",
    request_cost: "the instructions and allocations of one request, under Callgrind",
    binary_size: "what an embedded edge adds to a program, from three release builds",
    binary_size_plugins: "the same for an edge with plugins, which brings a compiler",
};

const QUERIES: &[Benchmark] = benchmarks! {
    top_twenty: "the first 20 by an index, under an equality, among 1M items on an embedded edge",
    group_sum: "a sum of 1M items for each shop and for each day, on an embedded edge",
    keyword_search: "the ten best matches of a text among 1M items, on an embedded edge",
    live_queries: "an embedded edge's commits beside 1,000 live queries that they do not touch",
};

const SEARCH: &[Benchmark] = benchmarks! {
    search_fashion: "the ten nearest of 60,000 Fashion-MNIST images, by Euclidean distance",
    search_wordnet: "the ten nearest of 50,000 embedded WordNet glosses, by cosine",
    search_plugin: "a plugin metric on 20,000 embedded glosses",
    search_scale: "an index of 500,000 vectors",
};

const NODE: &[Benchmark] = benchmarks! {
    node_get: "warm random reads of an embedded edge from Node.js, on one thread",
};

const BROWSER: &[Benchmark] = benchmarks! {
    browser_edge: "an edge in Chromium: its download, first copy, gets, top 20 and reopening",
};

const PYTHON: &[Benchmark] = benchmarks! {
    python_get: "warm random reads of an embedded edge from Python, on one thread",
    python_search: "the ten nearest of 60,000 Fashion-MNIST images, from Python",
};
