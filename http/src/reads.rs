//! Gets, scans, aggregates and searches.

use foreshore_json::options::{
    AggregateOptions, Freshness, GetOptions, OrderOptions, PageOptions, Params, ScanOptions,
    SearchOptions, SelectOptions,
};
use foreshore_json::{parameters, results};
use foreshore_model::item_json::write_field;
use foreshore_model::{
    Aggregate, Error, FieldPath, Format, Get, Item, ItemSource, Namespace, Page, Position, Query,
    Result, Scope, check_filter, limits,
};
use foreshore_protocol::{ChunkId, ItemReply, requests};

use crate::failure::{HttpResult, JSON};
use crate::large;
use crate::request::{ApiRequest, parse};

parameters! {
    pub(crate) struct Prefix {
        /// Only ids that start with this
        prefix: Option<String>,
    }

    pub(crate) struct CheckFields {
        /// For a filter that a person typed: fail if no item that is read has one of its fields
        check_fields: bool,
    }

    pub(crate) struct Computed {
        /// count, distinct, sum, avg, min or max; or several, as in "count, sum(total)"
        statistic: Option<String>,
        /// Of this field [default: the values themselves]
        field: Option<FieldPath>,
    }
}

impl Prefix {
    pub fn scope(self, http: &ApiRequest) -> Scope {
        Scope::new(http.path("ns"), self.prefix.unwrap_or_default())
    }
}

type Lookup = (GetOptions, Freshness);
pub(crate) type Paging = (PageOptions, CheckFields, Freshness);

async fn find(
    http: &mut ApiRequest,
    (options, freshness): Lookup,
) -> Result<(Item, Position, Format)> {
    let key = options.key.unwrap_or_default();
    let get = Get { ns: http.path("ns"), id: http.path("id"), key };
    http.context.level = freshness.level();
    let ItemReply { item, position } = http.send(requests::Get(get.clone())).await?;
    let item = item.ok_or_else(|| get.not_found())?;
    Ok((item, position, http.format(&get.ns).await?))
}

pub(crate) async fn item(mut http: ApiRequest, options: Lookup) -> HttpResult {
    let ((item, position, format), mut object) = (find(&mut http, options).await?, Vec::new());
    results::write_found(&mut object, &item, format);
    object.pop();
    http.reply_with_json(closed_at(position, object)).await
}

pub(crate) async fn value(mut http: ApiRequest, options: Lookup) -> HttpResult {
    let (item, position, format) = find(&mut http, options).await?;
    let media_type = if format == Format::Json { JSON } else { "application/octet-stream" };
    let Some(value) = item.large else { return http.reply_as(media_type, item.value).await };
    http.context.seen = Some(position);
    let first = ChunkId { ns: http.path("ns"), id: item.id, upload: value.upload, index: 0 };
    large::send(http, media_type, first, value)
}

pub(crate) fn selection(http: &ApiRequest, prefix: Prefix, select: SelectOptions) -> Result<Query> {
    if prefix.prefix.is_some() && select.record.is_some() {
        return Err(Error::invalid("give only one of prefix and record"));
    }
    select.query(prefix.scope(http))
}

pub(crate) async fn scan(
    http: ApiRequest,
    (prefix, select, order, scan, paging): (
        Prefix,
        SelectOptions,
        OrderOptions,
        ScanOptions,
        Paging,
    ),
) -> HttpResult {
    let query = scan.apply(order.apply(selection(&http, prefix, select)?));
    page(http, query, paging, |items, format| {
        open_list("items", &items, |out, it| results::write_found(out, it, format))
    })
    .await
}

/// Answers with the page that the parameters ask for. `list` starts the object.
pub(crate) async fn page(
    mut http: ApiRequest,
    query: Query,
    (page, CheckFields { check_fields }, freshness): Paging,
    list: fn(Vec<Item>, Format) -> Vec<u8>,
) -> HttpResult {
    let query = page.apply(query);
    http.context.level = freshness.level();
    let Page { items, next, position, index, sort } = http.page(query.clone()).await?;
    if check_fields && (!items.is_empty() || next.is_none()) {
        check_filter(&mut http, &query, !items.is_empty()).await?;
    }
    let mut object = list(items, http.format(&http.path("ns")).await?);
    write_field(&mut object, "next", &next.map(|token| token.to_string()));
    write_field(&mut object, "index", &index);
    if let Some(sort) = sort {
        write_field(&mut object, "sort", &sort);
    }
    http.reply_with_json(closed_at(position, object)).await
}

impl ItemSource for ApiRequest {
    async fn page(&mut self, query: Query) -> Result<Page> {
        self.send(requests::Query(query.into())).await
    }

    async fn namespace(&mut self, name: &str) -> Result<Namespace> {
        self.send(requests::Namespace(name.into())).await
    }
}

pub(crate) async fn aggregate(
    mut http: ApiRequest,
    options: (Computed, Prefix, SelectOptions, AggregateOptions, Freshness),
) -> HttpResult {
    let (Computed { statistic, field }, prefix, select, options, freshness) = options;
    let query = selection(&http, prefix, select)?;
    http.context.level = freshness.level();
    let statistic = statistic.ok_or_else(|| Error::invalid("parameter statistic is missing"))?;
    let asked = Aggregate::parse(query, &statistic, field);
    let asked =
        options.apply(asked.map_err(|error| error.context("parameter statistic"))?, None)?;
    let is_grouped = asked.group_by.is_some();
    let done = http.send(requests::Aggregate(asked.into())).await?;
    http.reply_with_json(results::aggregated(&done, is_grouped)).await
}

/// The start of an object whose first field is a list.
pub(crate) fn open_list<T>(name: &str, list: &[T], write: impl Fn(&mut Vec<u8>, &T)) -> Vec<u8> {
    let mut out = format!(r#"{{"{name}":["#).into_bytes();
    for (index, member) in list.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        write(&mut out, member);
    }
    out.push(b']');
    out
}

fn closed_at(position: Position, mut object: Vec<u8>) -> Vec<u8> {
    write_field(&mut object, "position", &position);
    object.push(b'}');
    object
}

/// The fields of a search's body, besides its `vector`.
pub(crate) type SearchFields = (Prefix, SearchOptions);

pub(crate) async fn search(mut http: ApiRequest, freshness: Freshness) -> HttpResult {
    http.context.level = freshness.level();
    let (ns, body) = (http.path("ns"), http.json_body(limits::CHUNK).await?);
    let mut fields = Params::from_json(parse(&body)?);
    let vector: Option<Vec<f32>> = fields.optional("vector")?;
    let vectors = vector.iter().map(|vector| vector[..].into()).collect();
    let (prefix, options): SearchFields = fields.finish()?;
    let search = options.search(prefix.scope(&http), vectors)?;
    let found = http.send(requests::Search(search.into())).await?;
    let (format, hits) = (http.format(&ns).await?, found.hits.concat());
    let mut object = open_list("hits", &hits, |out, hit| results::write_hit(out, hit, format));
    write_field(&mut object, "field_index", &found.field_index);
    http.reply_with_json(closed_at(found.position, object)).await
}
