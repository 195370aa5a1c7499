//! A whole grant as fields of a JSON body, or as Python's keywords. They have the form that
//! [`reports::grant`](crate::reports::grant) writes.

use foreshore_model::{FilteredScope, FilteredScopes, Grant, Result, Scope, limits};

use super::params::{Description, Field, Kind, Options, Params};
use super::settings::{AccessOptions, Callable};

crate::parameters! {
    struct RowFilters {
        /// Pairs of a scope and a filter. May read the items of the scope that match the filter
        read_where: FilteredScopes,
        /// The same for writing. An item must match both before and after the write
        write_where: FilteredScopes,
    }
}

type Parts = (AccessOptions, Callable, RowFilters);

pub struct GrantFields(pub Grant);

impl Options for GrantFields {
    fn read(params: &mut Params) -> Result<Self> {
        let (access, callable, RowFilters { read_where, write_where }) = Parts::read(params)?;
        Ok(Self(Grant { read_where, write_where, ..access.grant(callable) }))
    }

    fn describe() -> Vec<Description> {
        Parts::describe()
    }
}

impl Field for FilteredScopes {
    const KIND: Kind = Kind::Pairs;

    fn read(params: &mut Params, name: &'static str) -> Result<Self> {
        let pairs: Vec<(String, String)> = params.optional(name)?.unwrap_or_default();
        limits::FILTERED_SCOPES.check(pairs.len())?;
        let parse = |(scope, filter): (String, String)| {
            scope.parse::<Scope>().map(|scope| FilteredScope::new(scope, filter))
        };
        pairs.into_iter().map(parse).collect::<Result<Self>>().map_err(|error| error.context(name))
    }

    fn is_given(&self) -> bool {
        !self.is_empty()
    }
}
