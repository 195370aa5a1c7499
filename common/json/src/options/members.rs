//! The options of a list of members.

use foreshore_model::{EdgeState, MemberOrder, MemberQuery, PageToken, Role};

#[cfg(feature = "flags")]
use super::params::{EDGE_STATES, MEMBER_ORDERS, ROLES, one_of};

options! {
    pub struct MemberListOptions {
        /// Only those whose name contains this, in upper or lower case
        #[arg(value_name = "TEXT")]
        search: Option<String>,
        /// Only those with this role
        #[arg(value_parser = one_of::<Role>(ROLES))]
        role: Option<Role>,
        /// Only those that have this shared grant
        #[arg(value_name = "NAME")]
        grant: Option<String>,
        /// Only those that are connected; =false for those that are not
        #[arg(value_name = "BOOL", num_args = 0..=1, require_equals = true,
              default_missing_value = "true", hide_possible_values = true)]
        connected: Option<bool>,
        /// Only the edges in this state
        #[arg(value_parser = one_of::<EdgeState>(EDGE_STATES))]
        state: Option<EdgeState>,
        /// Only the edges that report a problem, and the tokens that have expired or soon will
        problem: bool,
        /// Only the edges that hold rejected writes
        rejected: bool,
        /// By name, or with the worst lag first [default: lag in a table, and name in JSON]
        #[arg(value_parser = one_of::<MemberOrder>(MEMBER_ORDERS))]
        order: Option<MemberOrder>,
        /// Stop after this many members
        #[arg(value_name = "N")]
        limit: Option<u64>,
        /// Go on where the same list stopped
        #[arg(value_name = "TOKEN", allow_hyphen_values = true)]
        resume: Option<PageToken>,
    }
}

impl MemberListOptions {
    /// `default` is the order, unless one is given.
    pub fn query(self, default: MemberOrder) -> MemberQuery {
        MemberQuery {
            search: self.search,
            role: self.role,
            grant: self.grant,
            connected: self.connected,
            state: self.state,
            problem: self.problem,
            rejected: self.rejected,
            order: self.order.unwrap_or(default),
            limit: self.limit,
            resume: self.resume,
        }
    }
}
