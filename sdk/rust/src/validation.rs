//! Finding the stored items that break a schema. It takes an administrator, at a core.

use foreshore_model::{Error, Result, Schema, Violation, ViolationPage};
use foreshore_protocol::requests;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::Db;

impl Db {
    /// The items of a namespace that do not fit `schema`, or else its own, in the order of ids and
    /// keys. It reads the namespace a page at a time, so it sees some of the writes made meanwhile.
    pub fn check_schema(
        &self,
        ns: &str,
        schema: Option<Schema>,
    ) -> BoxStream<'static, Result<Violation>> {
        let first = Some((self.clone(), ns.to_owned(), schema, None));
        let pages = stream::try_unfold(first, async |state| {
            let Some((db, ns, schema, resume)) = state else { return Ok::<_, Error>(None) };
            let request = requests::CheckSchema { ns: ns.clone(), schema: schema.clone(), resume };
            let ViolationPage { violations, next } = db.send(request).await?;
            let next = next.map(|token| (db, ns, schema, Some(token)));
            Ok(Some((stream::iter(violations).map(Ok), next)))
        });
        pages.try_flatten().boxed()
    }
}
