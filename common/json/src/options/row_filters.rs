//! The options that give a grant its row filters.

#[cfg(feature = "flags")]
use foreshore_model::Grant;
use foreshore_model::{FilteredScope, FilteredScopes, Result};

/// Each list is of pairs, flattened: a scope, and then its filter.
#[cfg(feature = "flags")]
#[derive(clap::Args, Default)]
pub struct RowFilterOptions {
    /// May read the items of this scope that match this filter; repeatable
    #[arg(long, num_args = 2, value_names = ["SCOPE", "FILTER"])]
    pub read_where: Vec<String>,
    /// May write the items of this scope that match this filter, before and after; repeatable
    #[arg(long, num_args = 2, value_names = ["SCOPE", "FILTER"])]
    pub write_where: Vec<String>,
}

#[cfg(feature = "flags")]
impl RowFilterOptions {
    pub fn apply(self, grant: Grant) -> Result<Grant> {
        let (read_where, write_where) =
            (filtered_scopes(&self.read_where)?, filtered_scopes(&self.write_where)?);
        Ok(Grant { read_where, write_where, ..grant })
    }
}

/// From pairs, flattened: a scope, and then its filter.
pub fn filtered_scopes(words: &[String]) -> Result<FilteredScopes> {
    let (pairs, _) = words.as_chunks::<2>();
    pairs.iter().map(|[scope, filter]| Ok(FilteredScope::new(scope.parse()?, filter))).collect()
}
