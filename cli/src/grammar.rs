//! Turns the words of a command line, and of any `--config` file, into an [`Invocation`].

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser};
use foreshore::{Error, Result};

use crate::command::Command;
use crate::session::Session;
use crate::suggest::Named;
use crate::{config, examples, input};

/// A database with one authoritative core and live copies at the edge
#[derive(Parser)]
#[command(name = "foreshore", version, max_term_width = 100)]
#[command(after_help = "To try it out, run `foreshore dev`.")]
pub struct Invocation {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub session: Session,
    #[arg(skip)]
    pub named: Named,
}

pub fn grammar() -> clap::Command {
    examples::add_to(with_negative_numbers(Invocation::command()), "")
}

/// No flag starts with a digit, so `-5` is a value wherever it stands.
fn with_negative_numbers(command: clap::Command) -> clap::Command {
    let allow = |arg: clap::Arg| {
        let takes_values = arg.get_action().takes_values();
        arg.allow_negative_numbers(takes_values)
    };
    command.mut_args(allow).mut_subcommands(with_negative_numbers)
}

/// clap does not take `-1e-5` for a number. Allowing any value that starts with a hyphen would also
/// let a misspelt flag through, so that is done only for a line that has such a number.
fn grammar_for(words: &[OsString]) -> clap::Command {
    let has_signed_exponent = |word: &str| {
        word.starts_with('-') && word[1..].contains(['-', '+']) && word.parse::<f64>().is_ok()
    };
    if !words.iter().filter_map(|word| word.to_str()).any(has_signed_exponent) {
        return grammar();
    }
    let allow = |arg: clap::Arg| arg.allow_hyphen_values(true);
    grammar()
        .mut_subcommand("put", |put| put.mut_arg("value", allow))
        .mut_subcommand("call", |call| call.mut_arg("argument", allow))
}

pub fn parse(mut words: Vec<OsString>) -> Result<Invocation> {
    let mut matches = grammar_for(&words).try_get_matches_from(&words).map_err(usage_error)?;
    if let Some(encoding) = matches.get_one("encoding") {
        input::ENCODING.get_or_init(|| *encoding);
    }
    if let Some((node @ ("core" | "edge"), given)) = matches.subcommand()
        && let Some(file) = given.get_one::<PathBuf>("config").cloned()
    {
        let grammar = grammar();
        let node = grammar.find_subcommand(node).expect("it was just parsed");
        words.extend(config::flags(&file, node, given)?);
        matches = grammar.try_get_matches_from(words).map_err(|error| {
            let error = usage_error(error);
            Error::invalid(error.message().lines().next().unwrap_or_default())
                .context(file.display())
        })?;
    }
    let invocation = Invocation::from_arg_matches(&matches).map_err(usage_error)?;
    Ok(Invocation { named: Named::in_line(&matches), ..invocation })
}

/// Help and the version are printed here and now. Anything else quotes the user's words, so it is
/// reported as other errors are, with control characters escaped.
fn usage_error(error: clap::Error) -> Error {
    match error.render().to_string().strip_prefix("error: ") {
        Some(message) => Error::invalid(message.trim_end()),
        None => error.exit(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(line: &str) -> Result<()> {
        parse(["foreshore"].into_iter().chain(line.split(' ')).map(Into::into).collect()).map(drop)
    }

    #[test]
    fn the_grammar_is_consistent() {
        grammar().debug_assert();
    }

    #[test]
    fn global_flags_go_anywhere() {
        assert_eq!(check("--json member --node dir list --timeout 2s"), Ok(()));
    }

    #[test]
    fn negative_numbers_are_values() {
        assert_eq!(check("put ns -1 -2.5 --key -3 --timestamp -4"), Ok(()));
        assert_eq!(check("put ns id --key k -1.5e-3 --json"), Ok(()));
        assert_eq!(check("call plugin function -1e+9"), Ok(()));
        assert!(check("put ns id --if-absnet").is_err());
    }

    #[test]
    fn flags_that_contradict_each_other_are_refused() {
        for line in [
            "put ns id 1 --if-absent --if-version 0000000000000001-1",
            "delete ns id --key k --all",
            "delete ns id --all --from a",
            "delete ns id --to b --if-version 0000000000000001-1",
            "get ns id --read local --max-stale 1s",
            "watch ns --with-state --from 0000000000000001-1",
        ] {
            assert!(check(line).unwrap_err().message().contains("cannot be used with"), "{line}");
        }
    }
}
