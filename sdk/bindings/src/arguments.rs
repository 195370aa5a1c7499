//! Operations, scans and searches, from arguments that a package has brought to one form.

use foreshore::units::{parse_plain_time, parse_size};
use foreshore::{
    Append, Bytes, Call, Delay, EdgeOptions, Error, Op, Put, Query, ReadLevel, Result, Scope,
    Search, Values, Vector, Watch, Write, limits,
};
use foreshore_json::options::filtered_scopes;

use crate::keywords::{self, Keywords};

fn copy_value(value: &[u8]) -> Result<Bytes> {
    limits::VALUE.check(value.len())?;
    Ok(Bytes::copy_from_slice(value))
}

pub fn put(
    ns: String,
    id: String,
    value: &[u8],
    vector: Option<Vector>,
    options: Keywords,
) -> Result<Op> {
    let put = Put { vector, ..Put::new(ns, id, copy_value(value)?) };
    Ok(keywords::put(options)?.apply(put, None)?.into())
}

pub fn patch(ns: String, id: String, merge: Option<&[u8]>, options: Keywords) -> Result<Op> {
    keywords::patch(options)?.patch(ns, id, merge.map(Bytes::copy_from_slice))
}

pub fn append(ns: String, series: String, time: &str, id: &str, value: &[u8]) -> Result<Op> {
    let value = copy_value(value)?;
    Ok(Append::new(ns, series, (parse_plain_time(time)?, id), value)?.into())
}

pub fn write(ops: Vec<Op>, options: Keywords) -> Result<Write> {
    let (options, background, buffered, independent) = keywords::write(options)?;
    let write = options.apply(background.apply(Write { ops, ..Write::default() }));
    Ok(Write { buffered: buffered.buffered, independent: independent.independent, ..write })
}

pub fn call(plugin: String, function: String, argument: &[u8], options: Keywords) -> Result<Call> {
    let call = Call::new(plugin, function, Bytes::copy_from_slice(argument));
    Ok(keywords::call(options)?.apply(call))
}

pub fn delay(options: Keywords) -> Result<Delay> {
    let delay = keywords::delay(options)?.delay(None)?;
    delay.ok_or_else(|| Error::invalid("say when, with one of after and at"))
}

pub fn scan(scope: &str, options: Keywords) -> Result<Query> {
    let (select, order, scan) = keywords::scan(options)?;
    Ok(scan.apply(order.apply(select.query(scope.parse()?)?)))
}

pub fn events(ns: &str, series: String, options: Keywords) -> Result<Query> {
    keywords::events(options)?.query(ns, series, None)
}

pub fn search(scope: &str, vectors: Vec<Vector>, options: Keywords) -> Result<Search> {
    keywords::search(options)?.search(scope.parse()?, vectors)
}

pub fn watch(scope: &str, options: Keywords) -> Result<Watch> {
    Ok(keywords::watch(options)?.watch(scope.parse()?, Values::All))
}

/// None if the options name no level.
pub fn read_level(options: Keywords) -> Result<Option<ReadLevel>> {
    Ok(keywords::reading(options)?.level())
}

/// The settings of an embedded edge, as text.
pub struct EdgeSettings<'a> {
    pub ticket: Option<String>,
    pub follow: Option<Vec<String>>,
    /// Pairs, flattened: a scope, and then its filter.
    pub follow_where: Vec<String>,
    pub upstreams: Vec<String>,
    pub memory_budget: Option<&'a str>,
    pub outbox_limit: Option<&'a str>,
}

impl EdgeSettings<'_> {
    pub fn apply(self, mut options: EdgeOptions) -> Result<EdgeOptions> {
        let size = |text: Option<&str>, default| text.map_or(Ok(default), parse_size);
        (options.ticket, options.upstreams) = (self.ticket, self.upstreams);
        if let Some(scopes) = self.follow {
            let scopes = scopes.iter().map(|text| text.parse::<Scope>());
            options.follow = Some(scopes.collect::<Result<_>>()?);
        }
        options.follow_where = filtered_scopes(&self.follow_where)?;
        options.memory_budget = size(self.memory_budget, options.memory_budget)?;
        options.outbox_bytes = size(self.outbox_limit, options.outbox_bytes)?;
        Ok(options)
    }
}
