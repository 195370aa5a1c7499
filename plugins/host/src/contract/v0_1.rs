//! Version 0.1 of the plugin interface, which has three WIT worlds: function, policy and metric. What
//! only a policy imports is in `native/policy.rs`.

use foreshore_model::{PageToken, Query};

use super::common::{conversions, item_methods, runtime_methods};
use crate::backend::Result;
use crate::backend::bindings::v0_1::{runtime, transaction as wit};
use crate::session::{Session, bad_request};

// The version, and the names of interfaces, up to their patch number.
pub const VERSION: &str = "0.1.";
pub const FUNCTIONS: &str = "foreshore:plugin/functions@0.1.";
pub const TRANSACTION: &str = "foreshore:plugin/transaction@0.1.";
pub const POLICY: &str = "foreshore:plugin/policy@0.1.";
pub const METRIC: &str = "foreshore:plugin/metric@0.1.";
pub const COMPACTION: &str = "foreshore:plugin/compaction@0.1.";

impl runtime::Host for Session {
    runtime_methods!();
}

impl wit::Host for Session {
    item_methods!();

    fn scan(&mut self, query: wit::Query, resume: Option<Vec<u8>>) -> Result<wit::Page> {
        let query = Query {
            from: query.keys.start.into(),
            to: query.keys.end.map(Into::into),
            filter: query.filter.map(|text| text.parse()).transpose().map_err(bad_request)?,
            reverse: query.reverse,
            keys_only: query.keys_only,
            limit: query.limit,
            resume: resume.map(|token| PageToken(token.into())),
            ..query.records.into_query(query.ns)
        };
        Session::scan(self, query).map(Into::into)
    }
}

conversions!();
