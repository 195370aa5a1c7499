//! Generated items. Each follows from its number, so whatever is read back can be checked.

use std::cell::Cell;

use foreshore::admin::NewNamespace;
use foreshore::{Bytes, Db, Format, Put, Query, Scope, Write};
use futures::TryStreamExt;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

use crate::load::repeat;

pub const VALUE_BYTES: usize = 100;
const BATCH: u64 = 1_000;
const SAMPLES: u64 = 1_000;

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

/// A serial namespace of bytes, and how many items have been put in it.
pub struct Items {
    pub ns: &'static str,
    id: fn(u64) -> String,
    value_bytes: usize,
    written: Cell<u64>,
}

impl Items {
    pub async fn create(admin: &Db, ns: &'static str, id: fn(u64) -> String) -> Self {
        let new = NewNamespace::new(ns).format(Format::Bytes);
        admin.create_namespace(new).await.expect("the namespace is created");
        Self { ns, id, value_bytes: VALUE_BYTES, written: Cell::new(0) }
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

    fn item(&self, n: u64) -> Put {
        Put::new(self.ns, (self.id)(n), value(n, self.value_bytes))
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

    pub async fn check_item(&self, db: &Db, n: u64) {
        let item = db.get(self.ns, &(self.id)(n), "").await.expect("the get is answered");
        let expected = Bytes::from(value(n, self.value_bytes));
        assert!(item.is_some_and(|item| item.value == expected), "item {n} is missing or wrong");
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
