//! The JSON form of reports on nodes, members and the catalog.

use std::time::Duration;

use foreshore_model::catalog::Plugin;
use foreshore_model::cluster::DiskUse;
use foreshore_model::plugin::Usage;
use foreshore_model::units::format_duration;
use foreshore_model::user::{IssuerStatus, KeySource};
use foreshore_model::{
    FilteredScopes, Fleet, Grant, Index, IndexStatus, MemberStatus, Namespace, NewSink, Position,
    Scopes, SharedGrant, SinkStatus, Status, VectorIndex,
};
use serde_json::{Value, json};

/// To the millisecond.
fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1e3
}

/// Each as it would be written in a grant.
pub fn scopes(scopes: &Scopes) -> Value {
    scopes.iter().map(ToString::to_string).collect()
}

/// Each as a scope and a filter, as `--read-where` takes them.
pub fn filtered_scopes(filtered: &FilteredScopes) -> Value {
    filtered.iter().map(|it| json!([it.scope().to_string(), it.filter_text()])).collect()
}

pub fn grant(Grant { read, write, call, read_where, write_where }: &Grant) -> Value {
    let mut object = json!({"read": scopes(read), "write": scopes(write), "call": call});
    for (name, filtered) in [("read_where", read_where), ("write_where", write_where)] {
        if !filtered.is_empty() {
            object[name] = filtered_scopes(filtered);
        }
    }
    object
}

pub fn shared_grant(shared: &SharedGrant) -> Value {
    let SharedGrant { name, members, tickets, .. } = shared;
    json!({"name": name, "grant": grant(&shared.grant), "members": members, "tickets": tickets})
}

pub fn issuer(IssuerStatus { issuer, problem, users }: &IssuerStatus) -> Value {
    let (source, url) = match &issuer.source {
        KeySource::Discovery => ("discovery", None),
        KeySource::Url(url) => ("url", Some(url)),
        KeySource::Fixed => ("fixed", None),
    };
    let keys = issuer.keys.iter().map(|it| json!({"kid": it.id, "alg": it.material.algorithm()}));
    let revoked = std::collections::BTreeSet::from_iter(issuer.revoked.values());
    json!({
        "name": issuer.name,
        "issuer": issuer.issuer,
        "audience": issuer.audience,
        "source": source,
        "jwks_url": url,
        "keys": Vec::from_iter(keys),
        "grant": grant(&issuer.grant),
        "revoked": revoked,
        "users": users,
        "problem": problem,
    })
}

/// The answer to a change of the catalog's entry with this name.
pub fn changed(name: &str, position: Position) -> Value {
    json!({"name": name, "position": position})
}

pub fn ticket(ticket: &str) -> Value {
    json!({"ticket": ticket})
}

pub fn token(token: &str) -> Value {
    json!({"token": token})
}

pub fn status(status: &Status, disk: Option<&DiskUse>) -> Value {
    json!({
        "name": status.name,
        "role": status.role,
        "version": status.version,
        "position": status.position,
        "connected": status.connected,
        "upstream": status.upstream,
        "transport": status.transport,
        "client_transport": status.client_transport,
        "lag": status.lag.map(seconds),
        "pending": status.pending,
        "rejected": status.rejected,
        "scopes": scopes(&status.scopes),
        "filtered": filtered_scopes(&status.filtered),
        "copy": status.copy,
        "disk": disk,
        "problem": status.problem,
        "fleet": status.fleet.as_ref().map(fleet),
    })
}

fn fleet(fleet: &Fleet) -> Value {
    json!({
        "edges": fleet.edges(),
        "connected": fleet.connected(),
        "level": fleet.level,
        "behind": fleet.behind,
        "silent": fleet.silent,
        "unknown": fleet.unknown,
        "with_problem": fleet.with_problem,
        "with_rejected": fleet.with_rejected,
        "pending": fleet.pending,
        "rejected": fleet.rejected,
        "worst_lag": fleet.worst_lag.map(seconds),
        "unknown_lags": fleet.unknown_lags,
    })
}

pub fn member(member: &MemberStatus) -> Value {
    let report = member.report.as_ref();
    json!({
        "name": member.name,
        "role": member.role,
        "grant": grant(&member.grant),
        "shared_grant": member.shared_grant,
        "ephemeral": member.lapses_after.is_some(),
        "bearer": member.is_bearer,
        "manages": member.manages,
        "expires_at": member.expires_at,
        "last_seen": member.last_seen,
        "connected": member.connected,
        "state": member.state,
        "lag": report.and_then(|report| report.lag).map(seconds),
        "version": report.map(|report| &report.version),
        "upstream": report.and_then(|report| report.upstream.as_ref()),
        "upstream_name": report.and_then(|report| report.upstream_name.as_ref()),
        "pending": report.map(|report| report.pending),
        "rejected": report.map(|report| report.rejected),
        "problem": report.and_then(|report| report.problem.as_ref()),
    })
}

pub fn namespace(Namespace { name, mode, format, rules, horizon, .. }: &Namespace) -> Value {
    json!({
        "name": name,
        "mode": mode,
        "format": format,
        "ttl": rules.ttl.map(format_duration),
        "policy": rules.policy,
        "schema": rules.schema.as_ref().and_then(|it| it.as_str().parse::<Value>().ok()),
        "validator": rules.validator,
        "max_future": format_duration(rules.max_future),
        "accept_window": rules.accept_window.map(format_duration),
        "purge_after": rules.purge_after.map(format_duration),
        "retention": rules.retention.map(format_duration),
        "require_timestamp": rules.require_timestamp,
        "horizon": horizon,
    })
}

/// Not every caller may know of its `usage`.
pub fn plugin(plugin: &Plugin, usage: Option<Usage>) -> Value {
    let Plugin { name, hash, kind, functions, settings, deployed_at, replaced } = plugin;
    json!({
        "name": name,
        "kind": kind,
        "hash": hash,
        "functions": functions,
        "read": scopes(&settings.read),
        "write": scopes(&settings.write),
        "as_owner": settings.as_owner,
        "config": settings.config,
        "deployed_at": deployed_at,
        "replaced": Vec::from_iter(replaced.iter().map(|old| &old.plugin.hash)),
        "calls": usage.map(|usage| usage.calls),
        "errors": usage.map(|usage| usage.errors),
        "seconds": usage.map(|usage| usage.time.as_secs_f64()),
    })
}

pub fn index(
    IndexStatus { ns, index, stage, items, built, unfit, problem }: &IndexStatus,
) -> Value {
    let mut object = match index {
        Index::Vector(VectorIndex { dim, metric, quantise, .. }) => json!({
            "dim": dim, "metric": metric, "quantise": quantise,
            "items": items, "built": built, "unfit": unfit,
        }),
        Index::Field(index) => json!({"field": index.fields()}),
        Index::Text(index) => json!({
            "text": index.fields, "language": index.language.as_deref().unwrap_or("none"),
            "items": items, "built": built,
        }),
        _ => json!({}),
    };
    (object["ns"], object["name"]) = (json!(ns), json!(index.name()));
    (object["stage"], object["problem"]) = (json!(stage), json!(problem));
    object
}

pub fn sink(status: &SinkStatus) -> Value {
    let NewSink { name, scope, url, attempts, dead_limit, .. } = &status.settings;
    json!({
        "name": name,
        "scope": scope,
        "url": url,
        "attempts": attempts,
        "dead_limit": dead_limit,
        "position": status.position,
        "dead": status.dead,
        "dead_bytes": status.dead_bytes,
        "replaying": status.is_replaying,
        "gaps": status.gaps,
        "problem": status.problem,
    })
}
