//! Checking a write against its schemas and validators before it is queued.

use std::sync::Arc;

use foreshore_engine::validation::{as_call, check_first, passes_quickly};
use foreshore_model::{Call, Error, Grant, Write, limits};
use foreshore_runtime::time::{Instant, timeout_at};
use foreshore_server::{Node, RequestContext, blocking};
use foreshore_state::Pending;

use super::EdgeNode;

impl EdgeNode {
    /// Whether [`Self::refusals`] could find any.
    pub fn must_validate(&self, write: &Write) -> bool {
        cfg!(any(feature = "plugins", feature = "schema"))
            && !passes_quickly(self.view().catalog(), write)
    }

    /// Why each operation is refused, if it is. `grant` is the one that it is made under. What the edge
    /// cannot check in half of the request's time is left to the core.
    pub async fn refusals(
        &self,
        (write, grant): (Arc<Write>, Grant),
        cx: &RequestContext,
    ) -> Arc<[Option<Error>]> {
        let end = Instant::now() + limits::VALIDATION_TIME.min(cx.time_left() / 2);
        let (author, call) = (cx.caller.member.clone(), as_call(self.view().catalog(), &write));
        let Ok(permit) = self.validations.take(&author, &call, end).await else {
            return Arc::default();
        };
        let (functions, view, now) = (self.functions.clone(), self.view(), self.now());
        let checking = blocking(move || {
            let _while_running = permit;
            let run = |pending: &Pending, call: &Call| {
                functions.run_validator((&view, pending), &author, call, now)
            };
            let out_of_time = || Instant::now() >= end;
            Ok(check_first((&*view, now), (&author, &grant), &write, &run, &out_of_time))
        });
        timeout_at(end, checking).await.ok().and_then(Result::ok).unwrap_or_default().into()
    }
}
