//! The requests whose results cross as JSON, in the form of `--json`. Each is one entry below. Its
//! methods in Python and JavaScript pass the same name, and the same arguments in order.

use foreshore::admin::Admin;
use foreshore::user::NewIssuer;
use foreshore::{Aggregate, Db, Error, MemberOrder, NewSink, Result};
use foreshore_json::options::by_name;
use foreshore_json::{reports, results};
use futures::future::BoxFuture;
use futures::{Stream, StreamExt, TryStreamExt};
use serde_json::value::RawValue;

use crate::keywords::{self, Keywords};

pub type PendingJson = BoxFuture<'static, Result<Vec<u8>>>;

/// A request's arguments. Each method takes the next.
pub trait Arguments {
    type Error;

    fn string(&mut self) -> Result<String, Self::Error>;
    fn optional_string(&mut self) -> Result<Option<String>, Self::Error>;
    fn count(&mut self) -> Result<Option<u64>, Self::Error>;
    fn switch(&mut self) -> Result<bool, Self::Error>;
    fn keywords(&mut self) -> Result<Keywords, Self::Error>;
    fn convert(error: Error) -> Self::Error;
}

/// Declares a function that starts the named request, or gives None if it has no such request.
/// Each argument names the method of [`Arguments`] that reads it. After a `;` comes the pattern for
/// the request's option groups, which `keywords` lists.
macro_rules! requests {
    (
        $(#[$doc:meta])* $table:ident($db:ident);
        $($name:ident($($argument:ident: $read:ident),* $(; $options:pat)?) => $result:expr;)*
    ) => {
        $(#[$doc])*
        pub fn $table<A: Arguments>(
            $db: &Db,
            name: &str,
            arguments: &mut A,
        ) -> Result<Option<PendingJson>, A::Error> {
            let $db = $db.clone();
            let pending: PendingJson = match name {
                $(stringify!($name) => {
                    $(let $argument = arguments.$read()?;)*
                    $(let $options = keywords::$name(arguments.keywords()?).map_err(A::convert)?;)?
                    Box::pin(async move { serde_json::to_vec(&$result).map_err(not_json) })
                })*
                _ => return Ok(None),
            };
            Ok(Some(pending))
        }
    };
}

requests! {
    /// The requests that any member or user may make.
    ordinary(db);

    ready() => db.ready().await?;
    sync() => db.sync().await?;
    renew_token() => db.renew_token().await?;
    status() => reports::status(&db.status().await?, None);
    outbox() => list(db.outbox(), results::outbox_entry).await?;
    rejected() => list(db.rejected(), results::outbox_entry).await?;
    retry_rejected(entry: count) => db.retry_rejected(entry).await?;
    discard_rejected(entry: count) => db.discard_rejected(entry).await?;

    plan(scope: string; (select, order, scan)) =>
        db.explain(scan.apply(order.apply(select.query(scope.parse()?)?))).await?;
    aggregate(scope: string, statistics: string, field: optional_string; (select, scan, options)) => {
        let query = scan.apply(select.query(scope.parse()?)?);
        let field = field.map(|field| field.parse()).transpose()?;
        let asked = options.apply(Aggregate::parse(query, &statistics, field)?, None)?;
        let is_grouped = asked.group_by.is_some();
        raw(results::aggregated(&db.aggregate(asked).await?, is_grouped))?
    };
    delayed(failed: switch, limit: count) => {
        let tasks = if failed { db.failed_delayed() } else { db.delayed() };
        list(tasks.take(at_most(limit)), results::delayed).await?
    };
    cancel_delayed(id: string) => db.cancel_delayed(id.parse()?).await?;

    namespaces() => Vec::from_iter(db.namespaces().await?.iter().map(reports::namespace));
    namespace(name: string) => reports::namespace(&db.namespace(&name).await?);
    indexes() => Vec::from_iter(db.indexes().await?.iter().map(reports::index));
    wait_for_indexes(ns: string) => db.wait_for_indexes(&ns, None, |_| {}).await?.len();
}

requests! {
    /// The requests that take an administrator. They are apart so that a browser does not link them.
    administration(db);

    cluster_url() => db.cluster_url().await?;
    create_namespace(name: string; (options, rules)) =>
        db.create_namespace(options.namespace(name, rules)).await?;
    alter_namespace(name: string; rules) => db.alter_namespace(&name, rules.rules()).await?;
    drop_namespace(name: string) => db.drop_namespace(&name).await?;
    check_schema(ns: string, schema: optional_string, limit: count) => {
        let found = db.check_schema(&ns, schema.map(Into::into));
        list(found.take(at_most(limit)), results::violation).await?
    };
    create_index(ns: string, name: string; index) => db.administer(index.create(ns, name)?).await?;
    drop_index(ns: string, name: string) => db.drop_index(&ns, &name).await?;
    invite(name: string, role: string; (grant, shared, options)) => {
        let invite = options.invite(name, by_name(&role)?, grant.0, shared.grant)?;
        db.invite(invite).await?
    };
    create_token(name: string, role: string; (grant, shared, options, manage)) => {
        let mut new = options.token(name, by_name(&role)?, grant.0, shared.grant);
        new.manages = manage.manage;
        db.create_token_with(new).await?
    };
    replace_token(name: string; (options, overlap)) =>
        db.replace_token(options.replacement(name, overlap)).await?;
    members(; options) => {
        let page = db.list_members(options.query(MemberOrder::Name)).await?;
        Vec::from_iter(page.members.iter().map(reports::member))
    };
    set_grant(member: string; (grant, shared)) => {
        let (grant, shared_grant) = (grant.0, shared.grant);
        db.administer(Admin::SetGrant { member, grant, shared_grant }).await?
    };
    revoke(member: string) => db.revoke(&member).await?;
    shared_grant(name: string) => reports::shared_grant(&db.shared_grant(&name).await?);
    set_shared_grant(name: string; grant) =>
        db.set_shared_grant(&name, grant.0).await?;
    shared_grants() => Vec::from_iter(db.shared_grants().await?.iter().map(reports::shared_grant));
    remove_shared_grant(name: string) => db.remove_shared_grant(&name).await?;

    add_issuer(name: string, issuer: string, audience: string; (keys, grant)) =>
        db.add_issuer(keys.apply(NewIssuer::new(name, issuer, audience, grant.0))).await?;
    issuers() => Vec::from_iter(db.issuers().await?.iter().map(reports::issuer));
    remove_issuer(name: string) => db.remove_issuer(&name).await?;
    revoke_user(issuer: string, subject: string) => db.revoke_user(&issuer, &subject).await?;
    reinstate_user(issuer: string, subject: string) => db.reinstate_user(&issuer, &subject).await?;

    create_sink(name: string, scope: string, url: string; options) =>
        db.create_sink(options.apply(NewSink::new(name, scope.parse()?, url))).await?;
    sinks() => Vec::from_iter(db.sinks().await?.iter().map(reports::sink));
    dead_letters(sink: string) => list(db.dead_letters(&sink), results::dead_letter).await?;
    replay_sink(sink: string) => db.replay_sink(&sink).await?;
    discard_dead_letters(sink: string) => db.discard_dead_letters(&sink).await?;
    drop_sink(sink: string) => db.drop_sink(&sink).await?;
}

pub fn unknown(name: &str) -> Error {
    Error::internal(format!("there is no request {name:?}"))
}

fn at_most(limit: Option<u64>) -> usize {
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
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
