//! The catalog: namespaces, indexes, members and sinks.

use foreshore::admin::{Invite, NewNamespace};
use foreshore::units::parse_size;
use foreshore::{Error, Grant, NewSink, Rule, VectorIndex};
use foreshore_json::{reports, results};
use futures::TryStreamExt;
use pyo3::prelude::*;
use serde_json::Value;

use crate::handle::{Handle, duration, scopes, word};
use crate::task::Task;
use crate::{parse, raised};

#[pyclass(frozen, module = "foreshore._native")]
pub struct Administration(pub Py<Handle>);

/// Each is a name and a duration, or None to lift it.
fn rules(named: Vec<(String, Option<String>)>) -> PyResult<Vec<Rule>> {
    let rule = |(name, bound): (String, Option<String>)| {
        let bound = bound.as_deref().map(duration).transpose()?;
        Ok(match &*name {
            "ttl" => Rule::Ttl(bound),
            "retention" => Rule::Retention(bound),
            "accept_window" => Rule::AcceptWindow(bound),
            "purge_after" => Rule::PurgeAfter(bound),
            _ => {
                return Err(raised(Error::invalid(format!(
                    "{name:?} is not a rule of a namespace"
                ))));
            }
        })
    };
    named.into_iter().map(rule).collect()
}

#[pymethods]
impl Administration {
    #[new]
    fn new(handle: Py<Handle>) -> Self {
        Self(handle)
    }

    fn namespaces(&self) -> PyResult<Task> {
        self.0.get().task(async |db| {
            Ok(Value::from_iter(db.namespaces().await?.iter().map(reports::namespace)).to_string())
        })
    }

    fn create_namespace(
        &self,
        name: String,
        mode: &str,
        format: &str,
        named: Vec<(String, Option<String>)>,
    ) -> PyResult<Task> {
        let new =
            NewNamespace { name, mode: word(mode)?, format: word(format)?, rules: rules(named)? };
        self.0.get().task(async move |db| db.create_namespace(new).await.map(drop))
    }

    fn alter_namespace(
        &self,
        name: String,
        named: Vec<(String, Option<String>)>,
    ) -> PyResult<Task> {
        let rules = rules(named)?;
        self.0.get().task(async move |db| db.alter_namespace(&name, rules).await.map(drop))
    }

    fn create_index(
        &self,
        ns: String,
        name: String,
        field: Option<&str>,
        dim: Option<u32>,
        metric: Option<&str>,
    ) -> PyResult<Task> {
        match (parse(field)?, dim, parse(metric)?) {
            (Some(field), None, None) => self
                .0
                .get()
                .task(async move |db| db.create_field_index(&ns, &name, field).await.map(drop)),
            (None, Some(dim), Some(metric)) => {
                let index = VectorIndex::new(name, dim, metric);
                self.0
                    .get()
                    .task(async move |db| db.create_vector_index(&ns, index).await.map(drop))
            }
            _ => Err(raised(Error::invalid("an index takes a field, or else a dim and a metric"))),
        }
    }

    fn drop_index(&self, ns: String, name: String) -> PyResult<Task> {
        self.0.get().task(async move |db| db.drop_index(&ns, &name).await.map(drop))
    }

    fn wait_for_indexes(&self, ns: String) -> PyResult<Task> {
        self.0.get().task(async move |db| db.wait_for_indexes(&ns, None, |_| {}).await.map(drop))
    }

    fn invite(&self, name: String, role: &str, grant: [Vec<String>; 3]) -> PyResult<Task> {
        let [read, write, call] = grant;
        let grant = Grant {
            read: scopes(&read)?,
            write: scopes(&write)?,
            call: call.into_iter().collect(),
        };
        let invite = Invite::new(name, word(role)?, grant);
        self.0.get().task(async move |db| db.invite(invite).await)
    }

    fn create_sink(
        &self,
        name: String,
        scope: &str,
        url: String,
        attempts: Option<u32>,
        dead_limit: Option<&str>,
        allow_http: bool,
    ) -> PyResult<Task> {
        let mut sink = NewSink::new(name, scope.parse().map_err(raised)?, url);
        sink.dead_limit = dead_limit.map_or(Ok(sink.dead_limit), parse_size).map_err(raised)?;
        (sink.attempts, sink.allow_http) = (attempts.unwrap_or(sink.attempts), allow_http);
        self.0.get().task(async move |db| db.create_sink(sink).await)
    }

    fn sinks(&self) -> PyResult<Task> {
        self.0.get().task(async |db| {
            Ok(Value::from_iter(db.sinks().await?.iter().map(reports::sink)).to_string())
        })
    }

    fn dead_letters(&self, sink: String) -> PyResult<Task> {
        self.0.get().task(|db| {
            db.dead_letters(&sink).map_ok(|it| results::dead_letter(&it)).try_collect::<Vec<_>>()
        })
    }

    fn replay_sink(&self, sink: String) -> PyResult<Task> {
        self.0.get().task(async move |db| db.replay_sink(&sink).await.map(drop))
    }

    fn discard_dead_letters(&self, sink: String) -> PyResult<Task> {
        self.0.get().task(async move |db| db.discard_dead_letters(&sink).await.map(drop))
    }

    fn drop_sink(&self, sink: String) -> PyResult<Task> {
        self.0.get().task(async move |db| db.drop_sink(&sink).await.map(drop))
    }
}
