//! The requests whose results cross as JSON, in the form of `--json`. Each is one entry below, and
//! its method in `aio.py` passes the same name and arguments to `_request`.

use foreshore::admin::Admin;
use foreshore::user::NewIssuer;
use foreshore::{Aggregate, Db, Error, MemberOrder, NewSink, Result};
use foreshore_json::options::by_name;
use foreshore_json::{reports, results};
use futures::{Stream, StreamExt, TryStreamExt};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use serde_json::value::RawValue;

use crate::arguments::Scan;
use crate::errors::raised;
use crate::keywords;
use crate::task::Task;

/// After a `;` comes the pattern for the request's option groups, which `keywords` lists.
macro_rules! requests {
    ($db:ident; $($name:ident($($argument:ident: $type:ty),* $(; $options:pat)?) => $result:expr;)*) => {
        pub fn start($db: Db, name: &str, arguments: &Bound<PyTuple>) -> PyResult<Task> {
            let mut indexes = 0..;
            let mut next = || arguments.get_item(indexes.next().unwrap_or_default());
            match name {
                $(stringify!($name) => {
                    $(let $argument: $type = next()?.extract()?;)*
                    $(let $options = keywords::$name(next()?.extract()?)?;)?
                    Ok(Task::new(async move { serde_json::to_vec(&$result).map_err(not_json) }))
                })*
                _ => Err(raised(Error::internal(format!("there is no request {name:?}")))),
            }
        }
    };
}

requests! {
    db;
    ready() => db.ready().await?;
    sync() => db.sync().await?;
    renew_token() => db.renew_token().await?;
    cluster_url() => db.cluster_url().await?;
    status() => reports::status(&db.status().await?, None);
    outbox() => list(db.outbox(), results::outbox_entry).await?;
    rejected() => list(db.rejected(), results::outbox_entry).await?;
    retry_rejected(entry: Option<u64>) => db.retry_rejected(entry).await?;
    discard_rejected(entry: Option<u64>) => db.discard_rejected(entry).await?;

    plan(scan: Scan) => db.explain(scan.0).await?;
    aggregate(scope: String, statistics: String, field: Option<String>; (select, scan, options)) => {
        let query = scan.apply(select.query(scope.parse()?)?);
        let field = field.map(|field| field.parse()).transpose()?;
        let asked = options.apply(Aggregate::parse(query, &statistics, field)?, None)?;
        let is_grouped = asked.group_by.is_some();
        raw(results::aggregated(&db.aggregate(asked).await?, is_grouped))?
    };
    delayed(failed: bool, limit: Option<usize>) => {
        let tasks = if failed { db.failed_delayed() } else { db.delayed() };
        list(tasks.take(limit.unwrap_or(usize::MAX)), results::delayed).await?
    };
    cancel_delayed(id: String) => db.cancel_delayed(id.parse()?).await?;

    namespaces() => Vec::from_iter(db.namespaces().await?.iter().map(reports::namespace));
    namespace(name: String) => reports::namespace(&db.namespace(&name).await?);
    create_namespace(name: String; (options, rules)) =>
        db.create_namespace(options.namespace(name, rules)).await?;
    alter_namespace(name: String; rules) => db.alter_namespace(&name, rules.rules()).await?;
    drop_namespace(name: String) => db.drop_namespace(&name).await?;
    indexes() => Vec::from_iter(db.indexes().await?.iter().map(reports::index));
    check_schema(ns: String, schema: Option<String>, limit: Option<usize>) => {
        let found = db.check_schema(&ns, schema.map(Into::into));
        list(found.take(limit.unwrap_or(usize::MAX)), results::violation).await?
    };
    create_index(ns: String, name: String; index) => db.administer(index.create(ns, name)?).await?;
    drop_index(ns: String, name: String) => db.drop_index(&ns, &name).await?;
    wait_for_indexes(ns: String) => db.wait_for_indexes(&ns, None, |_| {}).await?.len();
    invite(name: String, role: String; (grant, shared, options)) => {
        let invite = options.invite(name, by_name(&role)?, grant.0, shared.grant)?;
        db.invite(invite).await?
    };
    create_token(name: String, role: String; (grant, shared, options, manage)) => {
        let mut new = options.token(name, by_name(&role)?, grant.0, shared.grant);
        new.manages = manage.manage;
        db.create_token_with(new).await?
    };
    replace_token(name: String; (options, overlap)) =>
        db.replace_token(options.replacement(name, overlap)).await?;
    members(; options) => {
        let page = db.list_members(options.query(MemberOrder::Name)).await?;
        Vec::from_iter(page.members.iter().map(reports::member))
    };
    set_grant(member: String; (grant, shared)) => {
        let (grant, shared_grant) = (grant.0, shared.grant);
        db.administer(Admin::SetGrant { member, grant, shared_grant }).await?
    };
    revoke(member: String) => db.revoke(&member).await?;
    shared_grant(name: String) => reports::shared_grant(&db.shared_grant(&name).await?);
    set_shared_grant(name: String; grant) =>
        db.set_shared_grant(&name, grant.0).await?;
    shared_grants() => Vec::from_iter(db.shared_grants().await?.iter().map(reports::shared_grant));
    remove_shared_grant(name: String) => db.remove_shared_grant(&name).await?;

    add_issuer(name: String, issuer: String, audience: String; (keys, grant)) =>
        db.add_issuer(keys.apply(NewIssuer::new(name, issuer, audience, grant.0))).await?;
    issuers() => Vec::from_iter(db.issuers().await?.iter().map(reports::issuer));
    remove_issuer(name: String) => db.remove_issuer(&name).await?;
    revoke_user(issuer: String, subject: String) => db.revoke_user(&issuer, &subject).await?;
    reinstate_user(issuer: String, subject: String) => db.reinstate_user(&issuer, &subject).await?;

    create_sink(name: String, scope: String, url: String; options) =>
        db.create_sink(options.apply(NewSink::new(name, scope.parse()?, url))).await?;
    sinks() => Vec::from_iter(db.sinks().await?.iter().map(reports::sink));
    dead_letters(sink: String) => list(db.dead_letters(&sink), results::dead_letter).await?;
    replay_sink(sink: String) => db.replay_sink(&sink).await?;
    discard_dead_letters(sink: String) => db.discard_dead_letters(&sink).await?;
    drop_sink(sink: String) => db.drop_sink(&sink).await?;
}

async fn list<T>(
    stream: impl Stream<Item = Result<T>>,
    to_json: fn(&T) -> Vec<u8>,
) -> Result<Vec<Box<RawValue>>> {
    stream.map(|next| raw(to_json(&next?))).try_collect().await
}

fn raw(json: Vec<u8>) -> Result<Box<RawValue>> {
    serde_json::from_slice(&json).map_err(not_json)
}

fn not_json(cause: serde_json::Error) -> Error {
    Error::internal(format!("the result is not JSON: {cause}"))
}
