//! `ns`: namespaces and their rules.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use clap::Subcommand;
use foreshore::item_json::compact;
use foreshore::units::format_duration;
use foreshore::{Db, Error, Mode, Namespace, Result, Schema, Violation, limits};
use foreshore_json::options::{NamespaceOptions, RuleOptions, SchemaText};
use foreshore_json::{reports, results};
use futures::TryStreamExt;

use crate::session::Session;
use crate::table::{Table, or_dash};
use crate::{input, output};

#[derive(Subcommand)]
pub enum Command {
    /// Create a namespace
    Create {
        ns: String,
        #[command(flatten)]
        options: NamespaceOptions,
        #[command(flatten)]
        rules: RuleOptions,
    },
    /// List the namespaces
    List,
    /// Show a namespace's rules
    Show { ns: String },
    /// Change a namespace's rules for later writes
    Alter {
        ns: String,
        #[command(flatten)]
        rules: RuleOptions,
    },
    /// List the stored items that break a schema, and fail if there are any
    Check {
        ns: String,
        /// Try this JSON Schema in place of the namespace's own
        #[arg(long, value_name = "JSON|@FILE")]
        schema: Option<SchemaText>,
    },
    /// Delete a namespace and all its items
    Drop { ns: String },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, name, position) = match command {
        Command::List => return list(session, db.namespaces().await?),
        Command::Show { ns } => return show(session, db.namespace(&ns).await?),
        Command::Check { ns, schema } => {
            let schema = read_schema(schema)?.and_then(SchemaText::schema);
            return check(session, &db, &ns, schema).await;
        }
        Command::Create { ns, options, mut rules } => {
            rules.schema = read_schema(rules.schema)?;
            ("created", ns.clone(), db.create_namespace(options.namespace(ns, rules)).await?)
        }
        Command::Alter { ns, mut rules } => {
            rules.schema = read_schema(rules.schema)?;
            let has_schema = rules.schema.as_ref().is_some_and(|it| it.0 != "none");
            let rules = rules.rules();
            if rules.is_empty() {
                return Err(Error::invalid("nothing to alter; `ns alter --help` lists the rules"));
            }
            let position = db.alter_namespace(&ns, rules).await?;
            if has_schema && !session.json {
                output::note(format_args!(
                    "stored items stay as they are; `ns check {ns}` lists those that break the schema"
                ));
            }
            ("altered", ns, position)
        }
        Command::Drop { ns } => ("dropped", ns.clone(), db.drop_namespace(&ns).await?),
    };
    let object = reports::changed(&name, position);
    session.report(format_args!("{done} namespace {name}"), object)
}

/// Takes the schema from the file that it names, if it names one. The `@` may be left out.
fn read_schema(given: Option<SchemaText>) -> Result<Option<SchemaText>> {
    let Some(SchemaText(text)) = given else { return Ok(None) };
    let argument = match &*text {
        "none" => return Ok(Some(SchemaText(text))),
        "true" | "false" => text,
        path if Path::new(path).is_file() => format!("@{path}"),
        _ => text,
    };
    input::json(OsStr::new(&argument), limits::SCHEMA, "the schema").map(SchemaText).map(Some)
}

async fn check(session: &Session, db: &Db, ns: &str, schema: Option<Schema>) -> Result<()> {
    let (mut found, mut count) = (db.check_schema(ns, schema), 0u64);
    while let Some(violation) = found.try_next().await? {
        count += 1;
        let Violation { id, key, cause } = &violation;
        if session.json {
            output::json_text(results::violation(&violation))?;
        } else {
            let key = if key.is_empty() {
                String::new()
            } else {
                format!(" key \"{}\"", key.escape_ascii())
            };
            output::line(format_args!("{id:?}{key}: {cause}"))?;
        }
    }
    if count > 0 {
        return Err(Error::invalid(format!("items of {ns:?} that break the schema: {count}")));
    }
    output::note(format_args!("every item of {ns} fits the schema"));
    Ok(())
}

fn list(session: &Session, namespaces: Vec<Namespace>) -> Result<()> {
    if session.json {
        return namespaces
            .iter()
            .try_for_each(|namespace| output::json(&reports::namespace(namespace)));
    }
    let mut table = Table::new(&["NAME", "MODE", "FORMAT", "TTL", "POLICY"]);
    for Namespace { name, mode, format, rules, .. } in namespaces {
        let ttl = or_dash(rules.ttl.map(format_duration));
        table.push([name, mode.to_string(), format.to_string(), ttl, or_dash(rules.policy)]);
    }
    table.print()
}

fn show(session: &Session, namespace: Namespace) -> Result<()> {
    if session.json {
        return output::json(&reports::namespace(&namespace));
    }
    let Namespace { name, mode, format, rules, horizon, .. } = namespace;
    let bound = |bound: Option<Duration>| bound.map_or("none".into(), format_duration);
    let schema = rules.schema.as_ref().map(|it| Vec::from_iter(compact(it.as_str().as_bytes())));
    let if_stamped = |rule: String| (mode == Mode::Timestamp).then_some(rule);
    Table::print_fields(&[
        ("name", Some(name)),
        ("mode", Some(mode.to_string())),
        ("format", Some(format.to_string())),
        ("ttl", Some(bound(rules.ttl))),
        ("policy", Some(rules.policy.unwrap_or("none".into()))),
        ("schema", Some(schema.map_or("none".into(), |it| String::from_utf8_lossy(&it).into()))),
        ("validator", Some(rules.validator.unwrap_or("none".into()))),
        ("max-future", if_stamped(format_duration(rules.max_future))),
        ("accept-window", if_stamped(bound(rules.accept_window))),
        ("purge-after", if_stamped(bound(rules.purge_after))),
        ("retention", if_stamped(bound(rules.retention))),
        ("require-timestamp", if_stamped(rules.require_timestamp.to_string())),
        ("horizon", horizon.map(|horizon| horizon.to_string())),
    ])
}
