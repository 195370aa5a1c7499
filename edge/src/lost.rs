//! What an edge held and the core has lost, saved before the edge follows the core's new history.
//!
//! The files are `lost/POSITION/NS.jsonl`, in the form that `import` reads. They are the operator's
//! to look through and remove, and the edge's status points to them until then.

use std::fs;
use std::path::Path;

use foreshore_model::item_json::write_item;
use foreshore_model::{Error, Namespace, Query, Result, Scope, Scopes, Timestamp};
use foreshore_state::{Reader, Replica, Snapshot, View};

use crate::platform::Platform;

const FOLDER: &str = "lost";
pub(crate) const FORKED: &str =
    "the core has lost history that this edge holds, so the edge is copying anew";

pub(crate) fn notice(dir: &Path) -> Option<String> {
    let folder = dir.join(FOLDER);
    fs::read_dir(&folder).ok()?.next().map(|_| {
        format!(
            "the core lost items that this edge held, and they are saved under {}; \
             import those that you want back, then remove that folder",
            folder.display()
        )
    })
}

/// Saves the items of `old` that were written by commits outside the history of `new`. Doing it
/// again after a crash writes the same files. Returns how many there were.
pub(crate) fn save<S: Snapshot>(
    platform: &dyn Platform,
    dir: &Path,
    old: &View<S>,
    new: &Replica,
    now: Timestamp,
) -> Result<u64> {
    let folder = dir.join(FOLDER).join(old.position().to_string());
    let (reader, mut total) = (Reader { pending: None, ..old.reader(now) }, 0);
    for ns in old.catalog().namespaces.values() {
        let whole = Scopes::from(vec![Scope::new(&ns.name, "")]);
        let held = old.held.as_ref().map(|held| held.intersection(&whole)).unwrap_or_default();
        let path = folder.join(format!("{}.jsonl", ns.name));
        let failed = |cause| Error::internal(format!("cannot write {}: {cause}", path.display()));
        let mut file = None;
        for scope in held.iter() {
            each_lost(&reader, ns, scope, new, |line| {
                total += 1;
                let file = match &mut file {
                    Some(file) => file,
                    None => file.insert(platform.write_file(&path).map_err(failed)?),
                };
                file.write_all(line).map_err(failed)
            })?;
        }
        // The old state is deleted next.
        file.map_or(Ok(()), |file| file.finish()).map_err(failed)?;
    }
    Ok(total)
}

fn each_lost<S: Snapshot>(
    reader: &Reader<S>,
    ns: &Namespace,
    scope: &Scope,
    new: &Replica,
    mut keep: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut rest = Some(Query::scope(scope.clone()));
    while let Some(query) = rest {
        let page = reader.page(&query, || false)?;
        for mut item in page.items.into_iter().filter(|item| !new.has_reached(item.version.0)) {
            reader.load(ns, &mut item)?;
            let mut line = Vec::new();
            write_item(&mut line, &item, ns.format);
            line.push(b'\n');
            keep(&line)?;
        }
        rest = page.next.map(|token| query.resume(token));
    }
    Ok(())
}
