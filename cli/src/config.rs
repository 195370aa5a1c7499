//! A node's `--config` file. Each setting is turned into the flag of the same name, so the two
//! cannot drift apart.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, ArgAction, ArgMatches, Command};
use foreshore::limits::Limit;
use foreshore::{Error, Result};
use toml::{Spanned, Value};

use crate::input;

const CONFIG: Limit = Limit { what: "config file", unit: "bytes", max: 8 << 20 };

/// The flags of `node` that the file sets and the command line has not `given`.
pub fn flags(file: &Path, node: &Command, given: &ArgMatches) -> Result<Vec<OsString>> {
    let text = input::read_lines(file, CONFIG)?;
    let refuse = |offset: usize, why: &str| {
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        Error::invalid(format!("{}, line {line}: {why}", file.display()))
    };
    // The parser's own report quotes the line, which may hold a ticket.
    let settings: BTreeMap<Spanned<String>, Value> = toml::from_str(&text)
        .map_err(|error| refuse(error.span().unwrap_or_default().start, error.message()))?;

    let folder = file.parent().unwrap_or(file);
    let mut flags = Vec::new();
    for (key, value) in settings {
        let refuse = |error: Error| refuse(key.span().start, error.message());
        let name = key.get_ref();
        let setting = find_setting(node, name).map_err(refuse)?;
        let values = values(setting, value).map_err(|error| refuse(error.context(name)))?;
        if !given.contains_id(setting.get_id().as_str()) {
            flags.extend(values.iter().map(|value| flag(name, value, folder)));
        }
    }
    Ok(flags)
}

fn find_setting<'a>(node: &'a Command, name: &str) -> Result<&'a Arg> {
    let settings = || node.get_arguments().filter(|arg| arg.get_id() != "config");
    settings().find(|arg| arg.get_long() == Some(name)).ok_or_else(|| {
        let known = settings().filter_map(Arg::get_long).collect::<Vec<_>>().join(", ");
        Error::invalid(format!("unknown setting {name:?}; `{}` takes {known}", node.get_name()))
    })
}

fn values(setting: &Arg, value: Value) -> Result<Vec<String>> {
    let text = |value| match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        other => Err(Error::invalid(format!("expected a string, found {}", other.type_str()))),
    };
    match (value, setting.get_action()) {
        (Value::Array(list), ArgAction::Append) => list.into_iter().map(text).collect(),
        (one, _) => Ok(vec![text(one)?]),
    }
}

/// Paths count from the file's folder, so that it means the same from wherever it is named.
fn flag(name: &str, value: &str, folder: &Path) -> OsString {
    let (mark, value) = match (name, value.strip_prefix('@')) {
        ("data", _) => ("", folder.join(value).into_os_string()),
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
    fn settings_become_flags_unless_the_flag_was_given() {
        let content =
            "listen = '127.0.0.1:2'\nfollow = ['a', 'b']\nupstream = 'c:1'\noutbox-limit = 9";
        assert_eq!(
            added(content).unwrap(),
            "--follow=a --follow=b --outbox-limit=9 --upstream=c:1"
        );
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
        assert_eq!(added(utf16).unwrap(), "--follow=café");
    }

    #[test]
    fn a_mistake_names_its_line_and_never_the_ticket() {
        for (content, words) in [
            ("\nfolow = 'a'", "line 2: unknown setting \"folow\""),
            ("config = 'other.toml'", "unknown setting"),
            ("data = ['a', 'b']", "line 1: data: expected a string, found array"),
            ("\n\njoin = SECRET", "line 3"),
        ] {
            let error = added(content).unwrap_err().to_string();
            assert!(error.contains(words) && !error.contains("SECRET"), "{error}");
        }
    }
}
