//! Version 0.2 of the plugin interface, which gives functions orders, aggregates, keyword searches
//! and patches. It has no world for policies or metrics, so that nodes of any release run those.

use std::str::FromStr;

use foreshore_model::limits::Limit;
use foreshore_model::{
    Addition, Aggregate, Error, Filter, FilterParams, Group, Hit, Op, PageToken, Patch, Query,
    Scope, Search,
};

use super::common::{conversions, item_methods, runtime_methods};
use crate::backend::Result;
use crate::backend::bindings::v0_2::{runtime, transaction as wit};
use crate::session::{Session, bad_request};

// The version, and the names of interfaces, up to their patch number.
pub const VERSION: &str = "0.2.";
pub const FUNCTIONS: &str = "foreshore:plugin/functions@0.2.";
pub const TRANSACTION: &str = "foreshore:plugin/transaction@0.2.";

/// Nothing interrupts a parser, and a plugin could hand one all of its memory.
const TEXT: Limit = Limit { what: "a text in a query", unit: "bytes", max: 128 << 10 };

impl runtime::Host for Session {
    runtime_methods!();
}

impl wit::Host for Session {
    item_methods!();

    fn scan(&mut self, query: wit::Query, resume: Option<Vec<u8>>) -> Result<wit::Page> {
        let resume = resume.map(|token| PageToken(token.into()));
        let query = Query { resume, ..to_query(query).map_err(bad_request)? };
        Session::scan(self, query).map(Into::into)
    }

    fn aggregate(&mut self, request: wit::Aggregation) -> Result<Vec<wit::Group>> {
        let asked = to_aggregate(request).map_err(bad_request)?;
        let has_groups = asked.group_by.is_some();
        let done = Session::aggregate(self, asked)?;
        if !has_groups {
            return Ok(vec![wit::Group { group: "[]".into(), value: done.value }]);
        }
        let group = |Group { group, value, .. }: Group| wit::Group { group, value };
        Ok(done.groups.into_iter().map(group).collect())
    }

    fn search(&mut self, request: wit::KeywordSearch) -> Result<Vec<wit::Hit>> {
        let hits = Session::search(self, to_search(request).map_err(bad_request)?)?;
        let hit = |it: Hit| wit::Hit { item: it.item.into(), score: it.score.unwrap_or_default() };
        Ok(hits.into_iter().map(hit).collect())
    }

    fn claims(&mut self) -> Result<Option<String>> {
        Ok(self.invocation.claims.as_deref().map(Into::into))
    }

    fn patch(&mut self, change: wit::ItemPatch) -> Result<()> {
        let addition = |wit::Addition { field, by }: wit::Addition| Addition { field, by };
        self.write(Op::Patch(Patch {
            key: change.key.into(),
            merge: change.merge.map(Into::into),
            add: change.add.into_iter().map(addition).collect(),
            if_exists: change.if_exists,
            ..Patch::new(change.ns, change.id)
        }))
    }
}

conversions!();

fn to_query(query: wit::Query) -> Result<Query, Error> {
    Ok(Query {
        from_id: query.ids.start,
        to_id: query.ids.end,
        from: query.keys.start.into(),
        to: query.keys.end.map(Into::into),
        filter: to_filter(query.filter, query.params)?,
        order_by: parse(query.order_by)?,
        select: parse(query.select)?,
        reverse: query.reverse,
        keys_only: query.keys_only,
        limit: query.limit,
        ..query.records.into_query(query.ns)
    })
}

fn to_aggregate(request: wit::Aggregation) -> Result<Aggregate, Error> {
    let statistics = bounded(request.statistics)?;
    let mut asked = Aggregate::parse(to_query(request.query)?, &statistics, None)?;
    (asked.group_by, asked.time_zone) = (parse(request.group_by)?, request.time_zone);
    Ok(asked)
}

fn to_search(request: wit::KeywordSearch) -> Result<Search, Error> {
    let scope = Scope::new(request.ns, request.prefix);
    let mut search = Search::keywords(scope, bounded(request.text)?).k(request.k);
    search.index = request.index.map(bounded).transpose()?;
    search.filter = to_filter(request.filter, request.params)?;
    search.keys_only = request.keys_only;
    Ok(search)
}

fn to_filter(text: Option<String>, params: Option<String>) -> Result<Option<Filter>, Error> {
    Filter::from_options(text.as_deref(), parse::<FilterParams>(params)?.as_slice())
}

fn parse<T: FromStr<Err = Error>>(text: Option<String>) -> Result<Option<T>, Error> {
    text.map(|text| bounded(text)?.parse()).transpose()
}

fn bounded(text: String) -> Result<String, Error> {
    TEXT.check(text.len()).map(|()| text)
}
