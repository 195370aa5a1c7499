//! Handing the serial histories to the program in `tests/checker`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::record::Records;

pub struct Checker(PathBuf);

impl Checker {
    pub fn from_environment() -> Option<Self> {
        let program = std::env::var_os("FORESHORE_CHECKER").filter(|path| !path.is_empty());
        program.map(|path| Self(path.into()))
    }

    /// Returns how many histories there were. Each must be named as linearizable.
    pub fn check(&self, records: &Records, file: &Path) -> Result<u64, String> {
        std::fs::write(file, records.history()).expect("the history is saved");
        let output = Command::new(&self.0).arg(file).output();
        let output =
            output.map_err(|error| format!("{} does not run: {error}", self.0.display()))?;
        let [said, complaint] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        let passed = said.lines().filter_map(|line| line.strip_prefix("linearizable: "));
        let histories = BTreeSet::from_iter(records.operations.iter().map(|op| &*op.history));
        match output.status.success() && BTreeSet::from_iter(passed) == histories {
            true => Ok(histories.len() as u64),
            false => {
                Err(format!("G2 or G7: the checker did not pass every history:\n{said}{complaint}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Answer, Operation};

    /// A put of 1, and after it a read of `value`.
    fn check(checker: &Checker, value: i64) -> Result<u64, String> {
        let operation = |call, kind, value| Operation {
            history: "a".into(),
            call,
            returned: call + 1,
            kind,
            outcome: Answer::Acknowledged,
            value,
            ..Operation::default()
        };
        let operations = vec![operation(0, "put", 1), operation(2, "get", value)];
        let folder = tempfile::tempdir().unwrap();
        checker.check(&Records { operations, ..Records::default() }, &folder.path().join("history"))
    }

    #[test]
    fn only_a_checker_that_names_every_history_passes_them() {
        assert!(check(&Checker("true".into()), 1).unwrap_err().contains("did not pass"));
        assert!(check(&Checker("/no/checker".into()), 1).unwrap_err().contains("does not run"));
        if let Some(checker) = Checker::from_environment() {
            assert_eq!(check(&checker, 1), Ok(1));
            assert!(check(&checker, 0).unwrap_err().contains("not linearizable: a"));
        }
    }
}
