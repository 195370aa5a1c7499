//! One authenticated HTTP request, from its admission until its reply has been sent.
//!
//! A node bounds the memory of requests in flight. So a request reserves bytes from its
//! connection's budget before it reads its body or asks the node, and holds them until the client
//! has taken the reply.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRequestParts, Path};
use axum::http::header::{
    AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE,
};
use axum::http::{HeaderMap, HeaderName};
use axum::response::IntoResponse;
use bytes::{Bytes, BytesMut};
use foreshore_json::options::{Options, Params, Source};
use foreshore_json::parameters;
use foreshore_model::limits::Limit;
use foreshore_model::user::Jwt;
use foreshore_model::{Error, Format, Query, ReadLevel, RequestId, Result, Watch};
use foreshore_net::Token;
use foreshore_protocol::{Context, Request, TypedRequest, requests};
use foreshore_server::{
    Admitted, Events, Identity, RequestOptions, Updates, request_cost, time_to_arrive,
};
use futures::{Stream, StreamExt, stream};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use crate::connection::Connection;
use crate::failure::{Failure, HttpResult, JSON};
use crate::port::PortState;

pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TIMEOUT: Duration = Duration::from_hours(24);
/// A body holds reserved bytes while it arrives, so a stalled one times out soon.
const BODY_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// To ignore one of these would be to write what the client did not mean.
const UNSUPPORTED: [(HeaderName, &str); 4] = [
    (IF_MATCH, "use the parameter if_version"),
    (IF_NONE_MATCH, "use the parameter if_absent"),
    (IF_UNMODIFIED_SINCE, "use the parameter if_version"),
    (CONTENT_ENCODING, "send the body as it is"),
];
/// A reply is streamed in pieces of this size, so its reservation lasts until the last is sent.
const PIECE: usize = 64 << 10;

parameters! {
    pub(crate) struct Timeout {
        /// How long the node may take, as in 500ms or 2m [default: 10s]
        timeout: Option<Duration>,
    }
}

pub(crate) struct ApiRequest {
    pub connection: Connection,
    pub identity: Identity,
    pub headers: HeaderMap,
    pub context: Context,
    /// For each request that it makes of the node.
    pub timeout: Duration,
    path: HashMap<String, String>,
    body: BodyDataStream,
    /// The size of the body, if the client has said.
    pub declared: Option<usize>,
    admitted: Option<Admitted>,
}

/// None if the request brings no credentials at all.
pub(crate) async fn identify(
    port: &PortState,
    headers: &HeaderMap,
) -> Result<Option<Identity>, Failure> {
    let Some(credentials) = headers.get(AUTHORIZATION) else { return Ok(None) };
    let identified = async {
        let credentials = credentials.to_str().ok().and_then(|it| it.split_once(' '));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let text = bearer.ok_or_else(no_token)?.1;
        // A JWT has three parts, and a member's token has no dot.
        if text.matches('.').count() >= 2 {
            return port.service.identify_user(Jwt::new(text)).await;
        }
        let token: Token = text.parse()?;
        port.service.identify(token.bearer()).await.map_err(|error| token.explain(error))
    };
    identified.await.map(Some).map_err(Failure::unauthenticated)
}

pub(crate) fn no_token() -> Error {
    Error::denied("send the header `Authorization: Bearer TOKEN`; `foreshore token` makes one")
}

fn query_params(query: &str) -> Params {
    let decode = |text: &str| Vec::from_iter(percent_decode_str(&text.replace('+', " ")));
    let pair = |pair: &str| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        (String::from_utf8_lossy(&decode(name)).into_owned(), decode(value).into())
    };
    let given = query.split('&').filter(|pair| !pair.is_empty()).map(pair);
    Params::new(Source::QueryString, given.collect())
}

impl ApiRequest {
    /// Authenticates a request, and reads its query string as the options `O`.
    pub async fn accept<O: Options>(request: axum::extract::Request) -> Result<(Self, O), Failure> {
        let (mut head, body) = request.into_parts();
        let connection: Connection = head.extensions.remove().expect("the connection adds itself");
        let identity = identify(&connection.port, &head.headers).await?;
        let identity = identity.ok_or_else(|| Failure::unauthenticated(no_token()))?;
        let is_given = |name| head.headers.get(name).is_some_and(|it| it != "identity");
        if let Some((name, hint)) = UNSUPPORTED.into_iter().find(|(name, _)| is_given(name.clone()))
            && !head.method.is_safe()
        {
            return Err(
                Error::invalid(format!("the header {name} is not supported; {hint}")).into()
            );
        }
        let Path(path) = Path::from_request_parts(&mut head, &())
            .await
            .map_err(|_| Error::invalid("the path is not UTF-8, once it is unescaped"))?;
        let params = query_params(head.uri.query().unwrap_or_default());
        let (Timeout { timeout }, options) = params.finish()?;
        let accepted = Self {
            connection,
            identity,
            headers: head.headers,
            context: Context::default(),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT).min(MAX_TIMEOUT),
            path,
            declared: body.size_hint().exact().map(|it| it.try_into().unwrap_or(usize::MAX)),
            body: body.into_data_stream(),
            admitted: None,
        };
        Ok((accepted, options))
    }

    /// The part of the path that the route gives this name.
    pub fn path(&self, name: &str) -> String {
        self.path[name].clone()
    }

    /// The caller's id, or else a new one, which lets the node retry the request after an election.
    pub fn request_id(&self, given: Option<RequestId>) -> Result<Option<RequestId>> {
        match given {
            // An unset variable in a script would make every write a repeat of the first.
            Some(RequestId::Named(name)) if name.is_empty() => {
                Err(Error::invalid("request_id is empty"))
            }
            given => Ok(given.or_else(|| Some(self.generated_id()))),
        }
    }

    pub fn generated_id(&self) -> RequestId {
        RequestId::Generated { created: self.connection.port.service.now(), nonce: rand::random() }
    }

    async fn reserve(&mut self, bytes: usize) -> &Admitted {
        let budget = &self.connection.budget;
        let admitted = match self.admitted.take() {
            Some(admitted) => budget.grow(admitted, bytes).await,
            None => budget.admit(bytes.max(request_cost(0))).await,
        };
        self.admitted.insert(admitted)
    }

    async fn reserve_by(&mut self, bytes: usize, deadline: Instant) -> Result<&Admitted> {
        let busy = |_| Error::unavailable("the node had no room for the request in time");
        timeout_at(deadline, self.reserve(bytes)).await.map_err(busy)
    }

    /// Releases the reserved bytes, for a reply that may last for ever.
    pub fn release_reservation(&mut self) {
        self.admitted = None;
    }

    /// Adds to `buffer` until it holds more than `bytes`, or the body ends.
    pub async fn fill(&mut self, buffer: &mut BytesMut, bytes: usize) -> Result<()> {
        let expected = self.declared.unwrap_or(bytes).min(bytes);
        self.reserve_by(request_cost(expected), Instant::now() + self.timeout).await?;
        let late = |_| Error::unavailable("the rest of the request was too slow in coming");
        let reading = async {
            while buffer.len() <= bytes
                && let Some(part) =
                    timeout(BODY_IDLE_TIMEOUT, self.body.next()).await.map_err(late)?
            {
                let broken = |cause| Error::invalid(format!("the body was cut short: {cause}"));
                buffer.extend_from_slice(&part.map_err(broken)?);
            }
            Ok(())
        };
        timeout(time_to_arrive(expected), reading).await.map_err(late)?
    }

    /// The whole body, which is to be JSON.
    pub async fn json_body(&mut self, limit: Limit) -> Result<Bytes> {
        limit.check(self.declared.unwrap_or(0))?;
        let mut body = BytesMut::new();
        self.fill(&mut body, limit.max).await?;
        limit.check(body.len())?;
        let body = body.freeze();
        Ok(body.slice_ref(body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&body)))
    }

    pub async fn send<R: TypedRequest>(&mut self, request: R) -> Result<R::Output> {
        self.send_in(self.context.clone(), request).await
    }

    async fn send_in<R: TypedRequest>(
        &mut self,
        context: Context,
        request: R,
    ) -> Result<R::Output> {
        let request: Request = request.into();
        let deadline = Instant::now() + self.timeout;
        let lane = self.reserve_by(request.rules().reply_bytes, deadline).await?.lane();
        let options = RequestOptions { identity: &self.identity, context, deadline, lane };
        R::output(self.connection.port.service.answer(request, options).await?)
    }

    pub async fn watch(&mut self, watch: Watch) -> Result<Events> {
        let (context, deadline) = (self.context.clone(), Instant::now() + self.timeout);
        let lane = self.reserve_by(0, deadline).await?.lane();
        let options = RequestOptions { identity: &self.identity, context, deadline, lane };
        self.connection.port.service.watch(watch, options).await
    }

    pub async fn live(&mut self, query: Query) -> Result<Updates> {
        let (context, deadline) = (self.context.clone(), Instant::now() + self.timeout);
        let lane = self.reserve_by(0, deadline).await?.lane();
        let options = RequestOptions { identity: &self.identity, context, deadline, lane };
        self.connection.port.service.live(query, options).await
    }

    pub async fn format(&mut self, ns: &str) -> Result<Format> {
        // A format never changes, so only a node that has not heard of the namespace asks another.
        let local = Context { level: Some(ReadLevel::Local), ..Context::default() };
        let request = || requests::Namespace(ns.into());
        let reply = match self.send_in(local, request()).await {
            Err(error) if error.kind() == foreshore_model::ErrorKind::NotFound => {
                self.send_in(Context::default(), request()).await
            }
            reply => reply,
        };
        Ok(reply?.format)
    }

    pub async fn reply(self, object: Value) -> HttpResult {
        self.reply_with_json(object.to_string().into_bytes()).await
    }

    pub async fn reply_with_json(self, mut object: Vec<u8>) -> HttpResult {
        object.push(b'\n');
        self.reply_as(JSON, object.into()).await
    }

    pub async fn reply_as(mut self, media_type: &'static str, bytes: Bytes) -> HttpResult {
        let body = if bytes.len() <= PIECE {
            Body::from(bytes)
        } else {
            self.reserve(bytes.len()).await;
            Body::from_stream(pieces(bytes, self.admitted))
        };
        Ok(([(CONTENT_TYPE, media_type)], body).into_response())
    }
}

/// Streams `bytes` in pieces, and drops `held` after the last.
pub(crate) fn pieces<T>(bytes: Bytes, held: T) -> impl Stream<Item = Result<Bytes, Infallible>> {
    stream::unfold((bytes, held), |(mut rest, held)| async move {
        let piece = rest.split_to(PIECE.min(rest.len()));
        (!piece.is_empty()).then_some((Ok(piece), (rest, held)))
    })
}

pub(crate) fn parse<'a, T: serde::Deserialize<'a>>(body: &'a [u8]) -> Result<T> {
    // serde quotes what it did not expect, which may be megabytes of anything.
    let refuse = |cause: serde_json::Error| format!("the body: {:.400}", cause.to_string());
    serde_json::from_slice(body).map_err(|cause| Error::invalid(refuse(cause)))
}

#[cfg(test)]
mod tests {
    use foreshore_json::options::GetOptions;

    #[test]
    fn a_key_is_any_bytes() {
        let GetOptions { key } = super::query_params("key=%ff%00+%2B%26é").finish().unwrap();
        assert_eq!(key.unwrap(), &b"\xff\0 +&\xc3\xa9"[..]);
    }
}
