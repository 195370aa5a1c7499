//! `recover`: going on with the one core that is left.

use std::path::Path;

use foreshore::Result;
use serde_json::json;

use crate::output;
use crate::session::Session;

pub fn run(session: &Session, data: &Path) -> Result<()> {
    let foreshore_core::Recovery { position, time, shut_out, voided_tickets, .. } =
        foreshore_core::recover(data)?;
    output::warn(format_args!(
        "any write after {time} is lost, even if the other cores acknowledged it. Edges that hold \
         such writes save them to a file when they reconnect"
    ));
    super::restore::warn_of_voided(voided_tickets);
    let others = if shut_out.is_empty() { "none".into() } else { shut_out.join(", ") };
    session.report(
        format_args!("this core is now the only voter, with everything through {position}; shut out: {others}"),
        json!({"position": position, "time": time, "shut_out": shut_out, "voided_tickets": voided_tickets}),
    )
}
