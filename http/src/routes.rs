//! Every route. `openapi.json` describes them, and tests hold the two together.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{MethodRouter, delete, get, post, put};
use foreshore_model::Error;

use crate::failure::{Failure, JSON};
use crate::{administration, delayed, events, health, metrics, reads, reports, watch, writes};

const OPENAPI: &str = include_str!("../openapi.json");

/// No response can run a script that is not the console's own, whatever users have stored.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

fn api() -> Vec<(&'static str, MethodRouter)> {
    vec![
        ("/health", get(health::health)),
        ("/ready", get(health::ready)),
        ("/metrics", get(metrics::metrics)),
        ("/openapi.json", file(JSON, OPENAPI)),
        ("/v1/items/{ns}", get(reads::scan)),
        ("/v1/items/{ns}/{*id}", get(reads::item).put(writes::put).delete(writes::delete)),
        ("/v1/values/{ns}/{*id}", get(reads::value)),
        ("/v1/batch", post(writes::batch)),
        ("/v1/search/{ns}", post(reads::search)),
        ("/v1/call/{plugin}/{function}", post(writes::call)),
        ("/v1/watch/{ns}", get(watch::watch)),
        ("/v1/aggregate/{ns}", get(reads::aggregate)),
        ("/v1/events/{ns}/{*series}", get(events::read).post(events::append)),
        ("/v1/delayed", get(delayed::list)),
        ("/v1/delayed/{task}", delete(delayed::cancel)),
        (
            "/v1/indexes/{ns}/{name}",
            put(administration::create_index).delete(administration::drop_index),
        ),
        ("/v1/sinks", get(administration::sinks)),
        ("/v1/sinks/{name}", put(administration::create_sink).delete(administration::drop_sink)),
        (
            "/v1/sinks/{name}/dead",
            get(administration::dead_letters).delete(administration::discard_dead_letters),
        ),
        ("/v1/sinks/{name}/replay", post(administration::replay_sink)),
        ("/v1/status", get(reports::status)),
        ("/v1/sync", post(reports::sync)),
        ("/v1/namespaces", get(reports::namespaces)),
        ("/v1/indexes", get(reports::indexes)),
        ("/v1/plugins", get(reports::plugins)),
        ("/v1/members", get(reports::members)),
        ("/v1/cores", get(reports::cores)),
        ("/v1/outbox", get(reports::outbox)),
    ]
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
            "main.js" "api.js" "dom.js" "charts.js" "topology.js" "data.js" "lists.js";
    };
    files.push(("/", file("text/html; charset=utf-8", include_str!("../console/index.html"))));
    files
}

fn file(media_type: &'static str, content: &'static str) -> MethodRouter {
    get(async move || ([(CONTENT_TYPE, media_type)], content))
}

pub(crate) fn router() -> Router {
    let routes = api().into_iter().chain(console());
    routes
        .fold(Router::new(), |router, (path, methods)| router.route(path, methods))
        .fallback(async || {
            Failure::from(Error::not_found("there is no such route; see /openapi.json"))
        })
        .method_not_allowed_fallback(async |method: Method| {
            let error = Error::invalid(format!("this route takes no {method}; see /openapi.json"));
            Failure(StatusCode::METHOD_NOT_ALLOWED, error)
        })
        .layer(map_response(guard))
}

async fn guard(mut response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_description_has_exactly_the_paths_that_are_served() {
        let description: serde_json::Value = OPENAPI.parse().unwrap();
        let described = description["paths"].as_object().unwrap().keys().cloned();
        let served = api().into_iter().map(|(path, _)| path.replace('*', ""));
        assert_eq!(BTreeSet::from_iter(described), BTreeSet::from_iter(served));
    }
}
