//! Reading events. They are written as any operation is, with [`Append`](crate::Append).

use foreshore_model::{Query, Result, SeriesEvent};
use futures::future::ok;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};

use crate::Db;

impl Db {
    /// The events among what a query matches, such as one from [`Query::events`].
    ///
    /// ```no_run
    /// use foreshore::{Append, Db, Interval, Query, Timestamp};
    /// use futures::TryStreamExt;
    ///
    /// # async fn example(db: Db, time: Timestamp) -> foreshore::Result<()> {
    /// db.write(Append::new("visits", "shop-7", (time, "door-1"), r#"{"people":2}"#)?).await?;
    /// let latest = Query::events("visits", "shop-7", Interval::default()).limit(10);
    /// let events: Vec<_> = db.events(latest).try_collect().await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn events(&self, query: Query) -> BoxStream<'static, Result<SeriesEvent>> {
        self.scan(query).try_filter_map(|item| ok(SeriesEvent::of(item))).boxed()
    }
}
