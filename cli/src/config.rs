//! A node's `--config` file. Each setting is turned into the flag of the same name, so the two
//! cannot drift apart.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use foreshore::limits::Limit;
use foreshore::{Error, Result};
use toml::{Spanned, Value};

use crate::input;
use crate::suggest::nearest;

const CONFIG: Limit = Limit { what: "config file", unit: "bytes", max: 8 << 20 };

/// The flags of `node` that the file sets and the command line has not `given`.
pub fn flags(file: &Path, node: &Command, given: &ArgMatches) -> Result<Vec<OsString>> {
    // A file that was copied out of a manual may still have its fences.
    let text = input::read_lines(file, CONFIG)?;
    let text = Vec::from_iter(text.lines().map(|it| if it.starts_with("```") { "" } else { it }));
    let text = text.join("\n");
    let refuse = |offset: usize, why: &str| {
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        Error::invalid(format!("{}, line {line}: {why}", file.display()))
    };
    // The parser's own report quotes the line, which may hold a ticket.
    let settings: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
        let offset = error.span().unwrap_or_default().start;
        refuse(offset, lookalike_near(&text, offset).unwrap_or(error.message()))
    })?;

    let folder = file.parent().unwrap_or(file);
    let (mut flags, mut seen) = (Vec::new(), HashSet::new());
    for (key, value) in settings {
        let refuse = |error: Error| refuse(key.span().start, error.message());
        let name = &key.get_ref().replace('_', "-").to_lowercase();
        let setting = find_setting(node, name).map_err(refuse)?;
        if !seen.insert(setting.get_id()) {
            return Err(refuse(Error::invalid(format!("{name} is set twice"))));
        }
        let words = words(setting, value, folder).map_err(|error| refuse(error.context(name)))?;
        if given.value_source(setting.get_id().as_str()) != Some(ValueSource::CommandLine) {
            flags.extend(words);
        }
    }
    Ok(flags)
}

/// Names a character near `offset` that looks like TOML but is not, such as a curly quote.
fn lookalike_near(text: &str, offset: usize) -> Option<&'static str> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
    text[start..].lines().next()?.chars().find_map(|c| match c {
        '‘' | '’' | '“' | '”' => Some("it has curly quotes; retype them as \" or '"),
        _ if c.is_whitespace() && !c.is_ascii() => {
            Some("it has a no-break space; retype its spaces")
        }
        _ => None,
    })
}

fn find_setting<'a>(node: &'a Command, name: &str) -> Result<&'a Arg> {
    let settings = || node.get_arguments().filter(|arg| arg.get_id() != "config");
    settings().find(|arg| arg.get_long() == Some(name)).ok_or_else(|| {
        let known = Vec::from_iter(settings().filter_map(Arg::get_long));
        Error::invalid(match nearest(name, known.iter().copied()) {
            Some(meant) => format!("unknown setting {name:?}; did you mean {meant:?}?"),
            None => format!(
                "unknown setting {name:?}; `{}` takes {}",
                node.get_name(),
                known.join(", ")
            ),
        })
    })
}

/// The command-line words for a setting.
fn words(setting: &Arg, value: Value, folder: &Path) -> Result<Vec<OsString>> {
    let name = setting.get_long().unwrap_or_default();
    let expected = |what: &str, found: &Value| {
        Error::invalid(format!("expected {what}, found {}", found.type_str()))
    };
    let word = |value| match value {
        Value::String(text) => Ok(flag(name, &text, folder)),
        Value::Array(_) | Value::Table(_) => Err(expected("one value", &value)),
        scalar => Ok(flag(name, &scalar.to_string(), folder)),
    };
    if setting.get_num_args().is_some_and(|count| count.min_values() == 2) {
        let pairs = value.try_into::<Vec<[String; 2]>>();
        let pairs = pairs.map_err(|_| Error::invalid("expected a list of pairs of texts"))?;
        let words = |[first, second]: [String; 2]| [format!("--{name}"), first, second];
        return Ok(pairs.into_iter().flat_map(words).map(OsString::from).collect());
    }
    match (value, setting.get_action()) {
        (Value::Boolean(on), ArgAction::SetTrue) => {
            Ok(Vec::from_iter(on.then(|| format!("--{name}").into())))
        }
        (other, ArgAction::SetTrue) => Err(expected("true or false", &other)),
        (Value::Array(list), ArgAction::Append) => list.into_iter().map(word).collect(),
        (one, _) => Ok(vec![word(one)?]),
    }
}

/// Paths count from the file's folder, so that it means the same from wherever it is named.
fn flag(name: &str, value: &str, folder: &Path) -> OsString {
    let (mark, value) = match (name, value.strip_prefix('@')) {
        ("backup-to", _) if value.contains(':') || value.starts_with("~/") => ("", value.into()),
        (
            "data"
            | "backup-to"
            | "backup-passphrase-file"
            | "http-cert"
            | "http-key"
            | "token-file",
            _,
        ) => ("", folder.join(value).into_os_string()),
        ("join", Some(path)) => ("@", folder.join(path).into_os_string()),
        _ => ("", value.into()),
    };
    OsString::from_iter([format!("--{name}={mark}").into(), value])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grammar::grammar;

    /// The flags that `content` adds to `edge --listen`, with the file's folder as `DIR`.
    fn added(content: impl AsRef<[u8]>) -> Result<String> {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("edge.toml");
        std::fs::write(&file, content).unwrap();
        let edge = grammar().find_subcommand("edge").unwrap().clone();
        let given = edge.clone().get_matches_from(["edge", "--config=x", "--listen=127.0.0.1:1"]);
        let flags = flags(&file, &edge, &given)?.join(" ".as_ref());
        Ok(flags.to_string_lossy().replace(&*folder.path().to_string_lossy(), "DIR"))
    }

    #[test]
    fn a_setting_that_takes_two_values_is_a_list_of_pairs() {
        let pairs = added("follow-where = [['a', 'n=1'], ['b', 'n=2']]").unwrap();
        assert_eq!(pairs, "--follow-where a n=1 --follow-where b n=2");
        let refusal = added("follow-where = ['a', 'n=1']").unwrap_err();
        assert!(refusal.message().contains("a list of pairs"), "{refusal}");
    }

    #[test]
    fn settings_become_flags_unless_the_flag_was_given() {
        let content =
            "listen = '127.0.0.1:2'\nfollow = ['a', 'b']\nupstream = 'c:1'\noutbox-limit = 9";
        assert_eq!(
            added(content).unwrap(),
            "--follow=a --follow=b --outbox-limit=9 --upstream=c:1"
        );
    }

    #[test]
    fn a_setting_may_be_a_switch_a_fraction_or_a_time() {
        let switch = |name: &'static str| Arg::new(name).long(name).action(ArgAction::SetTrue);
        let valued = ["share", "since", "strict-mode"].map(|name| Arg::new(name).long(name));
        let node = Command::new("node").args([switch("on"), switch("off")]).args(valued);
        let file = tempfile::NamedTempFile::new().unwrap();
        let added = |content: &str| {
            std::fs::write(&file, content).unwrap();
            flags(file.path(), &node, &node.clone().get_matches_from(["node"]))
        };
        let content = "on = true\noff = false\nshare = 0.5\nsince = 2026-03-01T12:00:00Z\nStrict_Mode = false";
        let expected =
            ["--strict-mode=false", "--on", "--share=0.5", "--since=2026-03-01T12:00:00Z"];
        assert_eq!(added(content).unwrap(), expected);
        assert!(added("on = 'yes'").unwrap_err().message().contains("expected true or false"));
    }

    #[test]
    fn paths_count_from_the_files_folder() {
        assert_eq!(added("data = 'd'\njoin = '@t'").unwrap(), "--data=DIR/d --join=@DIR/t");
        assert_eq!(added("data = '/d'").unwrap(), "--data=/d");
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let content = "\u{feff}# shop\r\nfollow = 'café'\r\n";
        let utf16: Vec<u8> = content.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(added(content).unwrap(), "--follow=café");
        assert_eq!(added(content.replace('\n', "")).unwrap(), "--follow=café");
        assert_eq!(added("```toml\nfollow = 'café'\n```\n").unwrap(), "--follow=café");
        assert_eq!(added(utf16).unwrap(), "--follow=café");
    }

    #[test]
    fn a_mistake_names_its_line_and_never_the_ticket() {
        for (content, words) in [
            ("\nfolow = 'a'", "line 2: unknown setting \"folow\"; did you mean \"follow\"?"),
            ("log-max-age = '1d'\nlog_max_age = '2d'", "line 2: log-max-age is set twice"),
            ("\ndata\u{a0}= 'a'", "line 2: it has a no-break space"),
            ("data = “a”", "line 1: it has curly quotes"),
            ("config = 'other.toml'", "unknown setting"),
            ("data = ['a', 'b']", "line 1: data: expected one value, found array"),
            ("\n\njoin = SECRET", "line 3"),
        ] {
            let error = added(content).unwrap_err().to_string();
            assert!(error.contains(words) && !error.contains("SECRET"), "{error}");
        }
    }
}
