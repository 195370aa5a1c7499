//! The demo tells its story, and leaves nothing behind however it ends.

use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};
use tempfile::TempDir;

/// The demo in a process group and a temporary folder of its own, where leftovers would show.
struct Demo {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    temp: TempDir,
}

impl Demo {
    fn start(adjust: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let temp = TempDir::new().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_demo"));
        command.env("TMPDIR", temp.path()).process_group(0).stdout(Stdio::piped());
        let mut child = adjust(&mut command).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child, temp }
    }

    fn read_until(&mut self, words: &str) {
        assert!(self.lines.any(|line| line.unwrap().contains(words)), "it never said {words:?}");
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    fn ends_tidily_with(mut self, code: i32) {
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
        assert!(test_kill_process_group(self.pid()).is_err(), "it left a process running");
        assert_eq!(self.temp.path().read_dir().unwrap().count(), 0, "it left files behind");
    }
}

#[test]
fn the_demo_runs_to_its_end() {
    let mut demo = Demo::start(|command| command);
    demo.read_until("Every step was checked");
    demo.ends_tidily_with(0);
}

#[test]
fn a_step_that_goes_wrong_fails_the_demo() {
    let plugins = TempDir::new().unwrap();
    std::fs::write(plugins.path().join("counter.wasm"), "not a component").unwrap();
    let mut demo = Demo::start(|command| {
        command.env("FORESHORE_PLUGINS", plugins.path()).stderr(Stdio::null())
    });
    demo.read_until("5. Deploy");
    demo.ends_tidily_with(101);
}

#[test]
fn ctrl_c_stops_the_demo_and_its_nodes() {
    let mut demo = Demo::start(|command| command);
    demo.read_until("2. Load");
    kill_process_group(demo.pid(), Signal::INT).unwrap();
    demo.ends_tidily_with(130);
}

#[test]
fn a_signal_to_the_demo_alone_stops_its_nodes_too() {
    let mut demo = Demo::start(|command| command);
    demo.read_until("2. Load");
    kill_process(demo.pid(), Signal::TERM).unwrap();
    demo.ends_tidily_with(143);
}
