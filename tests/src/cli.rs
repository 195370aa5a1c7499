//! Running the `foreshore` command as a user does.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

/// The command, pointed at one node's folder or one profile.
#[derive(Clone, Debug)]
pub struct Cli {
    node: PathBuf,
    variables: Vec<(String, String)>,
    /// A program that runs the command, and its arguments.
    wrapper: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Output {
    pub command: String,
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Cli {
    pub fn new(node: impl AsRef<Path>) -> Self {
        Self { node: node.as_ref().into(), variables: Vec::new(), wrapper: Vec::new() }
    }

    #[must_use]
    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Has another program, such as a profiler, run the command.
    #[must_use]
    pub fn under(self, wrapper: Vec<String>) -> Self {
        Self { wrapper, ..self }
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut words = self.wrapper.iter().map(PathBuf::from).chain([crate::binary()]);
        let mut command = Command::new(words.next().expect("the binary, at least"));
        command.args(words).args(args);
        command.env("FORESHORE_NODE", &self.node).envs(self.variables.clone());
        command
    }

    pub fn run(&self, args: &[&str]) -> Output {
        self.run_with_input(args, &[])
    }

    pub fn run_with_input(&self, args: &[&str], input: &[u8]) -> Output {
        let mut command = self.command(args);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().expect("foreshore starts");
        let mut stdin = child.stdin.take().expect("it is piped");
        let output = std::thread::scope(|threads| {
            // A command may rightly stop reading early.
            threads.spawn(move || stdin.write_all(input).ok());
            child.wait_with_output().expect("foreshore ends")
        });
        Output {
            command: format!("foreshore {}", args.join(" ")),
            code: output.status.code(),
            stdout: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Runs a command that must succeed, and returns its output without the last newline.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        self.run(args).ok()
    }

    /// Runs a command that must succeed, with `--json`, and returns its lines.
    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Vec<Value> {
        let lines = self.ok(&[&["--json"], args].concat());
        lines.lines().map(|line| serde_json::from_str(line).expect("each line is JSON")).collect()
    }
}

impl Output {
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.code, Some(0), "`{}` failed: {}", self.command, self.stderr);
        String::from_utf8_lossy(&self.stdout).trim_end_matches('\n').to_owned()
    }

    /// Panics unless the command ended with this exit code and its error mentions `cause`.
    #[track_caller]
    pub fn fails(&self, code: i32, cause: &str) {
        let Self { command, stderr, .. } = self;
        assert_eq!(self.code, Some(code), "`{command}` said: {stderr}");
        assert!(stderr.contains(cause), "`{command}` does not mention {cause:?}: {stderr}");
    }
}
