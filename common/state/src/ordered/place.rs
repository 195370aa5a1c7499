//! An item's place in a query's order, and the page token that names one.
//!
//! A token is `mark, fingerprint, sort key, 0, item`, where `item` is the item's key from its id on.
//! The next page has what comes after that place, whether or not the item is still there. A token
//! only leaves items out, so a forged one reads nothing outside its query.
//!
//! A long sort key would not fit in a URL. Its token has the key's start and, after the zero, its
//! digest. The rest is read from the item again. If that has changed, the start still places every
//! key that starts otherwise, and the digest every equal one. No token of bounded size could place
//! a different key with the same start, so one of those is an error.

use std::cmp::Ordering;

use bytes::Bytes;
use foreshore_model::limits::TOKEN_KEY_BYTES;
use foreshore_model::{Error, Order, PageToken, Query, Result, SortKey};

use super::source::Source;
use crate::keys::Scoped;
use crate::lookup::joined;
use crate::scan::foreign_token;

/// The bits of a token's first byte. An unordered scan's token has neither of the high ones.
const ORDERED: u8 = 0x80;
const SHORTENED: u8 = 0x40;
const REVERSE: u8 = 1;

/// Places compare in the order of the query's answer.
#[derive(PartialEq, Eq)]
pub(crate) struct Place {
    pub key: SortKey,
    pub row_key: Bytes,
    pub is_reversed: bool,
}

impl Ord for Place {
    fn cmp(&self, other: &Self) -> Ordering {
        self.directed((&self.key, &self.row_key).cmp(&(&other.key, &other.row_key)))
    }
}

impl PartialOrd for Place {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Place {
    pub fn directed(&self, ascending: Ordering) -> Ordering {
        if self.is_reversed { ascending.reverse() } else { ascending }
    }

    /// Whether it comes before every place with this sort key.
    pub fn has_key_before(&self, key: &SortKey) -> bool {
        self.directed(self.key.cmp(key)).is_lt()
    }

    /// Its sort key's parts for the first fields.
    pub fn leading(&self, fields: usize) -> &[u8] {
        &self.key.0[..self.key.parts().take(fields).map(<[u8]>::len).sum::<usize>()]
    }

    pub fn token(&self, order: &Order, namespace: &[u8]) -> PageToken {
        let key = &self.key.0[..self.key.0.len().min(TOKEN_KEY_BYTES)];
        let digest = (key.len() < self.key.0.len()).then(|| self.key.digest());
        let mark = mark(self.is_reversed) | (u8::from(digest.is_some()) * SHORTENED);
        let digest = digest.as_ref().map_or(&[][..], |digest| &digest[..]);
        let item = &self.row_key[namespace.len()..];
        PageToken(
            [&[mark][..], &order.fingerprint()[..], key, &[0][..], digest, item].concat().into(),
        )
    }
}

fn mark(is_reversed: bool) -> u8 {
    ORDERED | (u8::from(is_reversed) * REVERSE)
}

/// Where a page starts.
pub(super) enum After {
    Nothing,
    Place(Place),
    /// Only the start of the sort key and its digest are known, because its item has changed.
    Shortened(Place, [u8; 32]),
}

impl After {
    pub fn of(
        query: &Query,
        order: &Order,
        namespace: &[u8],
        source: &mut dyn Source,
    ) -> Result<Self> {
        let Some(PageToken(token)) = &query.resume else { return Ok(Self::Nothing) };
        let (place, digest) = parse(token, order, query.reverse, namespace)
            .filter(|(place, _)| source.records().iter().any(|it| it.contains(&place.row_key)))
            .filter(|(place, _)| Scoped::parse(&place.row_key).is_ok())
            .ok_or_else(foreign_token)?;
        let Some(digest) = digest else { return Ok(Self::Place(place)) };
        let value = source.item(&place.row_key)?.map(|item| source.value(&item)).transpose()?;
        Ok(match value.map(|value| order.key(&value)).filter(|key| key.digest() == digest) {
            Some(key) => Self::Place(Place { key, ..place }),
            None => Self::Shortened(place, digest),
        })
    }

    /// The place that an index can skip to.
    pub fn place(&self) -> Option<&Place> {
        if let Self::Place(place) = self { Some(place) } else { None }
    }

    /// Whether an item at this place belongs on this page or a later one.
    pub fn admits(&self, place: &Place) -> Result<bool> {
        match self {
            Self::Nothing => Ok(true),
            Self::Shortened(last, digest) if place.key.0.starts_with(&last.key.0) => {
                // The item that the token names has moved a little, and has been seen.
                if place.row_key == last.row_key || place.key.digest() == *digest {
                    return Ok(last.directed(last.row_key.cmp(&place.row_key)).is_lt());
                }
                Err(Error::invalid(format!(
                    "the last item of the previous page has been changed or deleted, and another \
                     item's sort values differ from its own only after the first {TOKEN_KEY_BYTES} \
                     bytes, which are all that a token holds; start again, or order by shorter values"
                )))
            }
            Self::Place(last) | Self::Shortened(last, _) => Ok(last < place),
        }
    }
}

fn parse(
    token: &[u8],
    order: &Order,
    is_reversed: bool,
    namespace: &[u8],
) -> Option<(Place, Option<[u8; 32]>)> {
    let (first, rest) = token.split_first()?;
    let rest = rest.strip_prefix(&order.fingerprint()[..])?;
    let end = rest.iter().position(|byte| *byte == 0).filter(|end| *end <= TOKEN_KEY_BYTES)?;
    let (key, rest) = (SortKey(rest[..end].to_vec()), &rest[end + 1..]);
    let (digest, item) = match first & SHORTENED {
        0 => (None, rest),
        _ => rest.split_first_chunk::<32>().map(|(digest, item)| (Some(*digest), item))?,
    };
    let is_whole = digest.is_some() || key.parts().count() == order.fields().len();
    let place = Place { key, row_key: joined(namespace, item), is_reversed };
    (first & !SHORTENED == mark(is_reversed) && is_whole).then_some((place, digest))
}
