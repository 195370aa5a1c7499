//! Routes that describe themselves in OpenAPI.
//!
//! A handler's second argument is the options that it takes. The same type parses the query string
//! and lists the route's parameters, so the description cannot disagree with what is served.

use axum::extract::Request;
use axum::handler::Handler;
use axum::routing::{MethodFilter, MethodRouter, on};
use foreshore_json::options::{Kind, Options};
use utoipa::ToSchema;
use utoipa::openapi::path::{HttpMethod, Operation, Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::schema::{ArrayBuilder, Components, Object, ObjectBuilder, Schema, Type};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, OpenApi, Paths, Ref, RefOr, Required, ResponseBuilder};

use crate::failure::{HttpResult, JSON};
use crate::request::{ApiRequest, Timeout};
use crate::schemas;

const BYTES: &str = "application/octet-stream";
const ABOUT: &str = "Times are microseconds since 1970. Positions and versions are opaque. Unknown \
    parameters and fields are refused, and replies may gain fields.";
const PATH_PARAMETERS: [(&str, &str); 8] = [
    ("ns", "A namespace"),
    ("id", "A record's id; its slashes may be left as they are"),
    ("series", "A series; its slashes may be left as they are"),
    ("plugin", "A plugin"),
    ("function", "One of its functions"),
    ("subject", "The `sub` of a user's tokens; its slashes may be left as they are"),
    ("task", "The id of a delayed task"),
    ("name", "The name of the index, sink, member, shared grant or issuer"),
];

/// An HTTP method, as axum and OpenAPI each name it.
pub(crate) struct Verb(MethodFilter, HttpMethod);

pub(crate) struct Route {
    pub path: &'static str,
    pub handler: MethodRouter,
    method: HttpMethod,
    operation: Operation,
    parameters: Vec<Parameter>,
    reply: Vec<(&'static str, Content)>,
    /// The named schemas that the operation refers to.
    schemas: Vec<(String, RefOr<Schema>)>,
}

impl Verb {
    pub const GET: Self = Self(MethodFilter::GET, HttpMethod::Get);
    pub const PUT: Self = Self(MethodFilter::PUT, HttpMethod::Put);
    pub const PATCH: Self = Self(MethodFilter::PATCH, HttpMethod::Patch);
    pub const POST: Self = Self(MethodFilter::POST, HttpMethod::Post);
    pub const DELETE: Self = Self(MethodFilter::DELETE, HttpMethod::Delete);

    /// A route that needs a token, and takes the options `O` and a timeout.
    pub fn route<O, F>(&self, path: &'static str, handler: fn(ApiRequest, O) -> F) -> Route
    where
        O: Options + Send + 'static,
        F: Future<Output = HttpResult> + Send + 'static,
    {
        let mut route = self.public(path, move |request: Request| async move {
            let (request, options) = ApiRequest::accept(request).await?;
            handler(request, options).await
        });
        route.operation.security = None;
        for name in path.split('/').filter_map(|part| part.strip_prefix('{')) {
            let name = name.trim_matches(['*', '}']);
            let help = PATH_PARAMETERS.iter().find(|it| it.0 == name).map_or("", |it| it.1);
            route.parameters.push(parameter(ParameterIn::Path, name, help, Kind::Text));
        }
        let options = <(O, Timeout)>::describe().into_iter();
        let options = options.map(|it| parameter(ParameterIn::Query, it.name, &it.help, it.kind));
        route.parameters.extend(options);
        route
    }

    /// A route that is served without checking a token.
    pub fn public<T: 'static>(&self, path: &'static str, handler: impl Handler<T, ()>) -> Route {
        let mut operation = Operation::new();
        operation.security = Some(Vec::new());
        let (handler, method) = (on(self.0, handler), self.1.clone());
        Route {
            path,
            handler,
            method,
            operation,
            parameters: vec![],
            reply: vec![],
            schemas: vec![],
        }
    }
}

impl Route {
    /// Names and summarises a route whose reply is the JSON `R`.
    pub fn doc<R: ToSchema>(mut self, id: &str, summary: &str) -> Self {
        let content = self.content::<R>();
        self.named(id, summary, (JSON, content))
    }

    /// Names and summarises a route whose reply is text.
    pub fn doc_text(self, media_type: &'static str, id: &str, summary: &str) -> Self {
        self.named(id, summary, (media_type, Content::new(Some(schema(Kind::Text, None)))))
    }

    /// The reply may also be any bytes.
    pub fn or_bytes(mut self) -> Self {
        self.reply.push((BYTES, Content::default()));
        self
    }

    pub fn body<B: ToSchema>(mut self) -> Self {
        let content = self.content::<B>();
        self.with_body(Required::True, [(JSON, content)])
    }

    pub fn optional_body<B: ToSchema>(mut self) -> Self {
        let content = self.content::<B>();
        self.with_body(Required::False, [(JSON, content)])
    }

    /// The body is a value to store: any JSON, or any bytes.
    pub fn value_body(mut self) -> Self {
        let content = self.content::<schemas::AnyJson>();
        self.with_body(Required::True, [(JSON, content), (BYTES, Content::default())])
    }

    /// The body is the object `B`, with the options `O` as further fields.
    pub fn body_with<B: ToSchema, O: Options>(mut self) -> Self {
        B::schemas(&mut self.schemas);
        let mut body = B::schema();
        if let RefOr::T(Schema::Object(object)) = &mut body {
            let options = O::describe().into_iter();
            let fields = options.map(|it| (it.name.into(), schema(it.kind, Some(it.help)).into()));
            object.properties.extend(fields);
        }
        self.with_body(Required::True, [(JSON, Content::new(Some(body)))])
    }

    /// The body that has been described may be left out.
    pub fn or_no_body(mut self) -> Self {
        if let Some(RefOr::T(body)) = &mut self.operation.request_body {
            body.required = Some(Required::False);
        }
        self
    }

    pub fn header(mut self, name: &str, help: &str) -> Self {
        self.parameters.push(parameter(ParameterIn::Header, name, help, Kind::Text));
        self
    }

    /// Marks a parameter without which the handler fails.
    pub fn requires(mut self, name: &str) -> Self {
        let named = self.parameters.iter_mut().filter(|it| it.name == name);
        named.for_each(|it| it.required = Required::True);
        self
    }

    /// For a public route whose handler makes use of a token, if there is one.
    pub fn optional_token(mut self) -> Self {
        self.operation.security = Some(vec![token(), SecurityRequirement::default()]);
        self
    }

    fn named(mut self, id: &str, summary: &str, reply: (&'static str, Content)) -> Self {
        self.operation.operation_id = Some(id.into());
        self.operation.summary = Some(summary.into());
        self.reply.push(reply);
        self
    }

    fn with_body<const N: usize>(
        mut self,
        required: Required,
        forms: [(&str, Content); N],
    ) -> Self {
        let body = RequestBodyBuilder::new().required(Some(required));
        let body = forms.into_iter().fold(body, |body, (media, it)| body.content(media, it));
        self.operation.request_body = Some(RefOr::T(body.build()));
        self
    }

    fn content<S: ToSchema>(&mut self) -> Content {
        S::schemas(&mut self.schemas);
        self.schemas.push((S::name().into(), S::schema()));
        Content::new(Some(Ref::from_schema_name(S::name())))
    }
}

pub(crate) fn describe(routes: Vec<Route>) -> OpenApi {
    let (mut paths, mut components) = (Paths::new(), Components::new());
    for mut route in routes {
        let error = ResponseBuilder::new().description("The status follows the kind of error");
        let error = error.content(JSON, route.content::<schemas::Error>());
        let Route { path, method, mut operation, parameters, reply, schemas, .. } = route;
        let done = ResponseBuilder::new().description("Done");
        let done = reply.into_iter().fold(done, |done, (media, it)| done.content(media, it));
        let responses = [("200", done), ("default", error)];
        operation
            .responses
            .responses
            .extend(responses.map(|(code, it)| (code.into(), RefOr::T(it.build()))));
        operation.parameters = Some(parameters.into_iter().map(RefOr::T).collect());
        paths.add_path_operation(path.replace('*', ""), vec![method], operation);
        components.schemas.extend(schemas);
    }
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    components.add_security_scheme("token", bearer);
    let mut description = OpenApi::new(Info::new("Foreshore", "1"), paths);
    description.info.description = Some(ABOUT.into());
    (description.components, description.security) = (Some(components), Some(vec![token()]));
    description
}

fn token() -> SecurityRequirement {
    SecurityRequirement::new("token", [""; 0])
}

fn parameter(place: ParameterIn, name: &str, help: &str, kind: Kind) -> Parameter {
    let required = if place == ParameterIn::Path { Required::True } else { Required::False };
    let parameter = ParameterBuilder::new().name(name).parameter_in(place).required(required);
    // In a URL, an object is its JSON text.
    let kind = if kind == Kind::Object { Kind::Text } else { kind };
    parameter.description(Some(help)).schema(Some(schema(kind, None))).build()
}

fn schema(kind: Kind, help: Option<String>) -> Schema {
    let of = |of: Type| ObjectBuilder::new().schema_type(of).description(help);
    match kind {
        Kind::Switch => of(Type::Boolean).into(),
        Kind::Object => of(Type::Object).into(),
        Kind::Integer | Kind::Size => of(Type::Integer).into(),
        Kind::Text | Kind::Fields | Kind::Key | Kind::Time | Kind::Duration => {
            of(Type::String).into()
        }
        Kind::OneOf(words) => of(Type::String).enum_values(Some(words.iter().copied())).into(),
        Kind::Pairs => {
            let pair = ArrayBuilder::new().items(Object::with_type(Type::String));
            ArrayBuilder::new().items(pair.min_items(Some(2)).max_items(Some(2))).into()
        }
        Kind::Keys | Kind::Texts => {
            ArrayBuilder::new().items(Object::with_type(Type::String)).into()
        }
    }
}
