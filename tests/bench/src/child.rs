//! A process other than a node, which must not outlive its benchmark.

use std::io::read_to_string;
use std::process::{self, Command, Stdio};
use std::time::Duration;

use foreshore_tests::Cli;

/// It is killed when dropped.
pub struct Child(pub process::Child);

impl Child {
    /// Starts a long `foreshore` command with a short answer, so that a benchmark can go on beside it.
    pub fn foreshore(cli: &Cli, args: &[&str]) -> Self {
        Self::start(&mut cli.command(&[&["--json", "--timeout", "30m"], args].concat()))
    }

    /// Starts a command whose output fits in a pipe.
    pub fn start(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        Self(
            child.unwrap_or_else(|cause| {
                panic!("{:?} does not start: {cause}", command.get_program())
            }),
        )
    }

    /// Waits for it to succeed, and returns what it printed.
    pub async fn finish(mut self) -> String {
        loop {
            if let Some(status) = self.0.try_wait().expect("it is ours") {
                assert!(status.success(), "the command ended with {status}");
                return read_to_string(self.0.stdout.take().expect("it is piped")).expect("text");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
