//! `/metrics`, for Prometheus. Each scrape asks the node for its current state.

mod fleet;
mod scrape;

use axum::Extension;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use foreshore_model::plugin::{PluginReply, PluginRequest, Usage};
use foreshore_model::user::IssuerStatus;
use foreshore_model::{IndexStage, IndexStatus, Result, Role, SinkStatus, Status};
use foreshore_protocol::RequestKind;
use foreshore_protocol::requests;
use prometheus_client::encoding::prometheus_text;

use self::fleet::add_fleet;
use self::scrape::{Labels, Scrape};
use crate::connection::Connection;
use crate::failure::{Failure, HttpResult};
use crate::port::PortState;
use crate::request::{identify, no_token};

pub(crate) async fn metrics(
    Extension(Connection { port, .. }): Extension<Connection>,
    headers: HeaderMap,
) -> HttpResult {
    let identity = identify(&port, &headers).await?;
    if identity.is_none() && !port.is_on_loopback {
        return Err(Failure::unauthenticated(no_token()));
    }
    if matches!(identity, Some(foreshore_server::Identity::User(_))) {
        return Err(foreshore_model::Error::denied("the metrics are for members, not users").into());
    }
    let names = NameLabels { are_shown: identity.is_some_and(|it| port.service.administers(&it)) };
    let mut scrape = Scrape::default();
    let status = port.send(requests::Status).await?;
    add_status(&mut scrape, &status);
    add_requests(&mut scrape, &port);
    add_feeds(&mut scrape, &port);
    // A part that cannot be had, as on an edge with no copy yet, must not hide the others.
    add_disk(&mut scrape, &port).await.ok();
    add_plugins(&mut scrape, &port, names).await.ok();
    add_indexes(&mut scrape, &port, names).await.ok();
    if leads(&status) {
        if let Some(fleet) = &status.fleet {
            add_fleet(&mut scrape, &port, fleet, names.are_shown).await;
        }
        add_sinks(&mut scrape, &port, names).await.ok();
        add_issuers(&mut scrape, &port, names).await.ok();
    }
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], scrape.into_text()).into_response())
}

/// Only an administrator sees the names of plugins, indexes, edges and sinks as labels. For anyone
/// else, the series of a metric merge into one.
#[derive(Clone, Copy)]
struct NameLabels {
    are_shown: bool,
}

impl NameLabels {
    fn of<const N: usize>(self, labels: [(&'static str, &str); N]) -> Labels {
        labels.into_iter().filter(|_| self.are_shown).map(|(name, it)| (name, it.into())).collect()
    }
}

fn leads(status: &Status) -> bool {
    status.role == Role::Core && status.connected && status.upstream.is_none()
}

fn add_status(scrape: &mut Scrape, status: &Status) {
    let plain = |value: Option<f64>| value.map(|value| (Labels::new(), value));
    let about = vec![("role", status.role.to_string()), ("version", status.version.clone())];
    scrape.gauge("info", "What kind of node this is", [(about, 1.0)]);
    let commits = status.position.map(|position| position.seq as f64);
    scrape.counter(
        "commits",
        "The commits of the core's history that it has reached",
        plain(commits),
    );
    for (name, help, value) in [
        (
            "connected",
            "1 if an edge is being fed, or a core has a leader",
            Some(status.connected.into()),
        ),
        ("leader", "1 on the core that leads", Some(leads(status).into())),
        ("problem", "1 if its status shows a problem", Some(status.problem.is_some().into())),
        (
            "lag_seconds",
            "How long ago it last held all that the core had",
            status.lag.map(|it| it.as_secs_f64()),
        ),
        ("outbox_pending", "Entries that wait for the core", Some(status.pending as f64)),
        ("outbox_rejected", "Entries that the core refused", Some(status.rejected as f64)),
        (
            "copy_bytes",
            "How far a copy in progress has come",
            status.copy.map(|it| it.bytes as f64),
        ),
    ] {
        scrape.gauge(name, help, plain(value));
    }
}

fn add_requests(scrape: &mut Scrape, port: &PortState) {
    let (meters, pool) = (port.service.meters(), port.service.pool());
    let times = RequestKind::ALL.map(|it| (vec![("op", it.name())], meters.times(it)));
    scrape.histogram("request_duration_seconds", "The time to answer, over QUIC or HTTP", times);
    let errors = meters.errors().into_iter().map(|((activity, kind), count)| {
        (vec![("op", activity.name()), ("kind", kind.into())], count as f64)
    });
    scrape.counter("request_errors", "Requests that were answered with an error", errors);
    let plain = |value: f64| [(Labels::new(), value)];
    scrape.gauge(
        "admission_bytes",
        "What requests in flight hold of the shared pool",
        plain(pool.taken() as f64),
    );
    scrape.gauge("admission_limit_bytes", "The size of that pool", plain(pool.size() as f64));
    scrape.counter(
        "admission_waits",
        "Requests and replies that waited for room",
        plain(pool.waits() as f64),
    );
    let connections = port.service.connections();
    scrape.gauge("connections", "Open QUIC connections", plain(connections.open as f64));
    scrape.gauge(
        "connections_limit",
        "How many its memory budget allows",
        plain(connections.limit as f64),
    );
    scrape.counter(
        "connections_refused",
        "Connections that it had no room for",
        plain(connections.refused as f64),
    );
}

fn add_feeds(scrape: &mut Scrape, port: &PortState) {
    let (feeds, plain) = (port.service.feeds(), |value: u64| [(Labels::new(), value as f64)]);
    for (name, help, value) in [
        (
            "subscriptions",
            "Feeds, watches, sinks and indexes on the dispatcher",
            feeds.dispatch.subscriptions,
        ),
        ("feed_bytes", "What feeds hold of their shared budget", feeds.bytes),
        ("feed_limit_bytes", "The size of that budget", feeds.limit_bytes),
        ("feed_spool_bytes", "Large messages that wait for edges in memory", feeds.spool_bytes),
        ("feed_spool_disk_bytes", "Those that wait on disk", feeds.spool_disk_bytes as usize),
    ] {
        scrape.gauge(name, help, plain(value as u64));
    }
    for (name, help, value) in [
        (
            "dispatch_parcels",
            "Times that new commits touched a subscription",
            feeds.dispatch.parcels,
        ),
        ("dispatch_overflows", "Subscriptions that could not keep up", feeds.dispatch.overflows),
        ("feed_read_bytes", "The log that was read for feeds that were behind", feeds.read_bytes),
        ("feed_resets", "Stalled feeds that were ended for others' sake", feeds.resets),
    ] {
        scrape.counter(name, help, plain(value));
    }
}

async fn add_disk(scrape: &mut Scrape, port: &PortState) -> Result<()> {
    let disk = port.send(requests::Disk).await?;
    let parts = disk.parts.into_iter().map(|(part, bytes)| (vec![("part", part)], bytes as f64));
    scrape.gauge("disk_bytes", "What takes the space in its folder", parts);
    scrape.gauge(
        "disk_free_bytes",
        "What is left on that disk",
        disk.free.map(|it| (Labels::new(), it as f64)),
    );
    Ok(())
}

async fn add_plugins(scrape: &mut Scrape, port: &PortState, names: NameLabels) -> Result<()> {
    let plugin_request = requests::PluginRequest(PluginRequest::Usage);
    let all = port.send(plugin_request).await.and_then(PluginReply::into_usage)?;
    let each = |part: fn(&Usage) -> f64| {
        all.iter().map(move |(name, usage)| (names.of([("plugin", name)]), part(usage)))
    };
    scrape.counter("plugin_calls", "Runs of a plugin on this node", each(|it| it.calls as f64));
    scrape.counter("plugin_errors", "Those that failed", each(|it| it.errors as f64));
    scrape.counter("plugin_seconds", "The time that they took", each(|it| it.time.as_secs_f64()));
    Ok(())
}

async fn add_indexes(scrape: &mut Scrape, port: &PortState, names: NameLabels) -> Result<()> {
    let all = port.send(requests::Indexes).await?;
    let each = |part: fn(&IndexStatus) -> u64| {
        let labels = move |it: &IndexStatus| names.of([("ns", &it.ns), ("index", it.index.name())]);
        all.iter().map(move |it| (labels(it), part(it) as f64))
    };
    scrape.gauge("index_items", "The vectors that an index has taken in", each(|it| it.items));
    scrape.gauge(
        "index_unbuilt_items",
        "Those that it has yet to link",
        each(|it| it.items.saturating_sub(it.built)),
    );
    scrape.gauge(
        "index_failed",
        "Indexes that cannot be built",
        each(|it| (it.stage == IndexStage::Failed).into()),
    );
    Ok(())
}

async fn add_issuers(scrape: &mut Scrape, port: &PortState, names: NameLabels) -> Result<()> {
    let all = port.send(requests::Issuers).await?;
    let each = |part: fn(&IssuerStatus) -> u64| {
        all.iter().map(move |it| (names.of([("issuer", &it.issuer.name)]), part(it) as f64))
    };
    scrape.gauge(
        "issuer_failing",
        "1 if the last fetch of its keys failed",
        each(|it| it.problem.is_some().into()),
    );
    scrape.gauge(
        "users_level",
        "Users whose edges lag by a second at most",
        each(|it| it.users.level),
    );
    scrape.gauge("users_behind", "Other users whose edges report", each(|it| it.users.behind));
    scrape.gauge("users_pending", "Entries in those users' outboxes", each(|it| it.users.pending));
    scrape.gauge("users_rejected", "Entries on their rejected lists", each(|it| it.users.rejected));
    Ok(())
}

async fn add_sinks(scrape: &mut Scrape, port: &PortState, names: NameLabels) -> Result<()> {
    let all = port.send(requests::Sinks).await?;
    let each = |part: fn(&SinkStatus) -> u64| {
        all.iter().map(move |it| (names.of([("sink", &it.settings.name)]), part(it) as f64))
    };
    scrape.gauge(
        "sink_failing",
        "1 if its last attempt failed",
        each(|it| it.problem.is_some().into()),
    );
    scrape.gauge("sink_dead_letters", "The messages that it has given up on", each(|it| it.dead));
    scrape.counter(
        "sink_gaps",
        "Times that the log moved on past changes yet to be sent",
        each(|it| it.gaps),
    );
    Ok(())
}
