//! A get and its reply, in forms that borrow their parts.
//!
//! Building a [`Request`](crate::Request) and a [`Reply`](crate::Reply), which own their text and have
//! room for any message, would cost more than the lookup itself. These have the same bytes. A frame
//! that they do not read is left to the general types, which alone decide what is an error.

use foreshore_model::msgpack::Decoder;
use foreshore_model::{Get, Item, Position};
use serde::{Deserialize, Serialize, Serializer};

use crate::frame::{Context, leading_id};
use crate::reply::ItemReply;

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
        Self { ns: ns.into(), id: id.into(), key: bytes::Bytes::copy_from_slice(key) }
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
    Item { item: Option<&'a Item>, position: Position },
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

impl ItemReply {
    /// The reply in an encoded frame, if it is an item, and is laid out as a node writes it.
    #[inline]
    pub fn parse(body: &[u8]) -> Option<Self> {
        let mut input = Decoder::new(body);
        leading_id(&mut input)?;
        (input.key()? == b"reply").then_some(())?;
        input.variant("item")?;
        (input.map()? == 2 && input.key()? == b"item").then_some(())?;
        let item = input.value()?;
        (input.key()? == b"position").then_some(())?;
        Some(Self { item, position: input.value()? })
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::{ReadLevel, msgpack};

    use super::*;
    use crate::{Reply, ReplyFrame, Request, RequestFrame};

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
        let found = Item { id: "tea".into(), value: "12".into(), pending: true, ..Item::default() };
        for item in [None, Some(found)] {
            let position = Position { seq: 5, ..Position::ORIGIN };
            let borrowed = ReplyRef::Item { item: item.as_ref(), position };
            let body = packed(&ReplyFrame { id: 300, reply: borrowed });
            let owned = ItemReply { item, position };
            assert_eq!(packed(&ReplyFrame { id: 300, reply: Reply::Item(owned.clone()) }), body);
            assert_eq!(ItemReply::parse(&body), Some(owned));
            assert_eq!(ReplyFrame::id_in(&body).unwrap(), 300);
        }
        assert_eq!(ItemReply::parse(&packed(&ReplyFrame { id: 1, reply: Reply::Done })), None);
    }

    #[test]
    fn a_replys_id_is_found_wherever_it_is() {
        assert_eq!(ReplyFrame::id_in(b"\x83\xa5reply\xa4done\xa1x\xc0\xa2id\x07").unwrap(), 7);
        assert!(ReplyFrame::id_in(b"\x81\xa5reply\xa4done").is_err());
    }
}
