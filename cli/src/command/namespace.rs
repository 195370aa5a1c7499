//! `ns`: namespaces and their rules.

use std::time::Duration;

use clap::Subcommand;
use foreshore::units::format_duration;
use foreshore::{Error, Mode, Namespace, Result};
use foreshore_json::options::{NamespaceOptions, RuleOptions};
use foreshore_json::reports;

use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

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
    /// Delete a namespace and all its items
    Drop { ns: String },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, name, position) = match command {
        Command::List => return list(session, db.namespaces().await?),
        Command::Show { ns } => return show(session, db.namespace(&ns).await?),
        Command::Create { ns, options, rules } => {
            ("created", ns.clone(), db.create_namespace(options.namespace(ns, rules)).await?)
        }
        Command::Alter { ns, rules } => {
            let rules = rules.rules();
            if rules.is_empty() {
                return Err(Error::invalid("nothing to alter; `ns alter --help` lists the rules"));
            }
            ("altered", ns.clone(), db.alter_namespace(&ns, rules).await?)
        }
        Command::Drop { ns } => ("dropped", ns.clone(), db.drop_namespace(&ns).await?),
    };
    let object = reports::changed(&name, position);
    session.report(format_args!("{done} namespace {name}"), object)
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
    let if_stamped = |rule: String| (mode == Mode::Timestamp).then_some(rule);
    Table::print_fields(&[
        ("name", Some(name)),
        ("mode", Some(mode.to_string())),
        ("format", Some(format.to_string())),
        ("ttl", Some(bound(rules.ttl))),
        ("policy", Some(rules.policy.unwrap_or("none".into()))),
        ("max-future", if_stamped(format_duration(rules.max_future))),
        ("accept-window", if_stamped(bound(rules.accept_window))),
        ("purge-after", if_stamped(bound(rules.purge_after))),
        ("retention", if_stamped(bound(rules.retention))),
        ("require-timestamp", if_stamped(rules.require_timestamp.to_string())),
        ("horizon", horizon.map(|horizon| horizon.to_string())),
    ])
}
