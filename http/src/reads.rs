//! Gets, scans, aggregates and searches.

use foreshore_json::results;
use foreshore_model::item_json::write_field;
use foreshore_model::{
    Aggregate, Error, Filter, Format, Get, Interval, Item, ItemSource, Namespace, Page, Position,
    Query, Result, Scope, Search, check_filter, limits,
};
use foreshore_protocol::{ChunkId, ItemReply, requests};
use serde::Deserialize;

use crate::exchange::{Exchange, parse};
use crate::failure::{Answer, JSON};
use crate::large;
use crate::params::one_of;

async fn find(exchange: &mut Exchange) -> Result<(Item, Position, Format)> {
    let key = exchange.params.bytes("key")?.unwrap_or_default();
    let get = Get { ns: exchange.path("ns"), id: exchange.path("id"), key };
    exchange.read_freshness()?;
    let ItemReply { item, position } = exchange.send(requests::Get(get.clone())).await?;
    let item = item.ok_or_else(|| get.not_found())?;
    Ok((item, position, exchange.format(&get.ns).await?))
}

pub(crate) async fn item(mut exchange: Exchange) -> Answer {
    let ((item, position, format), mut object) = (find(&mut exchange).await?, Vec::new());
    results::write_found(&mut object, &item, format);
    object.pop();
    exchange.reply_with_json(closed_at(position, object)).await
}

pub(crate) async fn value(mut exchange: Exchange) -> Answer {
    let (item, position, format) = find(&mut exchange).await?;
    let media_type = if format == Format::Json { JSON } else { "application/octet-stream" };
    let Some(value) = item.large else { return exchange.reply_as(media_type, item.value).await };
    exchange.context.seen = Some(position);
    let first = ChunkId { ns: exchange.path("ns"), id: item.id, upload: value.upload, index: 0 };
    large::send(exchange, media_type, first, value)
}

/// The items that the parameters name.
fn selection(exchange: &mut Exchange) -> Result<Query> {
    let (ns, params) = (exchange.path("ns"), &mut exchange.params);
    let within = params.get::<String>("prefix")?.map(|it| Query::scope(Scope::new(&ns, it)));
    let record = params.get::<String>("record")?.map(|id| Query::record(&ns, id));
    let whole = one_of("prefix and record", [within, record])?;
    Ok(Query {
        keys: Some(params.repeated("key")).filter(|keys| !keys.is_empty()),
        from: params.bytes("from")?.unwrap_or_default(),
        to: params.bytes("to")?,
        filter: params.get("where")?,
        ..whole.unwrap_or_else(|| Query::scope(Scope::new(&ns, "")))
    })
}

pub(crate) async fn scan(mut exchange: Exchange) -> Answer {
    let (selection, params) = (selection(&mut exchange)?, &mut exchange.params);
    let query = Query {
        reverse: params.switch("reverse")?,
        keys_only: params.switch("keys_only")?,
        ..selection
    };
    page(exchange, query, |items, format| {
        open_list("items", &items, |out, it| results::write_found(out, it, format))
    })
    .await
}

/// Answers with the page that the parameters ask for. `list` starts the object.
pub(crate) async fn page(
    mut exchange: Exchange,
    query: Query,
    list: fn(Vec<Item>, Format) -> Vec<u8>,
) -> Answer {
    let query = Query {
        limit: exchange.params.get("limit")?,
        resume: exchange.params.get("resume")?,
        ..query
    };
    let checks_fields = exchange.params.switch("check_fields")?;
    exchange.read_freshness()?;
    let Page { items, next, position, index } = exchange.page(query.clone()).await?;
    if checks_fields && (!items.is_empty() || next.is_none()) {
        check_filter(&mut exchange, &query, !items.is_empty()).await?;
    }
    let mut object = list(items, exchange.format(&exchange.path("ns")).await?);
    write_field(&mut object, "next", &next.map(|token| token.to_string()));
    write_field(&mut object, "index", &index);
    exchange.reply_with_json(closed_at(position, object)).await
}

impl ItemSource for Exchange {
    async fn page(&mut self, query: Query) -> Result<Page> {
        self.send(requests::Query(query.into())).await
    }

    async fn namespace(&mut self, name: &str) -> Result<Namespace> {
        self.send(requests::Namespace(name.into())).await
    }
}

pub(crate) async fn aggregate(mut exchange: Exchange) -> Answer {
    let (query, params) = (selection(&mut exchange)?, &mut exchange.params);
    let interval = Interval { since: params.time("since")?, until: params.time("until")? };
    let query = if interval == Interval::default() { query } else { query.during(interval) };
    let (statistic, field) = (params.get("statistic")?, params.get("field")?);
    exchange.read_freshness()?;
    exchange.params.finish()?;
    let statistic = statistic.ok_or_else(|| Error::invalid("parameter statistic is missing"))?;
    let request = requests::Aggregate(Aggregate::new(query, statistic, field).into());
    let done = exchange.send(request).await?;
    exchange.reply_with_json(results::aggregated(&done)).await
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wanted {
    vector: Vec<f32>,
    k: Option<u32>,
    index: Option<String>,
    #[serde(default)]
    prefix: String,
    #[serde(rename = "where")]
    filter: Option<Filter>,
    #[serde(default)]
    exact: bool,
    effort: Option<u32>,
    #[serde(default)]
    keys_only: bool,
}

pub(crate) async fn search(mut exchange: Exchange) -> Answer {
    exchange.read_freshness()?;
    exchange.params.finish()?;
    let (ns, body) = (exchange.path("ns"), exchange.json_body(limits::CHUNK).await?);
    let Wanted { vector, k, index, prefix, filter, exact, effort, keys_only } = parse(&body)?;
    let mut search =
        Search::new(Scope::new(&ns, prefix), &vector).k(k.unwrap_or(Search::DEFAULT_K));
    (search.index, search.filter, search.effort) = (index, filter, effort);
    (search.exact, search.keys_only) = (exact, keys_only);
    let found = exchange.send(requests::Search(search.into())).await?;
    let (format, hits) = (exchange.format(&ns).await?, found.hits.concat());
    let mut object = open_list("hits", &hits, |out, hit| results::write_hit(out, hit, format));
    write_field(&mut object, "field_index", &found.field_index);
    exchange.reply_with_json(closed_at(found.position, object)).await
}
