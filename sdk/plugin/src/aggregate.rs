use serde::de::DeserializeOwned;

use crate::{Query, Result, Transaction, wit};

/// What to group by: fields or buckets of time, as in `shop, day(sold_at)`. A `&str` converts.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupBy {
    terms: String,
    time_zone: Option<String>,
}

impl GroupBy {
    /// These terms, with their buckets in UTC.
    pub fn new(terms: impl Into<String>) -> Self {
        Self { terms: terms.into(), time_zone: None }
    }

    /// The zone that the buckets follow, such as `Europe/Paris` or `+05:30`.
    pub fn time_zone(self, zone: impl Into<String>) -> Self {
        Self { time_zone: Some(zone.into()), ..self }
    }
}

impl From<&str> for GroupBy {
    fn from(terms: &str) -> Self {
        Self::new(terms)
    }
}

impl Transaction {
    /// Computes `statistics` over the items of a query, which must have no order, selected fields or
    /// limit. One statistic, such as `sum(total)`, is read as a `V`. Several are read as a tuple.
    ///
    /// ```
    /// # use foreshore_plugin::{Put, Query, Transaction};
    /// # let tx = Transaction::in_memory();
    /// # tx.put(Put::new("sales", "1", r#"{"shop": "north", "total": 20}"#));
    /// let sales = Query::scope("sales", "");
    /// let (count, total): (u64, f64) = tx.aggregate(sales.clone(), "count, sum(total)")?;
    /// let by_shop: Vec<((String,), f64)> = tx.groups(sales, "sum(total)", "shop")?;
    /// # assert_eq!((count, total, by_shop), (1, 20.0, vec![(("north".into(),), 20.0)]));
    /// # Ok::<(), foreshore_plugin::Error>(())
    /// ```
    pub fn aggregate<V: DeserializeOwned>(&self, query: Query, statistics: &str) -> Result<V> {
        let total = self.0.aggregate(&request(query, statistics)).pop();
        parse(&total.ok_or("the aggregate has no value")?.value)
    }

    /// As [`Transaction::aggregate`], for each group in ascending order. `G` is a tuple, with an
    /// element for each term that is grouped by.
    pub fn groups<G: DeserializeOwned, V: DeserializeOwned>(
        &self,
        query: Query,
        statistics: &str,
        by: impl Into<GroupBy>,
    ) -> Result<Vec<(G, V)>> {
        let GroupBy { terms, time_zone } = by.into();
        let request =
            wit::Aggregation { group_by: Some(terms), time_zone, ..request(query, statistics) };
        let groups = self.0.aggregate(&request);
        groups.iter().map(|it| Ok((parse(&it.group)?, parse(&it.value)?))).collect()
    }
}

fn request(query: Query, statistics: &str) -> wit::Aggregation {
    let statistics = statistics.into();
    wit::Aggregation { query: query.0, statistics, group_by: None, time_zone: None }
}

fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|cause| format!("the aggregate's {json:.200}: {cause}").into())
}
