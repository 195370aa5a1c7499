//! One run of the suite: its scale, its score so far, and the files that it leaves.

use std::cell::{Cell, RefCell};
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

pub use crate::figure::{Figure, Target, Unit};
use crate::peers;

pub struct Bench {
    quick: bool,
    rounds: u32,
    met: Cell<u32>,
    missed: Cell<u32>,
    /// These two are of the benchmark that is running.
    figures: RefCell<Vec<Value>>,
    notes: RefCell<Vec<String>>,
}

impl Bench {
    pub fn new(quick: bool, rounds: Option<u32>) -> Self {
        let rounds = rounds.unwrap_or(if quick { 1 } else { 3 });
        let (met, missed, figures, notes) = Default::default();
        Self { quick, rounds, met, missed, figures, notes }
    }

    pub fn scale<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    /// How many items a store usually holds.
    pub fn items(&self) -> u64 {
        self.scale(1_000_000, 5_000)
    }

    /// How long to measure for.
    pub fn seconds(&self, full: u64) -> Duration {
        Duration::from_secs(full) / self.scale(1, 10)
    }

    /// In each of these, every side has one turn.
    pub fn rounds(&self) -> Range<u32> {
        0..self.rounds
    }

    /// Says how the sides differ.
    pub fn note(&self, note: impl Into<String>) {
        let note = note.into();
        println!("  Note: {note}");
        self.notes.borrow_mut().push(note);
    }

    pub fn show(&self, figure: Figure) {
        println!("{}", figure.describe(!self.quick));
        for met in figure.verdicts() {
            (if met { &self.met } else { &self.missed }).update(|count| count + 1);
        }
        self.figures.borrow_mut().push(figure.to_json());
    }

    fn folder(&self) -> PathBuf {
        let program = std::env::current_exe().expect("this program has a path");
        program.with_file_name(self.scale("figures", "quick-figures"))
    }

    /// Replaces the benchmark's file. One that failed leaves none, so that nothing stale is drawn.
    pub fn close(&self, benchmark: &str, has_passed: bool) {
        let (figures, notes) = (self.figures.take(), self.notes.take());
        let path = self.folder().join(benchmark).with_extension("json");
        fs::remove_file(&path).ok();
        if has_passed {
            let saved = json!({"benchmark": benchmark, "notes": notes, "figures": figures});
            fs::create_dir_all(self.folder()).expect("the figures have a folder");
            fs::write(path, format!("{saved:#}\n")).expect("the figures are saved");
        }
    }

    /// Draws the latest figures of every benchmark, and returns whether that worked.
    pub fn draw(&self) -> bool {
        let Some(python) = std::env::var_os("FORESHORE_PLOTS_PYTHON") else { return true };
        let mut command = Command::new(python);
        command.arg(peers::script("plot_figures.py")).arg(self.folder());
        command.status().is_ok_and(|status| status.success())
    }

    pub fn summarise(&self) {
        println!("Figures and plots are in {}.", self.folder().display());
        if self.quick {
            println!("--quick only shows that the benchmarks run; its figures mean little.");
        } else {
            println!("Targets: {} met, {} missed.", self.met.get(), self.missed.get());
        }
    }
}
