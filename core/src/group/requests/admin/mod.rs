//! Changes to the catalog.

mod indexes;
mod issuers;
pub(crate) mod plugins;
pub(crate) mod sinks;

use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::validation::schemas;
use foreshore_engine::{IdempotencyKey, Txn};
use foreshore_model::admin::{Admin, NewNamespace, NewToken, ReplaceToken};
use foreshore_model::catalog::{Cluster, Plugin};
use foreshore_model::{Error, Namespace, Position, Priority, RequestId, Result, Rule, limits};
use foreshore_server::{RequestContext, blocking};
use foreshore_state::{Entry, Snapshot};

use super::{members, shared_grants, tokens};
use crate::group::Group;

impl Group {
    pub async fn administer(
        self: &Arc<Self>,
        change: Admin,
        request: RequestId,
        cx: RequestContext,
    ) -> Result<Position> {
        let checked = match &change {
            Admin::CreateNamespace(NewNamespace { rules, .. })
            | Admin::AlterNamespace { rules, .. } => {
                compile_schemas(rules.clone()).await?;
                None
            }
            Admin::Deploy { name, component, settings } => {
                Some(self.check_plugin(name.clone(), component.clone(), settings.clone()).await?)
            }
            _ => None,
        };
        let plugin = checked.as_ref().map(|checked| checked.plugin.clone()).unwrap_or_default();
        let evaluated = self.submit(cx.lane, cx.deadline, move |sequencer| {
            let author = &cx.caller.member.name;
            let key = IdempotencyKey::new(author, &request, &change);
            let outcome = sequencer.transact(author, Priority::Foreground, |txn| {
                txn.run_idempotent(Some(&key), |txn| {
                    tokens::check_may_make(&cx.caller.member, &change, txn.catalog())?;
                    apply(txn, change, plugin).map(|()| Bytes::new())
                })
            });
            match cx.context.repeat {
                true => sequencer.store_outcome(&key, outcome)?.into_result(),
                false => outcome,
            }
        });
        Ok(evaluated.await?.position)
    }
}

/// So that a schema that cannot be used is refused now, and not at the first write.
async fn compile_schemas(rules: Vec<Rule>) -> Result<()> {
    for rule in rules {
        if let Rule::Schema(Some(schema)) = rule {
            blocking(move || schemas::compile(&schema)).await?;
        }
    }
    Ok(())
}

/// `checked` is the plugin that a deploy brings.
pub fn apply(txn: &mut Txn<impl Snapshot>, change: Admin, checked: Plugin) -> Result<()> {
    match change {
        Admin::CreateNamespace(new) => create_namespace(txn, new),
        Admin::AlterNamespace { name, rules } => {
            limits::check_name("namespace", &name)?;
            let mut ns = txn.catalog().namespace(&name)?.clone();
            // Writes that were refused as too old stay refused, whatever `purge_after` becomes.
            ns.horizon = ns.horizon_at(txn.now());
            set_rules(txn, ns, rules)
        }
        Admin::DropNamespace { name } => {
            limits::check_name("namespace", &name).and_then(|()| txn.drop_namespace(&name))
        }
        Admin::CreateVectorIndex { ns, index } => indexes::create(txn, &ns, index),
        Admin::CreateFieldIndex { ns, name, field } => {
            indexes::create_on_field(txn, &ns, name, field)
        }
        Admin::CreateTextIndex { ns, index } => indexes::create_on_text(txn, &ns, index),
        Admin::DropIndex { ns, name } => indexes::drop(txn, &ns, &name),
        Admin::AddBearer { name, role, grant, secret_hash, shared_grant, expires, manages } => {
            let mut new = NewToken::new(name, role, grant).expires(expires);
            (new.shared_grant, new.manages) = (shared_grant, manages);
            tokens::add(txn, new, &secret_hash)
        }
        Admin::ReplaceBearer { name, secret_hash, expires, overlap } => {
            let replace = ReplaceToken::new(name).expires(expires).overlap(overlap);
            tokens::replace(txn, replace, &secret_hash)
        }
        Admin::SetGrant { member, grant, shared_grant } => {
            members::set_grant(txn, &member, (grant, shared_grant))
        }
        Admin::SetSharedGrant { name, grant } => shared_grants::set(txn, &name, grant),
        Admin::RemoveSharedGrant { name } => shared_grants::remove(txn, &name),
        Admin::Revoke { member } => members::revoke(txn, &member),
        Admin::AddIssuer { issuer, keys } => issuers::add(txn, issuer, keys),
        Admin::RemoveIssuer { name } => issuers::remove(txn, &name),
        Admin::RevokeUser { issuer, subject } => issuers::revoke_user(txn, &issuer, subject),
        Admin::ReinstateUser { issuer, subject } => issuers::reinstate_user(txn, &issuer, &subject),
        Admin::Deploy { component, .. } => plugins::deploy(txn, checked, component),
        Admin::RollBackPlugin { name } => plugins::roll_back(txn, &name),
        Admin::RemovePlugin { name } => plugins::remove(txn, &name),
        Admin::CreateSink { sink, key } => sinks::create(txn, sink, key),
        Admin::ReplaySink { name } => sinks::replay(txn, &name),
        Admin::DiscardDeadLetters { name } => {
            sinks::named(txn, &name).and_then(|it| txn.discard_dead_letters(&it))
        }
        Admin::DropSink { name } => sinks::named(txn, &name).and_then(|it| txn.drop_sink(&it)),
        Admin::Activate => {
            let cluster = Cluster::clone(&txn.catalog().cluster);
            txn.set_entry(Entry::Cluster, &Cluster { awaits_activation: false, ..cluster })
        }
    }
}

pub(crate) fn create_namespace(txn: &mut Txn<impl Snapshot>, new: NewNamespace) -> Result<()> {
    let NewNamespace { name, mode, format, rules } = new;
    limits::check_name("namespace", &name)?;
    if txn.catalog().find_namespace(&name).is_some() {
        return Err(Error::condition_failed(format!("namespace {name:?} exists already")));
    }
    let incarnation = txn.new_number()?;
    set_rules(txn, Namespace::new(name, mode, format, incarnation), rules)
}

fn set_rules(txn: &mut Txn<impl Snapshot>, mut ns: Namespace, rules: Vec<Rule>) -> Result<()> {
    rules.into_iter().try_for_each(|rule| ns.set(rule))?;
    ns.rules.policy.iter().try_for_each(|policy| plugins::check_policy(txn.catalog(), policy))?;
    plugins::check_validator(txn.catalog(), &ns)?;
    txn.set_namespace(ns)
}
