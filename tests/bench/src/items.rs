//! Generated items. Each follows from its number, so whatever is read back can be checked.

use std::cell::{Cell, RefCell};
use std::time::SystemTime;

use foreshore::admin::NewNamespace;
use foreshore::{Db, Format, Mode, Outcome, Put, Query, Scope, Timestamp, Write};
use futures::TryStreamExt;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

use crate::load::repeat;

pub const VALUE_BYTES: usize = 100;
const BATCH: u64 = 1_000;
const SAMPLES: u64 = 1_000;
/// A prime, so that steps of it visit every item before any twice.
const STRIDE: u64 = 2_654_435_761;

/// Sixteen characters, in the order of the numbers.
pub fn ordered_id(n: u64) -> String {
    format!("{n:016}")
}

/// Sixteen characters, in no order, and different for each number.
pub fn scattered_id(n: u64) -> String {
    format!("{:016x}", n.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Random, so that compression flatters nothing.
pub fn value(n: u64, bytes: usize) -> Vec<u8> {
    let mut value = vec![0; bytes];
    SmallRng::seed_from_u64(n).fill_bytes(&mut value);
    value
}

fn now() -> Timestamp {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().expect("the clock is set");
    Timestamp::from_micros(elapsed.as_micros() as i64)
}

/// Counts the items of a scope by reading their keys.
pub async fn count(db: &Db, scope: Scope) -> u64 {
    let items = db.scan(Query::scope(scope).keys_only());
    items.try_fold(0, async |count, _| Ok(count + 1)).await.expect("the scan ends")
}

/// Writes `count` items in batches.
pub async fn write_all(db: &Db, count: u64, put: impl Fn(u64) -> Put) {
    repeat(count.div_ceil(BATCH), 4, async |batch| {
        let write: Write = (batch * BATCH..count.min((batch + 1) * BATCH)).map(&put).collect();
        db.write(write).await.expect("the batch is written");
    })
    .await;
}

/// A namespace of bytes, and what has been put in it.
pub struct Items {
    pub ns: &'static str,
    id: fn(u64) -> String,
    mode: Mode,
    value_bytes: usize,
    written: Cell<u64>,
    overwritten: Cell<u64>,
    /// How often each item has been overwritten, which shows in the last byte of its value.
    generations: RefCell<Vec<u8>>,
}

impl Items {
    pub async fn create(admin: &Db, ns: &'static str, id: fn(u64) -> String) -> Self {
        Self::create_in(Mode::Serial, admin, ns, id).await
    }

    pub async fn create_in(
        mode: Mode,
        admin: &Db,
        ns: &'static str,
        id: fn(u64) -> String,
    ) -> Self {
        let new = NewNamespace::new(ns).mode(mode).format(Format::Bytes);
        admin.create_namespace(new).await.expect("the namespace is created");
        let (written, overwritten, generations) = Default::default();
        Self { ns, id, mode, value_bytes: VALUE_BYTES, written, overwritten, generations }
    }

    /// `count` items in namespace `items`, among which new ones will fall at random.
    pub async fn scattered(admin: &Db, count: u64) -> Self {
        let items = Self::create(admin, "items", scattered_id).await;
        items.load(admin, count).await;
        items
    }

    /// The usual data: `count` items with ordered ids in namespace `items`.
    pub async fn loaded(admin: &Db, count: u64) -> Self {
        let items = Self::create(admin, "items", ordered_id).await;
        items.load(admin, count).await;
        items
    }

    pub fn with_values_of(self, value_bytes: usize) -> Self {
        Self { value_bytes, ..self }
    }

    pub fn written(&self) -> u64 {
        self.written.get()
    }

    pub fn scope(&self) -> Scope {
        Scope::new(self.ns, "")
    }

    pub fn id(&self, n: u64) -> String {
        (self.id)(n)
    }

    fn value(&self, n: u64) -> Vec<u8> {
        let mut value = value(n, self.value_bytes);
        value[self.value_bytes - 1] ^= self.generations.borrow().get(n as usize).unwrap_or(&0);
        value
    }

    fn item(&self, n: u64) -> Put {
        let put = Put::new(self.ns, self.id(n), self.value(n));
        match self.mode {
            Mode::Serial => put,
            Mode::Timestamp => put.timestamp(now()),
        }
    }

    /// Adds `count` items, in batches.
    pub async fn load(&self, db: &Db, count: u64) {
        let first = self.written.replace(self.written() + count);
        write_all(db, count, |n| self.item(first + n)).await;
    }

    /// Adds one item, as a commit of its own.
    pub async fn put(&self, db: &Db) {
        let n = self.written.replace(self.written() + 1);
        db.write(self.item(n)).await.expect("the put is acknowledged");
    }

    /// Gives new values to `count` items that lie far apart, in one commit.
    pub async fn overwrite(&self, db: &Db, count: u64) {
        let (first, held) =
            (self.overwritten.replace(self.overwritten.get() + count), self.written());
        let renew = |step: u64| {
            let (n, mut generations) = (step % held * STRIDE % held, self.generations.borrow_mut());
            generations.resize(held as usize, 0);
            generations[n as usize] = generations[n as usize].wrapping_add(1);
            drop(generations);
            self.item(n)
        };
        let write: Write = (first..first + count).map(renew).collect();
        let receipt = db.write(write).await.expect("the write is acknowledged");
        assert!(matches!(receipt.outcome(), Outcome::Applied(_)), "the write took no effect");
    }

    pub async fn check_item(&self, db: &Db, n: u64) {
        let item = db.get(self.ns, &self.id(n), "").await.expect("the get is answered");
        assert!(
            item.is_some_and(|item| item.value == self.value(n)),
            "item {n} is missing or wrong"
        );
    }

    /// Reads back a spread of the items, the first and the last among them.
    pub async fn check_sample(&self, db: &Db) {
        let last = self.written() - 1;
        repeat(SAMPLES + 1, 64, async |n| self.check_item(db, last * n / SAMPLES).await).await;
    }

    /// Also counts them all.
    pub async fn check(&self, db: &Db) {
        self.check_sample(db).await;
        assert_eq!(count(db, self.scope()).await, self.written(), "items are missing");
    }
}
