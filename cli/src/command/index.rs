//! `index`.

use std::time::Duration;

use clap::Subcommand;
use foreshore::{Index, IndexStatus, Query, Result, Scope};
use foreshore_json::options::IndexOptions;
use foreshore_json::reports;
use indicatif::{ProgressBar, ProgressFinish};
use serde_json::json;

use crate::field_check::warn_if_absent;
use crate::output;
use crate::session::Session;
use crate::table::{Table, or_dash};

const WAIT_TIMEOUT: Duration = Duration::from_hours(24);

#[derive(Subcommand)]
pub enum Command {
    /// Index a namespace's vectors, its text, or fields of its values; it is built in the background
    Create {
        ns: String,
        name: String,
        #[command(flatten)]
        options: IndexOptions,
    },
    /// Show the state of each index on this node
    List { ns: Option<String> },
    /// Wait until this node has built an index, or all of a namespace's, or all
    Wait { ns: Option<String>, name: Option<String> },
    /// Remove an index; the items stay
    Drop { ns: String, name: String },
}

pub async fn run(session: &Session, command: Command) -> Result<()> {
    let db = session.connect().await?;
    let (done, position, ns, name) = match command {
        Command::List { ns } => {
            let mut all = db.indexes().await?;
            if let Some(ns) = ns {
                db.namespace(&ns).await.map(|_| all.retain(|it| it.ns == ns))?;
            }
            return print(session, &all);
        }
        Command::Wait { ns, name } => return wait(session, ns, name).await,
        Command::Create { ns, name, options } => {
            let (fields, text) = (options.field.clone(), options.text.clone());
            let position = db.administer(options.create(ns.clone(), name.clone())?).await?;
            // Only a warning, since an index may be made ahead of the items that will have its field.
            let paths = fields.iter().flat_map(|it| it.fields()).map(|it| &it.path);
            let paths = paths.chain(text.iter().flat_map(|it| &it.0));
            warn_if_absent(&db, &Query::scope(Scope::new(&ns, "")), paths.collect()).await;
            ("created", position, ns, name)
        }
        Command::Drop { ns, name } => ("dropped", db.drop_index(&ns, &name).await?, ns, name),
    };
    session.report(
        format_args!("{done} index {name} of {ns}"),
        json!({"ns": ns, "name": name, "position": position}),
    )
}

async fn wait(session: &Session, ns: Option<String>, name: Option<String>) -> Result<()> {
    let db = session.connect_with_default_timeout(WAIT_TIMEOUT).await?;
    let mut namespaces = match ns {
        Some(ns) => vec![ns],
        None => db.indexes().await?.into_iter().map(|it| it.ns).collect(),
    };
    namespaces.dedup();
    let (line, mut all) =
        (ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear), Vec::new());
    let show = |it: &IndexStatus| {
        line.set_message(format!(
            "{} {}: {} of {} built",
            it.stage,
            it.index.name(),
            it.built,
            it.items
        ))
    };
    for ns in namespaces {
        all.extend(db.wait_for_indexes(&ns, name.as_deref(), show).await?);
    }
    drop(line);
    print(session, &all)
}

fn print(session: &Session, statuses: &[IndexStatus]) -> Result<()> {
    let mut table = Table::new(&["NAMESPACE", "NAME", "OF", "STAGE", "ITEMS", "BUILT", "UNFIT"]);
    for status @ IndexStatus { ns, index, stage, items, built, unfit, problem } in statuses {
        if session.json {
            output::json(&reports::index(status))?;
            continue;
        }
        let (of, counts) = match index {
            Index::Vector(it) => (
                format!("vectors of {}, by {}", it.dim, it.metric),
                [items, built, unfit].map(Some),
            ),
            Index::Field(it) => (format!("field {}", it.fields()), [None; 3]),
            Index::Text(it) => {
                let fields = Vec::from_iter(it.fields.iter().map(ToString::to_string)).join(", ");
                let language =
                    it.language.as_ref().map(|it| format!(", in {it}")).unwrap_or_default();
                (format!("text of {fields}{language}"), [Some(items), Some(built), None])
            }
            _ => Default::default(),
        };
        table.push(
            [ns.clone(), index.name().into(), of, stage.to_string()]
                .into_iter()
                .chain(counts.map(or_dash)),
        );
        if let Some(problem) = problem {
            output::warn(format_args!("index {} of {ns}: {problem}", index.name()));
        }
    }
    table.print()
}
