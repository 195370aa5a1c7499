//! Counting a node's instructions and allocations with Valgrind's Callgrind.
//!
//! It needs no hardware counters, which virtual machines seldom have. It does not see the kernel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use foreshore_tests::{Cli, Process};

use crate::child::Child;

/// Rust allocates through mimalloc, and RocksDB through the C library.
const ALLOCATORS: [&str; 7] = [
    "mi_malloc_aligned",
    "mi_zalloc_aligned",
    "mi_realloc_aligned",
    "malloc",
    "calloc",
    "realloc",
    "posix_memalign",
];

/// How many callers tell one call of an allocator from another. Without optimisation, the nearest
/// dozen may all be the standard library's.
const CALLERS: usize = 24;

#[derive(Debug, Default, PartialEq)]
pub struct Cost {
    pub instructions: u64,
    pub allocations: u64,
}

/// A node under Callgrind, which counts only during [`Counted::cost`].
pub struct Counted {
    pub process: Process,
    profile: PathBuf,
}

impl Counted {
    pub fn start(kind: &'static str, dir: &Path, args: &[&str]) -> Self {
        let profile = dir.with_added_extension("callgrind");
        let words = "valgrind --quiet --tool=callgrind --instr-atstart=no --compress-strings=no";
        let mut wrapper = Vec::from_iter(words.split(' ').map(String::from));
        wrapper.push(format!("--callgrind-out-file={}", profile.display()));
        // A timer starts an edge's flush, so it would fall within some counts and not others.
        wrapper.push("--toggle-collect=foreshore_edge::storage::write_in_background".into());
        wrapper.push("--collect-atstart=yes".into());
        // Calls are counted even then, and left out only if no other call has the same callers.
        wrapper.extend(ALLOCATORS.map(|name| format!("--separate-callers{CALLERS}={name}")));
        Self { process: Process::spawn(Cli::new(dir).under(wrapper), kind, dir, args), profile }
    }

    /// All that the node's threads do while `work` goes on, except an edge's flushes.
    pub async fn cost(&self, work: impl Future) -> Cost {
        self.tell("instrumentation on").await;
        self.tell("zero").await;
        work.await;
        self.tell("dump").await;
        self.tell("instrumentation off").await;
        // Dumps are numbered from one, and each is removed once it has been read.
        let mut dumps = (1..100).map(|n| self.profile.with_added_extension(n.to_string()));
        let dump = dumps.find(|dump| dump.exists()).expect("Callgrind wrote a profile");
        let cost = parse(&fs::read_to_string(&dump).expect("the profile is text"));
        // For `callgrind_annotate`, which says where the instructions went.
        if let Some(folder) = std::env::var_os("FORESHORE_PROFILES") {
            let name = dump.file_name().expect("a dump has a name");
            fs::copy(&dump, Path::new(&folder).join(name)).expect("the profile is kept");
        }
        fs::remove_file(dump).expect("the profile is ours");
        assert!(cost.instructions > 0 && cost.allocations > 0, "Callgrind counted nothing");
        cost
    }

    async fn tell(&self, order: &str) {
        let mut vgdb = Command::new("vgdb");
        vgdb.arg(format!("--pid={}", self.process.pid())).args(order.split(' '));
        Child::start(vgdb.stderr(Stdio::null())).finish().await;
    }
}

/// `fn=` names a caller, `cfn=` what it called, and `calls=` how often.
fn parse(profile: &str) -> Cost {
    let first_number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
    // After a quote come a function's callers, or its depth in its own calls.
    let allocates = |name: &str| name.split('\'').next().is_some_and(|it| ALLOCATORS.contains(&it));
    let (mut cost, mut in_allocator, mut calls_allocator) = (Cost::default(), false, false);
    for line in profile.lines() {
        match line.split_once(['=', ':']) {
            Some(("fn", name)) => in_allocator = allocates(name),
            Some(("cfn", name)) => calls_allocator = allocates(name),
            Some(("calls", count)) if calls_allocator && !in_allocator => {
                cost.allocations += first_number(count).expect("a count of calls");
            }
            Some(("totals", count)) => cost.instructions = first_number(count).expect("a total"),
            _ => {}
        }
    }
    cost
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_into_an_allocator_from_outside_are_allocations() {
        let profile = "fn=a::b\ncfn=malloc\ncalls=3 0\n0 90\ncfn=memcpy\ncalls=50 0\n0 9\n\
            cfn=realloc'2\ncalls=4 0\n0 9\nfn=realloc\ncfn=malloc\ncalls=4 0\n0 9\ntotals: 1200\n";
        assert_eq!(parse(profile), Cost { instructions: 1200, allocations: 7 });
    }
}
