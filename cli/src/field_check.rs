//! Checks the fields that a typed filter names, so that a misspelt one is an error and not an
//! empty result.

use foreshore::{
    Db, ErrorKind, FieldPath, ItemSource, Namespace, Page, Query, Result, check_field, check_filter,
};

use crate::output;

/// Items as a scan reads them.
pub struct Scanned<'a>(pub &'a Db);

impl ItemSource for Scanned<'_> {
    async fn page(&mut self, query: Query) -> Result<Page> {
        self.0.page(query).await
    }

    async fn namespace(&mut self, name: &str) -> Result<Namespace> {
        self.0.namespace(name).await
    }
}

/// For a query that is not known to match anything: fails if its filter has a field that none of its items has.
pub async fn check_fields(db: &Db, query: &Query) -> Result<()> {
    check_typed(&mut Scanned(db), query, false).await
}

/// Warns of each field that none of a query's items has.
pub async fn warn_if_absent(db: &Db, query: &Query, fields: Vec<&FieldPath>) {
    for field in fields {
        if let Err(error) = check_field(&mut Scanned(db), query, field).await
            && error.kind() == ErrorKind::Invalid
        {
            output::warn(error);
        }
    }
}

/// As [`check_filter`]. Unless there are matches, it also warns if the first item has a field of
/// another type than the filter looks for.
pub async fn check_typed(
    source: &mut impl ItemSource,
    query: &Query,
    has_matches: bool,
) -> Result<()> {
    check_filter(source, query, has_matches).await?;
    if let Some(filter) = query.filter.as_ref().filter(|_| !has_matches) {
        let first = Query { filter: None, reverse: query.reverse, ..query.unordered() };
        let items = source.page(first.limit(1)).await.map(|page| page.items).unwrap_or_default();
        items.iter().filter_map(|item| filter.type_mismatch(&item.value)).for_each(output::warn);
    }
    Ok(())
}
