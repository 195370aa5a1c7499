//! The catalog's maps.
//!
//! imbl's tree adds over 20 kB of code for each type of key and value. So every map here is the same
//! tree, of an enum, behind a type that lets only one variant in.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Index};
use std::sync::Arc;

use foreshore_model::catalog::{Invitation, Member, Plugin};
use foreshore_model::user::Issuer;
use foreshore_model::{Grant, Namespace, Sink};
use imbl::shared_ptr::DefaultSharedPtr;
use imbl::{OrdMap, ordmap};

type Tree = OrdMap<String, Value>;

/// What a [`ByName`] can hold.
pub trait Held: Sized {
    fn wrap(value: Arc<Self>) -> Value;

    /// Panics unless `value` came from this type's [`Held::wrap`].
    fn of(value: &Value) -> &Arc<Self>;
}

macro_rules! values {
    ($($kind:ident),+) => {
        #[derive(Clone)]
        pub enum Value {
            /// In a [`NameSet`].
            Present,
            $($kind(Arc<$kind>)),+
        }

        $(impl Held for $kind {
            fn wrap(value: Arc<Self>) -> Value {
                Value::$kind(value)
            }

            #[inline]
            fn of(value: &Value) -> &Arc<Self> {
                let Value::$kind(value) = value else { unreachable!("a map holds one type") };
                value
            }
        })+
    };
}

values!(Grant, Invitation, Issuer, Member, NameSet, Namespace, Plugin, Sink, String);

// These two are not generic, so that no other crate compiles the tree's code again.
fn insert(tree: &mut Tree, name: String, value: Value) {
    tree.insert(name, value);
}

fn remove(tree: &mut Tree, name: &str) -> Option<Value> {
    tree.remove(name)
}

/// Shared values in the order of their names. Cloned in constant time.
pub struct ByName<T>(Tree, PhantomData<fn() -> T>);

impl<T: Held> ByName<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// True only if one is a clone of the other, and neither has changed since.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }

    pub fn get(&self, name: &str) -> Option<&Arc<T>> {
        self.0.get(name).map(T::of)
    }

    pub fn contains_key(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn iter(&self) -> Iter<'_, T> {
        Iter(self.0.iter(), PhantomData)
    }

    /// The entries from the name `first` on.
    pub fn iter_from(&self, first: &str) -> impl Iterator<Item = (&String, &Arc<T>)> {
        let rest = self.0.range::<_, str>((Bound::Included(first), Bound::Unbounded));
        rest.map(|(name, value)| (name, T::of(value)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn values(&self) -> Values<'_, T> {
        Values(self.iter())
    }

    pub(crate) fn insert(&mut self, name: String, value: Arc<T>) {
        insert(&mut self.0, name, T::wrap(value));
    }

    pub(crate) fn remove(&mut self, name: &str) -> Option<Arc<T>> {
        remove(&mut self.0, name).map(|value| T::of(&value).clone())
    }
}

impl<T> Default for ByName<T> {
    fn default() -> Self {
        Self(Tree::new(), PhantomData)
    }
}

impl<T> Clone for ByName<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: Held + fmt::Debug> fmt::Debug for ByName<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl<T: Held, Name: AsRef<str> + ?Sized> Index<&Name> for ByName<T> {
    type Output = Arc<T>;

    fn index(&self, name: &Name) -> &Arc<T> {
        self.get(name.as_ref()).expect("the catalog has an entry of this name")
    }
}

impl<'a, T: Held> IntoIterator for &'a ByName<T> {
    type Item = (&'a String, &'a Arc<T>);
    type IntoIter = Iter<'a, T>;

    fn into_iter(self) -> Iter<'a, T> {
        self.iter()
    }
}

pub struct Iter<'a, T>(ordmap::Iter<'a, String, Value, DefaultSharedPtr>, PhantomData<&'a T>);

impl<'a, T: Held> Iterator for Iter<'a, T> {
    type Item = (&'a String, &'a Arc<T>);

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|(name, value)| (name, T::of(value)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

pub struct Values<'a, T>(Iter<'a, T>);

impl<'a, T: Held> Iterator for Values<'a, T> {
    type Item = &'a Arc<T>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|(_, value)| value)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

/// Names in order. Cloned in constant time.
#[derive(Clone, Default)]
pub struct NameSet(Tree);

impl NameSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn insert(&mut self, name: &str) {
        insert(&mut self.0, name.to_owned(), Value::Present);
    }

    pub fn remove(&mut self, name: &str) {
        remove(&mut self.0, name);
    }
}

impl fmt::Debug for NameSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}
