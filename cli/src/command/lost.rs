//! `lost apply`: writes again what an edge saved when the core lost history.
//!
//! An item that has been written since the fork (the last commit that the edge and the core share) is a
//! conflict, and is left as it is.
//! In a timestamp namespace the merge rule decides that. In a serial one the item's version does, or
//! for an item that is absent, the core's log.
//!
//! A put names the queued patches that its value includes, so that the core does not apply them again
//! when an edge that never had its answer delivers them. A queued call cannot be skipped like that: it
//! may write several items, of which only some are recovered. So a write that may include a call, or a
//! patch that it cannot name, is a conflict until every outbox has been delivered.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::{Bound, RangeBounds};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use clap::{Args, Subcommand};
use foreshore::item_json::write_item;
use foreshore::{
    Change, Condition, Db, Delete, Error, ErrorKind, Event, Expiry, Format, Item, Mode, Namespace,
    Op, Outcome, Position, Put, Result, Scope, Start, Values, Watch, Write,
};
use foreshore_json::fields::{ItemFields, Object};
use futures::future::try_join_all;
use futures::stream::TryStreamExt;
use serde_json::json;

use crate::output;
use crate::session::Session;
use crate::table::{Table, preview};

const BATCH_ITEMS: usize = 256;
const BATCH_BYTES: usize = 4 << 20;
/// The most that one put's patches may weigh, so that it fits in a batch that is nearly full.
const PATCH_BYTES: usize = 5 << 19;

#[derive(Subcommand)]
pub enum Command {
    /// Write the lost puts and deletes whose items have not changed since, and list the others
    Apply(ApplyArgs),
}

#[derive(Args)]
pub struct ApplyArgs {
    /// An edge's `lost` folder, or a folder or a file in it
    path: PathBuf,
    /// Only show what would happen
    #[arg(long)]
    dry_run: bool,
    /// Every edge has synced since the restore, so no outbox holds a patch or call that a lost write includes
    #[arg(long)]
    synced: bool,
    /// Also write the conflicts, over whatever is newer
    #[arg(long)]
    force: bool,
}

pub async fn run(session: &Session, Command::Apply(args): Command) -> Result<()> {
    let mut files = Vec::new();
    find_files(&args.path, &mut files)?;
    if files.is_empty() {
        return Err(Error::not_found(format!("{} holds no lost writes", args.path.display())));
    }
    let db = session.connect().await?;
    // Only an administrator can read every change since the fork.
    let needs = "this takes an administrator at a core";
    db.cores().await.map_err(|error| error.context(needs))?;
    let table = Table::new(&["NAMESPACE", "ID", "KEY", "LOST", "NOW", "CONFLICT"]);
    let mut recovery = Recovery { db: &db, session, args, table, counts: Counts::default() };
    for file in files {
        recovery.apply_file(&file).await.map_err(|error| error.context(file.display()))?;
    }
    recovery.finish()
}

fn unreadable(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |cause| Error::invalid(format!("cannot read {}: {cause}", path.display()))
}

/// Those of the latest fork first, since they hold the newest values.
fn find_files(path: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    if !path.metadata().map_err(unreadable(path))?.is_dir() {
        found.extend(path.extension().is_some_and(|it| it == "jsonl").then(|| path.into()));
        return Ok(());
    }
    let entries = fs::read_dir(path).and_then(|all| all.map(|it| Ok(it?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(unreadable(path))?;
    entries.sort_by_cached_key(|it| (it.metadata().and_then(|it| it.modified()).ok(), it.clone()));
    entries.iter().rev().try_for_each(|entry| find_files(entry, found))
}

/// One line of a file.
struct Lost {
    /// The last position that both histories share. Format 1 did not record it.
    since: Option<Position>,
    item: Item,
    is_delete: bool,
    /// The nonces of the queued patches that the value includes, oldest first.
    patches: Vec<u64>,
    /// It may include a queued call, or a patch that is not among them.
    has_unlisted: bool,
}

impl Lost {
    fn parse(line: &str, format: Format) -> Result<Self> {
        let object = Object::parse(line)?;
        let since = object.get("since").map(|it| it.get().trim_matches('"').parse()).transpose()?;
        let (put, delete) = (object.get("put"), object.get("delete"));
        let fields = ItemFields::parse(put.or(delete).map_or(line, |it| it.get()), &[])?;
        let missing = |field| Error::invalid(format!("the item has no {field:?}"));
        let value = fields.value(format)?.or(delete.map(|_| Bytes::new()));
        let item = Item {
            id: fields.id()?,
            key: fields.key()?,
            value: value.ok_or_else(|| missing("value"))?,
            timestamp: fields.timestamp()?.ok_or_else(|| missing("timestamp"))?,
            expires_at: fields.expires_at()?,
            vector: fields.vector()?,
            ..Item::default()
        };
        let patches = object.get("patches").map_or("[]", |it| it.get());
        let patches = serde_json::from_str(patches)
            .map_err(|_| Error::invalid("\"patches\" is not a list of whole numbers"))?;
        // An edge of format 1 receives the results of patches and calls, and lists none.
        let has_unlisted = since.is_none() || object.get("unlisted").is_some();
        Ok(Self { since, item, is_delete: delete.is_some(), patches, has_unlisted })
    }

    /// What its patches add to the weight of a put.
    fn weight_of_patches(&self, ns: &str) -> usize {
        let bare = Put::new(ns, &self.item.id, "");
        let marked = Put { includes: self.patches.clone(), ..bare.clone() };
        Op::from(marked).weight() - Op::from(bare).weight()
    }

    fn has_too_many_patches(&self, ns: &str) -> bool {
        self.weight_of_patches(ns) > PATCH_BYTES
    }

    fn is_in_effect(&self, current: Option<&Item>, since: Option<Position>) -> bool {
        current.map_or(self.is_delete, |it| {
            let Item { value, vector, expires_at, .. } = &self.item;
            // Patches that cancel out leave the value as it was, and the core must still learn of them.
            let lacks_patches = !self.patches.is_empty()
                && since.is_some_and(|since| it.version.0.seq <= since.seq);
            !self.is_delete
                && !lacks_patches
                && (&it.value, &it.vector, &it.expires_at) == (value, vector, expires_at)
        })
    }

    fn op(&self, ns: &str, is_stamped: bool, condition: Option<Condition>) -> Op {
        let Item { id, key, value, timestamp, expires_at, vector, .. } = self.item.clone();
        let timestamp = is_stamped.then_some(timestamp);
        if self.is_delete {
            return Delete { ns: ns.into(), id, key, timestamp, condition }.into();
        }
        let expiry = Some(expires_at.map_or(Expiry::Never, Expiry::At));
        let includes =
            if self.has_too_many_patches(ns) { Vec::new() } else { self.patches.clone() };
        Put { key, vector, timestamp, expiry, condition, includes, ..Put::new(ns, id, value) }
            .into()
    }
}

/// What the core's log says has been deleted in one namespace since the fork.
#[derive(Default)]
struct Deletes {
    /// How far the log has been read. None if it does not reach back far enough.
    through: Option<Position>,
    was_dropped: bool,
    items: HashSet<(String, Bytes)>,
    ranges: HashMap<String, Vec<Keys>>,
}

type Keys = (Bound<Bytes>, Bound<Bytes>);

impl Deletes {
    async fn catch_up(&mut self, db: &Db, namespace: &str) -> Result<()> {
        let Some(through) = self.through.take() else { return Ok(()) };
        let watch = Watch::new(Scope::all()).start(Start::After(through));
        let reading = async {
            let mut events = db.watch(watch.values(Values::None).finite()).await?;
            let mut last = through;
            while let Some(event) = events.try_next().await? {
                last = event.position().unwrap_or(last);
                let Event::Commit(commit) = event else { continue };
                commit.changes.into_iter().for_each(|change| self.record(change, namespace));
            }
            Ok::<_, Error>(last)
        };
        self.through = match reading.await {
            Err(error) if error.kind() == ErrorKind::HistoryLost => None,
            last => Some(last?),
        };
        Ok(())
    }

    fn record(&mut self, change: Change, namespace: &str) {
        match change {
            Change::Delete { ns, id, key, .. } if ns == namespace => {
                self.items.insert((id, key));
            }
            Change::DeleteRange { ns, id, from, to, .. } if ns == namespace => {
                let keys = (Bound::Included(from), to.map_or(Bound::Unbounded, Bound::Excluded));
                self.ranges.entry(id).or_default().push(keys);
            }
            Change::Catalog { entry, removed: true } => {
                self.was_dropped |= entry.strip_prefix("namespace/") == Some(namespace);
            }
            _ => {}
        }
    }

    fn has(&self, Item { id, key, .. }: &Item) -> bool {
        let mut ranges = self.ranges.get(id).into_iter().flatten();
        self.items.contains(&(id.clone(), key.clone())) || ranges.any(|keys| keys.contains(key))
    }
}

#[derive(Default)]
struct Counts {
    applied: u64,
    unchanged: u64,
    conflicts: u64,
}

struct Recovery<'a> {
    db: &'a Db,
    session: &'a Session,
    args: ApplyArgs,
    table: Table,
    counts: Counts,
}

const WRITTEN_SINCE: &str = "it has been written since";
const MAY_COUNT_TWICE: &str = "it may include a patch or call that is still in an outbox; \
                               sync every edge, and then give --synced";

impl Recovery<'_> {
    async fn apply_file(&mut self, path: &Path) -> Result<()> {
        let lines = BufReader::new(File::open(path).map_err(unreadable(path))?).lines();
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let ns = match self.db.namespace(&name).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                output::warn(format_args!("all of {} is in conflict: {error}", path.display()));
                self.counts.conflicts += lines.count() as u64;
                return Ok(());
            }
            ns => ns?,
        };
        let (mut batch, mut bytes, mut fork) = (Vec::new(), 0, None);
        let mut lines = (1..).zip(lines).peekable();
        while let Some((number, line)) = lines.next() {
            let lost = Lost::parse(&line.map_err(unreadable(path))?, ns.format);
            let lost = lost.map_err(|error| error.context(format_args!("line {number}")))?;
            let (since, deletes) = match &mut fork {
                Some(fork) => fork,
                None => {
                    let since = self.if_in_history(lost.since, &ns, &lost.item).await?;
                    fork.insert((since, Deletes { through: since, ..Deletes::default() }))
                }
            };
            bytes += lost.item.weight() + lost.weight_of_patches(&ns.name);
            batch.push(lost);
            if batch.len() == BATCH_ITEMS || bytes >= BATCH_BYTES || lines.peek().is_none() {
                self.apply_batch(&ns, &std::mem::take(&mut batch), *since, deletes).await?;
                bytes = 0;
            }
        }
        Ok(())
    }

    /// `position`, if the core's history still has it. A second restore may have gone further back.
    async fn if_in_history(
        &self,
        position: Option<Position>,
        ns: &Namespace,
        item: &Item,
    ) -> Result<Option<Position>> {
        let Some(position) = position else { return Ok(None) };
        let there = self.db.with_read_level(foreshore::ReadLevel::AtLeast(position));
        match there.get(&ns.name, &item.id, &item.key).await {
            Err(error) if error.kind() == ErrorKind::HistoryLost => Ok(None),
            read => read.map(|_| Some(position)),
        }
    }

    async fn apply_batch(
        &mut self,
        ns: &Namespace,
        batch: &[Lost],
        since: Option<Position>,
        deletes: &mut Deletes,
    ) -> Result<()> {
        let gets = batch.iter().map(|Lost { item, .. }| self.db.get(&ns.name, &item.id, &item.key));
        let current = try_join_all(gets).await?;
        // After the reads, so that it has the delete of each item that they found absent.
        if current.iter().any(Option::is_none) {
            deletes.catch_up(self.db, &ns.name).await?;
        }
        let (mut write, mut written) = (Write::new().independent(), Vec::new());
        for (lost, current) in batch.iter().zip(&current) {
            let current = current.as_ref();
            if lost.is_in_effect(current, since) {
                self.counts.unchanged += 1;
                continue;
            }
            let op = match self.args.force {
                true => Ok(lost.op(&ns.name, ns.rules.require_timestamp, None)),
                false => unless_changed(lost, current, ns, (since, deletes)).and_then(|op| {
                    let is_unsafe = lost.has_unlisted || lost.has_too_many_patches(&ns.name);
                    if is_unsafe && !self.args.synced { Err(MAY_COUNT_TWICE) } else { Ok(op) }
                }),
            };
            match op {
                Ok(op) => {
                    write.ops.push(op);
                    written.push((lost, current));
                }
                Err(why) => self.conflict(ns, (lost, current), why)?,
            }
        }
        if self.args.dry_run || written.is_empty() {
            self.counts.applied += written.len() as u64;
            return Ok(());
        }
        for (item, outcome) in written.into_iter().zip(self.db.write(write).await?.outcomes) {
            match outcome {
                Outcome::Rejected(error) => self.conflict(ns, item, error.message())?,
                Outcome::Superseded(_) => self.conflict(ns, item, WRITTEN_SINCE)?,
                _ => self.counts.applied += 1,
            }
        }
        Ok(())
    }

    fn conflict(
        &mut self,
        ns: &Namespace,
        (lost, current): (&Lost, Option<&Item>),
        why: &str,
    ) -> Result<()> {
        self.counts.conflicts += 1;
        if self.session.json {
            let mut line = format!(r#"{{"conflict":{},"ns":{}"#, json!(why), json!(ns.name));
            line += if lost.is_delete { r#","delete":"# } else { r#","put":"# };
            let mut line = line.into_bytes();
            write_item(&mut line, &lost.item, ns.format);
            line.extend(br#","now":"#);
            match current {
                Some(item) => write_item(&mut line, item, ns.format),
                None => line.extend(b"null"),
            }
            line.push(b'}');
            return output::json_text(line);
        }
        let shown = |item: Option<&Item>| item.map_or("(none)".into(), |it| preview(&it.value));
        self.table.push([
            ns.name.clone().into_bytes(),
            lost.item.id.clone().into(),
            lost.item.key.to_vec(),
            shown(Some(&lost.item).filter(|_| !lost.is_delete)),
            shown(current),
            why.into(),
        ]);
        if self.table.is_full() { self.table.print() } else { Ok(()) }
    }

    fn finish(mut self) -> Result<()> {
        let Counts { applied, unchanged, conflicts } = self.counts;
        if conflicts > 0 && !self.session.json {
            self.table.print()?;
        }
        let verb = if self.args.dry_run { "would apply" } else { "applied" };
        self.session.report(
            format_args!(
                "{verb} {applied}; {unchanged} in effect already; {conflicts} in conflict"
            ),
            json!({"applied": applied, "unchanged": unchanged, "conflicts": conflicts}),
        )?;
        match conflicts {
            0 => Ok(()),
            _ => Err(Error::condition_failed(
                "the items in conflict were left as they are; settle each, or overwrite all with --force",
            )),
        }
    }
}

/// Returns a write that is conditional on the item being unchanged, or the reason to skip it.
fn unless_changed(
    lost: &Lost,
    current: Option<&Item>,
    ns: &Namespace,
    (since, deletes): (Option<Position>, &Deletes),
) -> Result<Op, &'static str> {
    if deletes.was_dropped {
        return Err("its namespace has been dropped since");
    }
    if ns.mode == Mode::Timestamp {
        // A patch or call that was queued long ago is stamped early, however late it was applied. A line
        // of format 1 does not say where the fork was, so it has only the merge rule to go by.
        let may_be_patched = |it: &Item| {
            (lost.has_unlisted || !lost.patches.is_empty())
                && lost.since.is_some()
                && since.is_none_or(|since| it.version.0.seq > since.seq)
        };
        let is_superseded =
            current.is_some_and(|it| it.timestamp > lost.item.timestamp || may_be_patched(it));
        return if is_superseded { Err(WRITTEN_SINCE) } else { Ok(lost.op(&ns.name, true, None)) };
    }
    let since = since.ok_or("it is not known where the histories parted")?;
    let condition = match current {
        Some(item) if item.version.0.seq > since.seq => return Err(WRITTEN_SINCE),
        Some(item) => Condition::Version(item.version),
        None if deletes.has(&lost.item) => return Err("it has been deleted since"),
        None if deletes.through.is_none() => {
            return Err("the core's log is too short to tell whether it has been deleted since");
        }
        None => Condition::Absent,
    };
    Ok(lost.op(&ns.name, false, Some(condition)))
}
