//! A get and its reply, in forms that borrow their parts.
//!
//! Building a [`Request`](crate::Request) and a [`Reply`](crate::Reply), which own their text and have
//! room for any message, would cost more than the lookup itself. These have the same bytes. A frame
//! that they do not read is left to the general types, which alone decide what is an error.

use bytes::Bytes;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::msgpack::Decoder;
use foreshore_model::{Get, Item, LargeValue, Position, Timestamp, Value, Vector, Version};
use serde::{Deserialize, Serialize, Serializer};

use crate::frame::{Context, leading_id};

/// As [`Get`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GetRef<'a> {
    pub ns: &'a str,
    pub id: &'a str,
    #[serde(default, skip_serializing_if = "<[u8]>::is_empty", serialize_with = "as_binary")]
    pub key: &'a [u8],
}

fn as_binary<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

impl From<GetRef<'_>> for Get {
    fn from(GetRef { ns, id, key }: GetRef<'_>) -> Self {
        Self { ns: ns.into(), id: id.into(), key: Bytes::copy_from_slice(key) }
    }
}

/// As [`Item`]. One that has a large value can be written, but not read.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ItemRef<'a> {
    id: &'a str,
    #[serde(serialize_with = "as_binary")]
    key: &'a [u8],
    #[serde(serialize_with = "as_binary")]
    value: &'a [u8],
    timestamp: Timestamp,
    version: Version,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires_at: Option<Timestamp>,
    #[serde(default, borrow, skip_serializing_if = "Option::is_none")]
    vector: Option<VectorRef<'a>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pending: bool,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    large: Option<&'a LargeValue>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(transparent)]
struct VectorRef<'a>(#[serde(serialize_with = "as_binary")] &'a [u8]);

impl<'a> ItemRef<'a> {
    /// As [`Cell::into_item`].
    #[inline]
    pub fn of(cell: &'a Cell, id: &'a str, key: &'a [u8], pending: bool) -> Option<Self> {
        let Content { value, vector } = cell.content.as_ref()?;
        let (value, large) = match value {
            Value::Inline(bytes) => (&bytes[..], None),
            Value::Large(large) => (&[][..], Some(large)),
        };
        let vector = vector.as_ref().map(|vector| VectorRef(vector.packed()));
        let (timestamp, version, expires_at) = (cell.timestamp, cell.version, cell.expiry());
        Some(Self { id, key, value, timestamp, version, expires_at, vector, pending, large })
    }

    /// The item and the position in a reply's frame. None for any other reply, for a large value, and
    /// for a frame that is not laid out as a node writes it.
    #[inline]
    pub fn parse_reply(body: &'a [u8]) -> Option<(Option<Self>, Position)> {
        let mut input = Decoder::new(body);
        leading_id(&mut input)?;
        (input.key()? == b"reply").then_some(())?;
        input.variant("item")?;
        (input.map()? == 2 && input.key()? == b"item").then_some(())?;
        let item = input.value()?;
        (input.key()? == b"position").then_some(())?;
        Some((item, input.value()?))
    }

    #[inline]
    pub fn to_item(&self) -> Item {
        Item {
            id: self.id.into(),
            key: if self.key.is_empty() { Bytes::new() } else { Bytes::copy_from_slice(self.key) },
            value: Bytes::copy_from_slice(self.value),
            timestamp: self.timestamp,
            version: self.version,
            expires_at: self.expires_at,
            vector: self.vector.map(|it| Vector::from_packed(Bytes::copy_from_slice(it.0))),
            pending: self.pending,
            omitted: false,
            large: self.large.cloned(),
        }
    }
}

/// Written as the [`Request`](crate::Request) of the same name.
#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestRef<'a> {
    Get(GetRef<'a>),
}

/// Written as the [`Reply`](crate::Reply) of the same name.
#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplyRef<'a> {
    Item { item: Option<&'a ItemRef<'a>>, position: Position },
}

/// A request's frame that holds a get. It is for answering at once, so it has no timeout.
#[derive(Debug, PartialEq, Eq)]
pub struct GetFrame<'a> {
    pub id: u64,
    pub context: Context,
    pub get: GetRef<'a>,
}

impl<'a> GetFrame<'a> {
    /// None for any other request, and for a frame that is not sound.
    #[inline]
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let mut input = Decoder::new(body);
        let (mut id, mut timeout_ms, mut context, mut get) = (None, None::<u32>, None, None);
        for _ in 0..input.map()? {
            match input.key()? {
                b"id" if id.is_none() => id = Some(input.value()?),
                b"timeout_ms" if timeout_ms.is_none() => timeout_ms = Some(input.value()?),
                b"context" if context.is_none() => context = Some(input.value()?),
                b"request" if get.is_none() => {
                    input.variant("get")?;
                    get = Some(input.value()?);
                }
                _ => return None,
            }
        }
        timeout_ms?;
        Some(Self { id: id?, get: get?, context: context.unwrap_or_default() })
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::{ReadLevel, UploadId, msgpack};

    use super::*;
    use crate::{ItemReply, Reply, ReplyFrame, Request, RequestFrame};

    fn packed(message: &impl Serialize) -> Vec<u8> {
        msgpack::to_vec(message).unwrap()
    }

    fn frame<R>(context: &Context, request: R) -> RequestFrame<R> {
        RequestFrame { id: 70_000, timeout_ms: 900, context: context.clone(), request }
    }

    #[test]
    fn a_borrowed_get_has_the_bytes_of_an_owned_one() {
        let (level, seen) = (Some(ReadLevel::Latest), Some(Position::ORIGIN));
        let long = "x".repeat(300);
        for context in [Context::default(), Context { level, seen, ..Context::default() }] {
            for (id, key) in [("tea", ""), ("", "green"), (&long, &long)] {
                let get = GetRef { ns: "stock", id, key: key.as_bytes() };
                let body = packed(&frame(&context, Request::Get(get.into())));
                assert_eq!(packed(&frame(&context, RequestRef::Get(get))), body);
                let expected = GetFrame { id: 70_000, context: context.clone(), get };
                assert_eq!(GetFrame::parse(&body), Some(expected));
                assert!((0..body.len()).all(|cut| GetFrame::parse(&body[..cut]).is_none()));
            }
        }
    }

    #[test]
    fn a_get_is_read_in_any_order_but_not_with_a_field_missing_repeated_or_unknown() {
        let (id, timeout) = (&b"\xa2id\x07"[..], &b"\xaatimeout_ms\x09"[..]);
        let request = &b"\xa7request\x81\xa3get\x82\xa2id\xa1b\xa2ns\xa1a"[..];
        for (fields, is_sound) in [
            (vec![request, timeout, id], true),
            (vec![id, request], false),
            (vec![id, timeout, request, id], false),
            (vec![id, timeout, request, b"\xa1x\x00"], false),
        ] {
            let body = [vec![0x80 + fields.len() as u8], fields.concat()].concat();
            assert_eq!(GetFrame::parse(&body).is_some(), is_sound);
            assert_eq!(msgpack::from_slice::<RequestFrame>(&body).is_ok(), is_sound);
        }
        assert_eq!(GetFrame::parse(&packed(&frame(&Context::default(), Request::Status))), None);
    }

    #[test]
    fn a_borrowed_item_has_the_bytes_of_an_owned_one() {
        let position = Position { seq: 5, ..Position::ORIGIN };
        let cell = |value, vector, expires_at| Cell {
            expires_at,
            content: Some(Content { value, vector }),
            ..Cell::deleted(Timestamp::from_micros(-3), Version(position))
        };
        let large = LargeValue { upload: UploadId(1), len: 2 << 20, digest: "hash".into() };
        let (inline, vector) = (Value::Inline("12".into()), Vector::from(&[0.5][..]));
        for (cell, key, pending) in [
            (Cell::deleted(Timestamp::MIN, Version(position)), "", false),
            (cell(inline.clone(), None, Timestamp::MAX), "", false),
            (cell(inline, Some(vector), Timestamp::from_micros(9)), "green", true),
            (cell(Value::Large(large), None, Timestamp::MAX), "", false),
        ] {
            let borrowed = ItemRef::of(&cell, "tea", key.as_bytes(), pending);
            let reply = ReplyRef::Item { item: borrowed.as_ref(), position };
            let body = packed(&ReplyFrame { id: 300, reply });
            let item = cell.into_item("tea".into(), key.into(), pending);
            let reply = Reply::Item(ItemReply { item: item.clone(), position });
            assert_eq!(packed(&ReplyFrame { id: 300, reply }), body);
            assert_eq!(ReplyFrame::id_in(&body).unwrap(), 300);

            let read = ItemRef::parse_reply(&body).map(|(it, at)| (it.map(|it| it.to_item()), at));
            let is_inline = item.as_ref().is_none_or(|item| item.large.is_none());
            assert_eq!(read, is_inline.then_some((item, position)));
        }
        assert!(ItemRef::parse_reply(&packed(&ReplyFrame { id: 1, reply: Reply::Done })).is_none());
    }

    #[test]
    fn a_replys_id_is_found_wherever_it_is() {
        assert_eq!(ReplyFrame::id_in(b"\x83\xa5reply\xa4done\xa1x\xc0\xa2id\x07").unwrap(), 7);
        assert!(ReplyFrame::id_in(b"\x81\xa5reply\xa4done").is_err());
    }
}
