//! Checks that some row of JSON has each field that a flag names.
//!
//! Objects have no header, so a mistyped name shows only in that none of them has it. Left alone,
//! `--delete-when "stok != 0"` would delete every item.

use foreshore_json::fields::Object;
use foreshore_model::{Error, Result};
use serde_json::value::RawValue;

use crate::delete_when::DeleteWhen;
use crate::options::Options;
use crate::row::find_field;
use crate::text::{listed, shown};

#[derive(Default)]
pub struct Presence {
    /// The fields that no row has had so far, each with its flag.
    unseen: Vec<(&'static str, Vec<String>)>,
    rows: u64,
    /// The names in the first row, for a message.
    first: String,
    /// A field of the first row that holds a list of objects.
    wrapper: Option<String>,
}

const DELETE_WHEN: &str = "--delete-when";
/// Every row needs these, so `--optional` does not apply to them.
const REQUIRED: [&str; 3] = ["--id", "--key", "--timestamp"];

impl Presence {
    pub fn new(options: &Options, delete_when: Option<&DeleteWhen>) -> Self {
        let flags = [
            ("--id", options.id.as_slice()),
            ("--key", options.key.as_slice()),
            ("--timestamp", options.timestamp.as_slice()),
            ("--number", &options.number),
            ("--text", &options.text),
            ("--vector", &options.vector),
        ];
        let named = (flags.into_iter())
            .flat_map(|(flag, names)| names.iter().map(move |it| (flag, vec![it.trim().into()])));
        let tested = delete_when.into_iter().flat_map(DeleteWhen::paths);
        let unseen = named.chain(tested.map(|path| (DELETE_WHEN, path))).filter(|(flag, path)| {
            REQUIRED.contains(flag) || !options.optional.contains(&path.join("."))
        });
        Self { unseen: unseen.collect(), ..Self::default() }
    }

    pub fn has_unseen(&self) -> bool {
        !self.unseen.is_empty()
    }

    pub fn observe(&mut self, object: &Object) {
        self.rows += 1;
        if self.rows == 1 {
            let holds_rows = |json: &str| {
                json.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'))
            };
            let wrapper = object.0.iter().find(|(_, value)| holds_rows(value.get()));
            self.wrapper = wrapper.map(|(name, _)| shown(name));
            self.first = listed(object.names());
        }
        // A filter, unlike the other flags, takes a name only in its own case.
        self.unseen.retain(|(flag, path)| match *flag {
            DELETE_WHEN => !object.get(&path[0]).is_some_and(|json| has_path(json, &path[1..])),
            _ => find_field(object, &path[0]).is_none(),
        });
    }

    pub fn check(&self) -> Result<()> {
        let Some((flag, path)) = self.unseen.first().filter(|_| self.rows > 0) else {
            return Ok(());
        };
        let advice = match self.wrapper.as_ref().filter(|_| self.rows == 1) {
            _ if !REQUIRED.contains(flag) => {
                ". If that is no mistake, name it with --optional".into()
            }
            Some(list) => {
                format!(". If the rows are those inside {list}, pipe them in from `jq '.[{list}]'`")
            }
            None => String::new(),
        };
        Err(Error::invalid(format!(
            "{flag}: no row has a field {}; the first has {}{advice}",
            shown(&path.join(".")),
            self.first
        )))
    }
}

/// A path through a list may go on in any element.
fn has_path(json: &RawValue, path: &[String]) -> bool {
    let Some((name, rest)) = path.split_first() else { return true };
    let elements = serde_json::from_str(json.get()).unwrap_or_else(|_| vec![json]);
    let mut objects = elements.into_iter().filter_map(|it| Object::parse(it.get()).ok());
    objects.any(|object| object.get(name).is_some_and(|json| has_path(json, rest)))
}
