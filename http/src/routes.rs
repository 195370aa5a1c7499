//! Every route. One line in [`api`] both serves a route and describes it in `/openapi.json`.

use std::sync::LazyLock;

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::{from_fn, map_response};
use axum::response::Response;
use axum::routing::{MethodRouter, get};
use foreshore_json::options::{GrantFields, IndexOptions, RuleOptions, SinkOptions};
use foreshore_model::Error;
use foreshore_net::CONNECT_PATH;
use serde_json::{Value, json};

use crate::failure::{Failure, json_response};
use crate::openapi::{self, Route, Verb};
use crate::{
    administration as admin, connect, cors, delayed, events, health, issuers, live, members,
    metrics, reads, reports, schemas as s, watch, writes,
};

/// No response can run a script that is not the console's own, whatever users have stored.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[rustfmt::skip]
fn api() -> Vec<Route> {
    let (get, put, post, delete) = (Verb::GET, Verb::PUT, Verb::POST, Verb::DELETE);
    vec![
        get.route("/v1/items/{ns}", reads::scan).doc::<s::ItemPage>("scan", "Reads one page of items, in order; go on until next is null"),
        get.route("/v1/items/{ns}/{*id}", reads::item).doc::<s::Item>("get", "Reads an item"),
        put.route("/v1/items/{ns}/{*id}", writes::put).doc::<s::Written>("put", "Sets an item to the body").value_body(),
        Verb::PATCH.route("/v1/items/{ns}/{*id}", writes::patch).doc::<s::Written>("patch", "Merges the body into an item (RFC 7396), and then adds to its numbers").optional_body::<s::AnyJson>(),
        delete.route("/v1/items/{ns}/{*id}", writes::delete).doc::<s::Written>("delete", "Deletes an item, a range of keys or a record"),
        get.route("/v1/values/{ns}/{*id}", reads::value).doc::<s::AnyJson>("getValue", "Reads an item's value alone, whatever its size").or_bytes(),
        post.route("/v1/batch", writes::batch).doc::<s::Written>("batch", "Applies operations in order and, unless they are independent, all or none").body::<s::Batch>(),
        post.route("/v1/search/{ns}", reads::search).doc::<s::Hits>("search", "Finds items by a vector, by the words of a text, or by both").body_with::<s::QueryVector, reads::SearchFields>(),
        post.route("/v1/call/{plugin}/{function}", writes::call).doc::<s::Called>("call", "Runs a function as one transaction, with the body as its argument").optional_body::<s::AnyJson>(),
        get.route("/v1/watch/{ns}", watch::watch).doc_text("text/event-stream", "watch", "Sends each change as a server-sent event; the namespace * is all that may be read").header("Last-Event-ID", "Resumes after this position, in place of from and with_state"),
        get.route("/v1/live/{ns}", live::live).doc_text("text/event-stream", "live", "Sends a scan's result as a server-sent event, and then each change to it"),
        get.route("/v1/aggregate/{ns}", reads::aggregate).doc::<s::Aggregated>("aggregate", "Computes statistics of all that matches, in total or for each group, at one position").requires("statistic"),
        get.route("/v1/events/{ns}/{*series}", events::read).doc::<s::EventPage>("events", "Reads one page of a series, newest first"),
        post.route("/v1/events/{ns}/{*series}", events::append).doc::<s::Written>("append", "Appends events; a repeat of a time and an id changes nothing").body::<s::NewEvents>(),
        get.route("/v1/delayed", delayed::list).doc::<s::DelayedPage>("delayed", "Reads one page of the caller's delayed tasks, or for an administrator, everyone's"),
        delete.route("/v1/delayed/{task}", delayed::cancel).doc::<s::Cancelled>("cancelDelayed", "Cancels the parts of a delayed task that have not run"),
        put.route("/v1/indexes/{ns}/{name}", admin::create_index).doc::<s::Committed>("createIndex", "Indexes fields, text or vectors, for an administrator at a core").body_with::<s::AnyObject, IndexOptions>(),
        delete.route("/v1/indexes/{ns}/{name}", admin::drop_index).doc::<s::Committed>("dropIndex", "Removes an index"),
        get.route("/v1/sinks", admin::sinks).doc::<s::Sinks>("sinks", "Lists the sinks, for an administrator at a core"),
        put.route("/v1/sinks/{name}", admin::create_sink).doc::<s::SinkCreated>("createSink", "Creates a sink, and gives the secret that signs its messages").body_with::<s::SinkTarget, SinkOptions>(),
        delete.route("/v1/sinks/{name}", admin::drop_sink).doc::<s::Committed>("dropSink", "Removes a sink"),
        get.route("/v1/sinks/{name}/dead", admin::dead_letters).doc::<s::DeadLetters>("deadLetters", "Reads one page of a sink's dead letters; the last is empty"),
        delete.route("/v1/sinks/{name}/dead", admin::discard_dead_letters).doc::<s::Committed>("discardDeadLetters", "Deletes a sink's dead letters"),
        post.route("/v1/sinks/{name}/replay", admin::replay_sink).doc::<s::Committed>("replaySink", "Makes a sink send its dead letters again"),
        get.route("/v1/status", reports::status).doc::<s::Status>("status", "Reports the node's status"),
        post.route("/v1/sync", reports::sync).doc::<s::Synced>("sync", "Waits until an edge has sent its outbox and caught up"),
        get.route("/v1/namespaces", reports::namespaces).doc::<s::Namespaces>("namespaces", "Lists the namespaces that the grant touches"),
        get.route("/v1/namespaces/{ns}", reports::namespace).doc::<s::Namespace>("namespace", "Gives a namespace's settings"),
        put.route("/v1/namespaces/{ns}", admin::create_namespace).doc::<s::Changed>("createNamespace", "Creates a namespace, for a token that manages").body_with::<s::AnyObject, admin::NamespaceFields>().or_no_body(),
        Verb::PATCH.route("/v1/namespaces/{ns}", admin::alter_namespace).doc::<s::Changed>("alterNamespace", "Sets the rules that are given; null is the same as none").body_with::<s::AnyObject, RuleOptions>(),
        delete.route("/v1/namespaces/{ns}", admin::drop_namespace).doc::<s::Changed>("dropNamespace", "Deletes a namespace and all its items"),
        post.route("/v1/namespaces/{ns}/check", admin::check_schema).doc::<s::ViolationPage>("checkSchema", "Finds one page of the items that break a schema; go on until next is null").body_with::<s::AnyObject, admin::CheckFields>().or_no_body(),
        get.route("/v1/indexes", reports::indexes).doc::<s::Indexes>("indexes", "Lists the indexes on this node"),
        get.route("/v1/plugins", reports::plugins).doc::<s::Plugins>("plugins", "Lists the plugins that may be called"),
        get.route("/v1/members", reports::members).doc::<s::Members>("members", "Lists the members, all of them unless there is a limit, for an administrator at a core"),
        put.route("/v1/members/{name}/grant", members::set_grant).doc::<s::Changed>("setGrant", "Replaces a member's whole grant").body_with::<s::AnyObject, members::MemberGrantFields>(),
        delete.route("/v1/members/{name}", members::revoke).doc::<s::Changed>("revoke", "Ends a member's access, and voids the tickets for its name"),
        post.route("/v1/invites/{name}", members::invite).doc::<s::Ticket>("invite", "Makes a ticket for a client or an edge; a token may not invite an admin or a core").body_with::<s::Invitee, members::InviteFields>(),
        put.route("/v1/tokens/{name}", members::create_token).doc::<s::Token>("createToken", "Adds a client, and gives its bearer token, which cannot be shown again").body_with::<s::Bearer, members::TokenFields>(),
        post.route("/v1/tokens/{name}/replace", members::replace_token).doc::<s::Token>("replaceToken", "Gives a client's next token; the earlier ones work through the overlap").body_with::<s::AnyObject, members::ReplaceFields>().or_no_body(),
        get.route("/v1/grants", members::shared_grants).doc::<s::SharedGrants>("sharedGrants", "Lists the shared grants, for an administrator at a core"),
        get.route("/v1/grants/{name}", members::shared_grant).doc::<s::SharedGrant>("sharedGrant", "Gives one shared grant"),
        put.route("/v1/grants/{name}", members::set_shared_grant).doc::<s::Changed>("setSharedGrant", "Creates a shared grant, or replaces it for all who have it").body_with::<s::AnyObject, GrantFields>(),
        delete.route("/v1/grants/{name}", members::remove_shared_grant).doc::<s::Changed>("removeSharedGrant", "Removes a shared grant that no member or ticket has"),
        get.route("/v1/issuers", issuers::list).doc::<s::Issuers>("issuers", "Lists the identity providers, for an administrator at a core"),
        put.route("/v1/issuers/{name}", issuers::add).doc::<s::Changed>("addIssuer", "Trusts an identity provider, or replaces its settings; scopes and filters may hold {CLAIM}").body_with::<s::Provider, issuers::IssuerFields>(),
        delete.route("/v1/issuers/{name}", issuers::remove).doc::<s::Changed>("removeIssuer", "Ends the access of all of an issuer's users"),
        put.route("/v1/issuers/{name}/revoked/{*subject}", issuers::revoke_user).doc::<s::Changed>("revokeUser", "Shuts one user out, whatever token it has"),
        delete.route("/v1/issuers/{name}/revoked/{*subject}", issuers::reinstate_user).doc::<s::Changed>("reinstateUser", "Lets a user back in"),
        get.route("/v1/cores", reports::cores).doc::<s::Cores>("cores", "Lists the cores, for an administrator at a core"),
        get.route("/v1/cluster/url", reports::cluster_url).doc::<s::ClusterUrl>("clusterUrl", "Gives the URL with which users sign in, for an administrator at a core"),
        get.route("/v1/outbox", reports::outbox).doc::<s::Outbox>("outbox", "Reads one page of an edge's outbox, for an administrator; the last is empty"),
        get.public("/health", health::health).doc::<s::Health>("health", "Succeeds while the node serves"),
        get.public("/ready", health::ready).doc::<s::Readiness>("ready", "Succeeds once the node has its copy and its indexes"),
        get.public("/metrics", metrics::metrics).doc_text("text/plain", "metrics", "Gives metrics in Prometheus's format; on loopback it needs no token").optional_token(),
        get.public("/openapi.json", description).doc::<s::AnyObject>("describe", "Gives this description"),
    ]
}

async fn description() -> Response {
    static DESCRIPTION: LazyLock<Value> = LazyLock::new(|| json!(openapi::describe(api())));
    json_response(&DESCRIPTION)
}

/// The console's files hold no data, so they take no token.
fn console() -> Vec<(&'static str, MethodRouter)> {
    macro_rules! files {
        ($($media_type:literal: $($name:literal)*;)*) => {
            vec![$($((
                concat!("/console/", $name),
                file($media_type, include_str!(concat!("../console/", $name))),
            ),)*)*]
        };
    }
    let mut files = files! {
        "text/css; charset=utf-8": "style.css";
        "image/svg+xml": "icon.svg";
        "text/javascript; charset=utf-8":
            "main.js" "api.js" "dom.js" "charts.js" "topology.js" "data.js" "lists.js"
            "members.js";
    };
    files.push(("/", file("text/html; charset=utf-8", include_str!("../console/index.html"))));
    files
}

fn file(media_type: &'static str, content: &'static str) -> MethodRouter {
    get(async move || ([(CONTENT_TYPE, media_type)], content))
}

pub(crate) fn router() -> Router {
    let routes = api().into_iter().map(|route| (route.path, route.handler)).chain(console());
    routes
        .fold(Router::new(), |router, (path, methods)| router.route(path, methods))
        // OpenAPI cannot describe a WebSocket.
        .route(CONNECT_PATH, get(connect::connect))
        .fallback(async || {
            Failure::from(Error::not_found("there is no such route; see /openapi.json"))
        })
        .method_not_allowed_fallback(async |method: Method| {
            let error = Error::invalid(format!("this route takes no {method}; see /openapi.json"));
            Failure(StatusCode::METHOD_NOT_ALLOWED, error)
        })
        .layer(from_fn(cors::allow_named_origins))
        .layer(map_response(add_security_headers))
}

async fn add_security_headers(mut response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}
