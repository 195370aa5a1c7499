//! The examples at the end of each command's help.

use clap::Command;

const EXAMPLES: &str = include_str!("examples.txt");

fn of(path: &str) -> impl Iterator<Item = &'static str> {
    EXAMPLES.lines().filter(move |line| format!("{line} ").starts_with(path))
}

/// `path` is the words that lead to `command`, with a space after each.
pub fn add_to(command: Command, path: &str) -> Command {
    let command = command.mut_subcommands(|inner| {
        let path = format!("{path}{} ", inner.get_name());
        add_to(inner, &path)
    });
    if path.is_empty() {
        return command;
    }
    let mut help = command.get_after_help().map(|own| format!("{own}\n\n")).unwrap_or_default();
    help += "Examples:";
    help.extend(of(path).map(|line| format!("\n  foreshore {line}")));
    command.after_help(help)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grammar::grammar;

    #[test]
    fn every_command_has_an_example_and_each_is_a_valid_line() {
        fn check(command: &Command, path: &str) {
            assert!(of(path).next().is_some(), "`{path}` has no example");
            for line in of(path) {
                let words = shlex::split(&format!("foreshore {line}")).unwrap();
                if let Err(error) = grammar().try_get_matches_from(words) {
                    panic!("{line}: {error}");
                }
            }
            command
                .get_subcommands()
                .for_each(|it| check(it, &format!("{path}{} ", it.get_name())));
        }
        grammar().get_subcommands().for_each(|it| check(it, &format!("{} ", it.get_name())));
    }
}
