//! `verify`: whether an edge holds just what the core does.

use std::time::Duration;

use foreshore::verify::Verification;
use foreshore::{Error, Result};
use serde_json::json;

use crate::output;
use crate::session::Session;
use crate::table::Table;

const TIMEOUT: Duration = Duration::from_hours(1);

pub async fn run(session: &Session, repair: bool) -> Result<()> {
    let found = session.connect_with_default_timeout(TIMEOUT).await?.verify(repair).await?;
    let Verification { position, rows, differences, repaired } = &found;
    if session.json {
        output::json(&json!({
            "matches": found.matches(),
            "position": position,
            "rows": rows,
            "differences": differences,
            "repaired": repaired,
        }))?;
    } else {
        let mut table = Table::new(&["NAMESPACE", "FROM ID", "TO ID", "ROWS ON CORE", "ROWS HERE"]);
        for it in differences {
            let [core, edge] = [it.core_rows, it.edge_rows].map(|rows| rows.to_string());
            table.push([&it.ns, &it.first_id, &it.last_id, &core, &edge]);
        }
        table.print()?;
        if found.matches() {
            let repair_note = if *repaired { "copied those ranges again; " } else { "" };
            output::line(format_args!(
                "{repair_note}the edge matches the core: {rows} rows, at {position}"
            ))?;
        }
    }
    match (found.matches(), repair) {
        (true, _) => Ok(()),
        (false, false) => Err(Error::internal(
            "the edge differs from the core; `verify --repair` copies those ranges again",
        )),
        (false, true) => {
            Err(Error::internal("the edge still differs after a repair; check its disk"))
        }
    }
}
