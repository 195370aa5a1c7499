//! `foreshore plugin test`: a project's cases, on a core that exists only for them.
//!
//! Nothing is simulated. The component is deployed and used through the public `Db`, so scopes,
//! limits and rollback are those of production. Each case gets its namespaces anew.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use foreshore::admin::NewNamespace;
use foreshore::catalog::PluginSettings;
use foreshore::{Call, Db, Error, Put, Query, Result, Rule, Scope, limits};
use foreshore_core::{Core, CoreOptions};
use foreshore_host::{Component, Limits, Sandbox};
use futures::TryStreamExt;
use serde_json::json;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::build;
use super::cases::{Action, Case, Given, Suite};
use super::compare::{self, Items};
use super::users::Users;
use crate::session::Session;
use crate::{input, output};

/// The name that the component is deployed under.
const PLUGIN: &str = "tested";

/// Enough to compile a component that holds an interpreter.
const TIMEOUT: Duration = Duration::from_mins(10);

/// Tests `component`, or else what the project in `dir` builds.
pub async fn test(session: &Session, dir: &Path, component: Option<PathBuf>) -> Result<()> {
    let suite = Suite::load(&dir.join("cases.toml"))?;
    let component = component.map_or_else(|| build_one(dir), Ok)?;
    run(session, &suite, input::read_file(&component, limits::PLUGIN)?.into()).await
}

fn build_one(dir: &Path) -> Result<PathBuf> {
    let [component] = build::build(dir, None)?.try_into().map_err(|_| {
        Error::invalid(format!("{} holds several plugins; name the folder of one", dir.display()))
    })?;
    Ok(component)
}

/// Reports on every case, and fails if one did.
async fn run(session: &Session, suite: &Suite, component: Bytes) -> Result<()> {
    show_plugin_logs();
    let folder = tempfile::TempDir::with_prefix("foreshore-test-")
        .map_err(|cause| Error::internal(format!("cannot make a temporary folder: {cause}")))?;
    let mut options = CoreOptions::new(folder.path());
    options.listen = (Ipv4Addr::LOCALHOST, 0).into();
    let core = Core::start(options).await?;
    let outcome = tokio::select! {
        outcome = run_cases(session, suite, component, folder.path()) => outcome,
        error = core.failed() => Err(error),
        // Signals are caught so that the temporary folder is removed.
        Ok(()) = tokio::signal::ctrl_c() => Err(Error::internal("interrupted")),
    };
    outcome.and(core.shutdown().await)
}

fn show_plugin_logs() {
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).without_time();
    let lines = lines.with_ansi(crate::logging::is_in_colour());
    let plugin_only = Targets::new().with_target("plugin", LevelFilter::DEBUG);
    tracing_subscriber::registry().with(lines.with_target(false)).with(plugin_only).init();
}

async fn run_cases(session: &Session, suite: &Suite, component: Bytes, core: &Path) -> Result<()> {
    let timeout = session.timeout.unwrap_or(TIMEOUT);
    let db = Db::connect_within(core, timeout).await?;
    let users = Users::new(&db, timeout).await?;
    let mut runner = Runner { db, users, suite, component, deployed: None, metric: None };
    let mut failed = 0;
    for case in &suite.cases {
        let faults = runner.run(case).await;
        let faults = faults.map_err(|error| error.context(format_args!("case {:?}", case.name)))?;
        failed += usize::from(!faults.is_empty());
        report(session, &case.name, &faults)?;
    }
    runner.db.close().await;
    let total = suite.cases.len();
    if failed > 0 {
        return Err(Error::plugin(format!("{failed} of {total} cases failed")));
    }
    output::note(format_args!("{total} of {total} cases passed"));
    Ok(())
}

fn report(session: &Session, name: &str, faults: &[String]) -> Result<()> {
    if session.json {
        return output::json(&json!({"case": name, "passed": faults.is_empty(), "faults": faults}));
    }
    output::line(format_args!("{:6}  {name}", if faults.is_empty() { "ok" } else { "FAILED" }))?;
    faults.iter().try_for_each(|fault| output::line(format_args!("{:8}{fault}", "")))
}

struct Runner<'a> {
    db: Db,
    users: Users,
    suite: &'a Suite,
    component: Bytes,
    deployed: Option<PluginSettings>,
    /// For single distances, which a core has no request for.
    metric: Option<Component>,
}

impl Runner<'_> {
    /// Returns the ways in which the case failed. An error means that it could not be set up.
    async fn run(&mut self, case: &Case) -> Result<Vec<String>> {
        self.fill(&case.given).await?;
        let outcome = match self.deploy(case).await {
            Ok(()) => {
                self.start_validating().await?;
                match &case.user {
                    None => self.act(&self.db.clone(), &case.action).await,
                    Some(claims) => {
                        let user = self.users.sign_in(claims.clone()).await?;
                        let outcome = self.act(&user, &case.action).await;
                        user.close().await;
                        outcome
                    }
                }
            }
            Err(refusal) => Err(refusal),
        };
        let mut faults = Vec::from_iter(compare::outcome(&case.expected, &outcome));
        if let Some(expected) = &case.items {
            let format = |ns: &str| self.suite.namespaces[ns].format;
            faults.extend(compare::items(expected, self.items().await?, format));
        }
        for ns in self.suite.namespaces.keys() {
            self.db.drop_namespace(ns).await?;
        }
        Ok(faults)
    }

    async fn fill(&self, given: &[Given]) -> Result<()> {
        for (ns, setup) in &self.suite.namespaces {
            let new = NewNamespace::new(ns).mode(setup.mode).format(setup.format);
            self.db.create_namespace(new).await?;
            for index in &setup.text_indexes {
                self.db.create_text_index(ns, index.clone()).await?;
            }
        }
        for Given { ns, id, key, value, timestamp } in given {
            let put = Put::new(ns, id, value.clone()).key(key.clone());
            let written = self.db.write(Put { timestamp: *timestamp, ..put }).await;
            written.map_err(|error| error.context(format_args!("given {ns}/{id}")))?;
        }
        // After the writes, because a horizon refuses older ones.
        for (ns, setup) in &self.suite.namespaces {
            if setup.purge_after.is_some() {
                self.db.alter_namespace(ns, vec![Rule::PurgeAfter(setup.purge_after)]).await?;
            }
        }
        Ok(())
    }

    async fn deploy(&mut self, case: &Case) -> Result<()> {
        let Suite { read, write, config, .. } = self.suite;
        let settings = PluginSettings {
            read: read.clone(),
            write: write.clone(),
            config: case.config.as_ref().or(config.as_ref()).map(|json| json.0.clone()),
            ..PluginSettings::default()
        };
        if self.deployed.as_ref() != Some(&settings) {
            self.db.deploy(PLUGIN, self.component.clone(), settings.clone()).await?;
            self.deployed = Some(settings);
        }
        Ok(())
    }

    async fn start_validating(&self) -> Result<()> {
        for (ns, setup) in &self.suite.namespaces {
            let schema = setup.schema.as_ref().map(|json| json.0.clone().into());
            let validator = setup.validator.as_ref().map(|name| format!("{PLUGIN}:{name}"));
            if schema.is_some() || validator.is_some() {
                let rules = vec![Rule::Schema(schema), Rule::Validator(validator)];
                self.db.alter_namespace(ns, rules).await?;
            }
        }
        Ok(())
    }

    /// `author` makes a call or a write.
    async fn act(&mut self, author: &Db, action: &Action) -> Result<Option<Bytes>> {
        match action {
            Action::Call { function, argument } => {
                Ok(Some(author.call(Call::new(PLUGIN, function, argument.clone())).await?.value))
            }
            Action::Write(write) => author.write(write.clone()).await.map(|_| None),
            Action::Measure { from, to } => {
                let metric = match &mut self.metric {
                    Some(metric) => metric,
                    none => none.insert(Sandbox::new(Limits::default())?.compile(&self.component)?),
                };
                let config = self.deployed.as_ref().and_then(|it| it.config.as_deref());
                let mut distances = Vec::new();
                metric.measurer(PLUGIN, config, "")?.distances(from, to, &mut distances)?;
                Ok(distances.first().map(|distance| distance.to_string().into()))
            }
            Action::Compact { ns } => {
                self.db.alter_namespace(ns, vec![Rule::Policy(Some(PLUGIN.into()))]).await?;
                let done = self.db.compact(ns).await;
                // Otherwise the background sweep could run the policy again before the items are read.
                self.db.alter_namespace(ns, vec![Rule::Policy(None)]).await?;
                done?.skipped.into_iter().next().map_or(Ok(None), |skipped| Err(skipped.error))
            }
        }
    }

    async fn items(&self) -> Result<Items> {
        let mut items = Items::new();
        for ns in self.suite.namespaces.keys() {
            let mut scan = self.db.scan(Query::scope(Scope::new(ns, "")));
            while let Some(item) = scan.try_next().await? {
                items.insert((ns.clone(), item.id, item.key), item.value);
            }
        }
        Ok(items)
    }
}
