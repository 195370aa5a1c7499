//! `ns`: namespaces and their rules.

use std::time::Duration;

use clap::{Args, Subcommand};
use foreshore::admin::NewNamespace;
use foreshore::units::{format_duration, parse_duration};
use foreshore::{Error, Format, Mode, Namespace, Result, Rule};
use foreshore_json::reports;
use serde_json::json;

use crate::flags::{Bound, either};
use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

#[derive(Subcommand)]
pub enum Command {
    /// Create a namespace
    Create {
        ns: String,
        /// Who stamps writes: the core (serial), or the writer, so that edges can write offline
        #[arg(long, default_value = "serial")]
        #[arg(value_parser = either(["serial", "timestamp"], [Mode::Serial, Mode::Timestamp]))]
        mode: Mode,
        /// What the values are
        #[arg(long, default_value = "json")]
        #[arg(value_parser = either(["json", "bytes"], [Format::Json, Format::Bytes]))]
        format: Format,
        #[command(flatten)]
        rules: RuleFlags,
    },
    /// List the namespaces
    List,
    /// Show a namespace's rules
    Show { ns: String },
    /// Change a namespace's rules for later writes
    Alter {
        ns: String,
        #[command(flatten)]
        rules: RuleFlags,
    },
    /// Delete a namespace and all its items
    Drop { ns: String },
}

#[derive(Args)]
pub struct RuleFlags {
    /// The lifetime of items written without one, or `none`
    #[arg(long, value_name = "DURATION")]
    ttl: Option<Bound>,
    /// Refuse timestamps further ahead of the core's clock than this [at first: 1m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    max_future: Option<Duration>,
    /// Refuse timestamps older than this, or `none`
    #[arg(long, value_name = "DURATION")]
    accept_window: Option<Bound>,
    /// Forget deletes after this long, and so refuse older writes, or `none`
    #[arg(long, value_name = "DURATION")]
    purge_after: Option<Bound>,
    /// Free events once they are this old, and refuse older writes, or `none`
    #[arg(long, value_name = "DURATION")]
    retention: Option<Bound>,
    /// Refuse writes that bring no timestamp; =false lifts it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    require_timestamp: Option<bool>,
    /// The plugin that decides which items to keep, or `none`; `compact --dry-run` tries one first
    #[arg(long, value_name = "PLUGIN")]
    policy: Option<String>,
}

impl RuleFlags {
    fn into_rules(self) -> Vec<Rule> {
        let rules = [
            self.ttl.map(|ttl| Rule::Ttl(ttl.0)),
            self.max_future.map(Rule::MaxFuture),
            self.accept_window.map(|window| Rule::AcceptWindow(window.0)),
            self.purge_after.map(|age| Rule::PurgeAfter(age.0)),
            self.retention.map(|age| Rule::Retention(age.0)),
            self.require_timestamp.map(Rule::RequireTimestamp),
            self.policy.map(|name| Rule::Policy(Some(name).filter(|name| name != "none"))),
        ];
        rules.into_iter().flatten().collect()
    }
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, name, position) = match command {
        Command::List => return list(session, db.namespaces().await?),
        Command::Show { ns } => return show(session, db.namespace(&ns).await?),
        Command::Create { ns, mode, format, rules } => {
            let new = NewNamespace { name: ns.clone(), mode, format, rules: rules.into_rules() };
            ("created", ns, db.create_namespace(new).await?)
        }
        Command::Alter { ns, rules } => {
            let rules = rules.into_rules();
            if rules.is_empty() {
                return Err(Error::invalid("nothing to alter; `ns alter --help` lists the rules"));
            }
            ("altered", ns.clone(), db.alter_namespace(&ns, rules).await?)
        }
        Command::Drop { ns } => ("dropped", ns.clone(), db.drop_namespace(&ns).await?),
    };
    let object = json!({"name": name, "position": position});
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
