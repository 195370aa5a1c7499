//! A range of the log, and the part of it that one group of subscribers gets.
//!
//! A parcel only points into its range. Its bytes are cut out later, on the subscriber's own task, and
//! a group's first subscriber keeps the result for the others.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::FeedEvent;
use foreshore_model::splice::{self, Choice, Outline, StoredEffect};
use foreshore_model::{Position, Result, Timestamp, sort_by};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Snapshot, Table, View, previous, replication};
use parking_lot::Mutex;

use super::index::Values;
use super::router::{Group, Router, Routes, Touched};

/// A frame has its request's id and may be compressed, so a cut can need several. This many are kept.
const FRAMES_KEPT: usize = 3;
/// A range keeps the cuts of its largest groups, up to this many times its own size.
const CUTS_KEPT: usize = 2;
/// About what a range takes beyond its batches and tables.
const RANGE_OVERHEAD: usize = 512;
/// A patch marker goes by the values of the items that its commit wrote in its record, up to this many.
const MARKED_ITEMS: usize = 16;

/// The numbers of the effects on items, by their commit and their record without its table.
type ItemsByRecord<'a> = BTreeMap<(u64, &'a [u8]), Vec<u32>>;

/// A position, and the core's time there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Point {
    pub position: Position,
    pub time: Timestamp,
}

impl Point {
    pub fn of<S>(view: &View<S>) -> Self {
        Self { position: view.replica.position, time: view.replica.time }
    }

    /// The header of a batch that leads from `after` to here.
    pub fn header_after(self, after: Position) -> Batch {
        Batch { through: self.position, ..Batch::starting(after, self.time) }
    }
}

/// Consecutive commits, as they are stored.
pub struct LogRange {
    pub after: Point,
    pub through: Point,
    outline: Outline,
}

impl LogRange {
    /// About `max_bytes` of what follows `after`, which must not be the end of the log.
    pub fn read<S: Snapshot>(view: &View<S>, after: Point, max_bytes: usize) -> Result<Self> {
        let batches = view.encoded_log_after(after.position, max_bytes)?;
        let last = Batch::peek(batches.last().expect("the log goes on after this position"))?;
        let through = Point { position: last.through, time: last.time };
        Ok(Self { after, through, outline: Outline::new(batches, after.position)? })
    }

    /// The memory that it keeps alive.
    pub(crate) fn weight(&self) -> usize {
        self.outline.weight()
    }

    /// The key of each effect, in order.
    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.outline.effects().map(|effect| effect.key)
    }

    pub(super) fn effect(&self, number: u32) -> Result<Effect> {
        self.outline.effect(number).decode()
    }

    /// The values by which an effect is routed to the feeds that have equalities.
    fn values<'a>(&'a self, number: u32, items: &OnceCell<ItemsByRecord<'a>>) -> Values {
        let (stored, none) = (self.outline.effect(number), Values::Known(Default::default()));
        if keys::patch_marked_by(stored.key).is_some() {
            let items = items.get_or_init(|| self.items_by_record());
            let values = match place_of(&stored).and_then(|place| items.get(&place)) {
                Some(marked) if marked.len() > MARKED_ITEMS => Values::Unknown,
                marked => (marked.into_iter().flatten())
                    .map(|item| self.effect(*item).map_or(Values::Unknown, |it| Values::of(&it)))
                    .fold(none, Values::join),
            };
            return stored.author().map_or(Values::Unknown, |it| Values::Marked(values.into(), it));
        }
        let is_itemised =
            || number > 0 && keys::is_itemised_marker(self.outline.effect(number - 1).key);
        match stored.decode() {
            Ok(Effect::RangeDeleted { .. }) if is_itemised() => none,
            Ok(effect) if !Table::Chunk.holds(stored.key) => Values::of(&effect),
            _ => Values::Unknown,
        }
    }

    fn items_by_record(&self) -> ItemsByRecord<'_> {
        let mut items = ItemsByRecord::new();
        for (number, effect) in (0..).zip(self.outline.effects()) {
            if let Some(place) = place_of(&effect).filter(|_| Table::Item.holds(effect.key)) {
                items.entry(place).or_default().push(number);
            }
        }
        items
    }

    /// A parcel for each subscriber that the range concerns.
    pub(crate) fn into_parcels(self, router: &mut Router) -> Vec<(usize, Parcel)> {
        let Some((range, touched)) = self.route(router) else { return Vec::new() };
        let parcel = |group| Parcel { range: range.clone(), group };
        touched.into_iter().map(|(subscriber, group)| (subscriber, parcel(group))).collect()
    }

    /// None if it concerns nobody.
    pub(super) fn route(self, router: &mut Router) -> Option<(Arc<RoutedRange>, Touched)> {
        let concerns_client =
            |effect| self.effect(effect).is_ok_and(|it| replication::concerns_client(&it));
        let (routes, touched) = {
            let items = OnceCell::new();
            let values = |effect: u32| self.values(effect, &items);
            router.route(self.keys(), concerns_client, &values)
        };
        (!touched.is_empty()).then(|| (Arc::new(RoutedRange::new(self, routes)), touched))
    }
}

/// The commit of an effect, and its record without the table.
fn place_of<'a>(effect: &StoredEffect<'a>) -> Option<(u64, &'a [u8])> {
    Some((effect.position.seq, &Scoped::parse(effect.key).ok()?.record[1..]))
}

pub(super) struct RoutedRange {
    range: LogRange,
    routes: Routes,
    /// One for each group.
    parts: Vec<Part>,
    /// The memory that it keeps alive, with the cuts and frames that it may come to keep.
    pub weight: usize,
}

#[derive(Default)]
struct Part {
    bytes: usize,
    has_catalog: bool,
    /// None unless the group shares its cuts.
    cuts: Option<Mutex<Vec<Arc<Cut>>>>,
}

impl RoutedRange {
    fn new(range: LogRange, routes: Routes) -> Self {
        let measure = |list: &Vec<u32>| {
            let effects = list.iter().map(|effect| range.outline.effect(*effect));
            let bytes: usize = effects.map(|effect| effect.size()).sum();
            (bytes, Table::Catalog.holds(range.outline.effect(list[0]).key))
        };
        let lists = Vec::from_iter(routes.lists.iter().map(measure));
        let mut parts = vec![Part::default()];
        for &Group { parent, list, .. } in &routes.groups[1..] {
            let ((bytes, is_catalog), parent) = (lists[list], &parts[parent]);
            let has_catalog = parent.has_catalog || is_catalog;
            parts.push(Part { bytes: parent.bytes + bytes, has_catalog, cuts: None });
        }

        let listed: usize = routes.lists.iter().map(|list| size_of_val(&list[..])).sum();
        let tables = listed + parts.len() * (size_of::<Part>() + size_of::<Group>());
        let (mut weight, mut room) =
            (RANGE_OVERHEAD + range.weight() + tables, CUTS_KEPT * range.weight());
        let size = |group: &usize| routes.groups[*group].subscribers;
        let mut shared = Vec::from_iter((0..parts.len()).filter(|group| size(group) > 1));
        sort_by(&mut shared, |a, b| size(b).cmp(&size(a)));
        for group in shared {
            let part = &mut parts[group];
            if !part.has_catalog && part.bytes <= room {
                room -= part.bytes;
                weight += part.bytes * (1 + FRAMES_KEPT);
                part.cuts = Some(Mutex::default());
            }
        }
        Self { range, routes, parts, weight }
    }
}

/// The effects in a range of the log that concern one subscriber.
pub struct Parcel {
    pub(super) range: Arc<RoutedRange>,
    pub(super) group: usize,
}

impl Parcel {
    fn part(&self) -> &Part {
        &self.range.parts[self.group]
    }

    /// Where its range starts. Nothing between the subscriber's position and this concerns it.
    pub fn after(&self) -> Point {
        self.range.range.after
    }

    pub fn through(&self) -> Point {
        self.range.range.through
    }

    /// About the size of its effects, as they are stored.
    pub fn bytes(&self) -> usize {
        self.part().bytes
    }

    /// Whether it has any entry of the catalog, which may change what the subscriber should get.
    pub fn has_catalog(&self) -> bool {
        self.part().has_catalog
    }

    /// For a parcel with no entry of the catalog: whether it has rows of a namespace that passes `test`.
    /// Of the rows that it has under `*`, only the first is looked at.
    pub fn touches(&self, test: impl Fn(&str) -> bool) -> bool {
        let RoutedRange { range, routes, .. } = &*self.range;
        let mut firsts = routes.lists_of(self.group).map(|list| range.outline.effect(list[0]).key);
        firsts.any(|key| keys::namespace_in(key).is_none_or(&test))
    }

    /// Its effects in the commits after `position`.
    pub fn effects_after(&self, position: Position) -> Vec<StoredEffect<'_>> {
        let RoutedRange { range, routes, .. } = &*self.range;
        let effects = routes.effects_of(self.group).into_iter().map(|it| range.outline.effect(it));
        effects.filter(|effect| effect.position.seq > position.seq).collect()
    }

    /// The same, decoded, as a batch that leads to the end of the range.
    pub fn decode_after(&self, position: Position) -> Result<Batch> {
        let header = self.through().header_after(position);
        let encoded = splice::splice(&self.effects_after(position), &header, |_| Ok(Choice::Keep))?;
        encoded.map_or(Ok(header), Batch::from_bytes)
    }

    /// The whole parcel as a feed's message, if other subscribers have the same parcel. Previous rows
    /// over `max_previous` bytes are elided.
    pub fn shared_cut(&self, max_previous: usize) -> Result<Option<Arc<Cut>>> {
        // The lock is held while the cut is made, so that the others wait for it and do not repeat it.
        let Some(mut cuts) = self.part().cuts.as_ref().map(Mutex::lock) else { return Ok(None) };
        if let Some(cut) = cuts.iter().find(|cut| cut.max_previous == max_previous) {
            return Ok(Some(cut.clone()));
        }
        let after = self.after().position;
        let (effects, header) = (self.effects_after(after), self.through().header_after(after));
        let event = previous::splice(&effects, &header, max_previous, |_| Ok(Choice::Keep))?;
        let cut =
            event.map(|event| Arc::new(Cut { event, max_previous, frames: Mutex::default() }));
        cuts.extend(cut.clone());
        Ok(cut)
    }
}

/// A message that several feeds send.
pub struct Cut {
    pub event: FeedEvent,
    max_previous: usize,
    /// A frame is None while its place is only reserved.
    frames: Mutex<Vec<(FrameKey, Option<Bytes>)>>,
}

/// The id of a feed's request, and whether its edge reads compressed frames.
pub type FrameKey = (u64, bool);

impl Cut {
    /// Has all feeds with this key share one frame, unless too many other keys came first.
    pub(crate) fn reserve(&self, key: FrameKey) {
        let mut frames = self.frames.lock();
        if frames.len() < FRAMES_KEPT && frames.iter().all(|(kept, _)| *kept != key) {
            frames.push((key, None));
        }
    }

    /// Whether the feeds with this key share one frame, which may have yet to be made.
    pub(crate) fn keeps(&self, key: FrameKey) -> bool {
        self.frames.lock().iter().any(|(kept, _)| *kept == key)
    }

    /// That frame, if it has been made.
    pub(crate) fn kept_frame(&self, key: FrameKey) -> Option<Bytes> {
        self.frames.lock().iter().find(|(kept, _)| *kept == key).and_then(|(_, it)| it.clone())
    }

    /// Its frame for feeds with this key. `encode` makes it for the first of them.
    pub(crate) fn frame(&self, key: FrameKey, encode: impl FnOnce() -> Bytes) -> Bytes {
        self.reserve(key);
        let mut frames = self.frames.lock();
        if let Some((_, frame)) = frames.iter_mut().find(|(kept, _)| *kept == key) {
            return frame.get_or_insert_with(encode).clone();
        }
        drop(frames);
        encode()
    }
}
