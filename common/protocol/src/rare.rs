//! Content that few replies have.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const HOLDS_T: &str = "it was made from a value of its type";

/// A box that is dropped through a dynamic call. It is encoded as its content is.
///
/// The code that drops an enum includes that of every variant, and is compiled again in each codegen
/// unit that uses the enum. This keeps a variant's share of it to one call.
pub struct Rare<T>(Box<dyn Any + Send + Sync>, PhantomData<fn() -> T>);

impl<T: Any> Rare<T> {
    pub fn into_inner(self) -> T {
        *self.0.downcast().expect(HOLDS_T)
    }
}

impl<T: Any + Send + Sync> From<T> for Rare<T> {
    fn from(content: T) -> Self {
        Self(Box::new(content), PhantomData)
    }
}

impl<T: Any> Deref for Rare<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.downcast_ref().expect(HOLDS_T)
    }
}

impl<T: Any> DerefMut for Rare<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.downcast_mut().expect(HOLDS_T)
    }
}

impl<T: Any + Send + Sync + Clone> Clone for Rare<T> {
    fn clone(&self) -> Self {
        Self::from(T::clone(self))
    }
}

impl<T: Any + fmt::Debug> fmt::Debug for Rare<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

impl<T: Any + PartialEq> PartialEq for Rare<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Any + Serialize> Serialize for Rare<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }
}

impl<'de, T: Any + Send + Sync + Deserialize<'de>> Deserialize<'de> for Rare<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::from)
    }
}

/// A reply's content, whether or not it is [`Rare`].
pub(crate) trait Content<T> {
    fn into_content(self) -> T;
}

impl<T> Content<T> for T {
    fn into_content(self) -> T {
        self
    }
}

impl<T: Any> Content<Box<T>> for Rare<T> {
    fn into_content(self) -> Box<T> {
        self.0.downcast().expect(HOLDS_T)
    }
}

impl<T: Any> Content<T> for Rare<T> {
    fn into_content(self) -> T {
        self.into_inner()
    }
}
