//! The body of a frame, which is given its length and read as each kind of message. Whatever is
//! accepted must mean the same to `rmp-serde`, and to the borrowed forms of a get and its reply.

use std::collections::BTreeMap;
use std::time::Duration;

use foreshore_model::ErrorKind::Invalid;
use foreshore_model::admin::{Admin, Invite, NewNamespace};
use foreshore_model::cluster::ClusterChange;
use foreshore_model::codec::Encode;
use foreshore_model::feed::{CopyPlan, FeedEvent, Follow, Members, ReplicationFilter};
use foreshore_model::{
    Call, CallOrigin, Delete, DeleteRange, Error, Event, Found, Get, Grant, Hit, Op, Outcome, Page,
    PageToken, Put, Query, QueuedCall, ReadLevel, Receipt, RequestId, Result, Role, Rule, Scope,
    Scopes, Search, Start, Version, Watch, Write, msgpack,
};
use foreshore_protocol::{
    Context, Delivery, Enrol, Enrolled, GetFrame, Greeting, Hello, ItemRef, ItemReply, Notice,
    PROTOCOL, Reply, ReplyFrame, Request, RequestFrame, Welcome, Work, ZSTD,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::frames::{self, framed};
use crate::samples::{self, NOW, position};
use crate::{Parser, accepted};

pub const MESSAGES: Parser = Parser { seeds, check };

fn check(body: &[u8]) -> bool {
    let request = read::<RequestFrame>(body);
    if let Some(frame) = &request {
        accepted(validate(&frame.request), Invalid);
    }
    if let Some(GetFrame { id, context, get }) = GetFrame::parse(body) {
        let owned = request.as_ref().expect("a borrowed get is a request");
        assert_eq!((id, &context), (owned.id, &owned.context));
        assert_eq!(Request::Get(get.into()), owned.request);
    }
    let reply = read::<ReplyFrame>(body);
    if let Some(ReplyFrame { id, reply }) = &reply {
        assert_eq!(ReplyFrame::id_in(body).ok(), Some(*id));
        if let Some((item, position)) = ItemRef::parse_reply(body) {
            let item = item.as_ref().map(ItemRef::to_item);
            assert_eq!(Reply::Item(ItemReply { item, position }), *reply);
        }
    }
    let others = [reply.is_some(), read::<Hello>(body).is_some(), read::<Greeting>(body).is_some()];
    request.is_some() || others.contains(&true)
}

fn read<T: Serialize + DeserializeOwned>(body: &[u8]) -> Option<T> {
    let receive = |body, compress| frames::read::<T>(&framed(body, compress), usize::MAX).pop();
    let message = receive(body, false)?;
    // As a relay passes it on. Bytes are compared, since a distance may be NaN.
    let passed_on = packed(&message);
    let by_library: T = rmp_serde::from_slice(body).expect("the library reads it too");
    assert_eq!(rmp_serde::to_vec_named(&by_library).unwrap(), passed_on);
    assert_eq!(receive(&passed_on, true).as_ref().map(packed).as_ref(), Some(&passed_on));
    Some(message)
}

/// The first thing that a node does with a request.
fn validate(request: &Request) -> Result<()> {
    let write = |write: &Write| write.validate().and(write.ops.iter().try_for_each(Op::validate));
    match request {
        Request::Get(get) => get.validate(),
        Request::Query(query) => query.validate(),
        Request::Search(search) => search.validate(),
        Request::Write(own) => write(own),
        Request::Call(call) => call.validate(),
        Request::Invite(invite) => invite.grant.validate(),
        Request::Deliver(all) => all.iter().try_for_each(|delivery| match &delivery.work {
            Work::Write(queued) | Work::Patch { write: queued, .. } => write(queued),
            Work::Call(queued) => queued.call.validate(),
        }),
        _ => Ok(()),
    }
}

fn packed<T: Serialize>(message: &T) -> Vec<u8> {
    msgpack::to_vec(message).unwrap()
}

fn seeds() -> Vec<Vec<u8>> {
    [handshake(), requests(), replies()].concat()
}

fn handshake() -> Vec<Vec<u8>> {
    let enrol = Enrol { secret: "secret".into(), signing_request: "der".into(), role: None };
    let welcome = Welcome {
        protocol: PROTOCOL,
        capabilities: vec![ZSTD.into()],
        max_frame: 1 << 20,
        role: Role::Core,
        time: NOW,
        notice: Some(Notice { cores: vec!["core:7400".into()], ..Notice::default() }),
        turn_ms: Some(800),
        urls: vec!["wss://0.0.0.0:8443".into()],
        user: None,
    };
    vec![
        packed(&Hello {
            protocol: PROTOCOL,
            capabilities: vec![ZSTD.into()],
            enrol: Some(enrol),
            user: None,
        }),
        packed(&Greeting::Welcome(welcome)),
        packed(&Greeting::Enrolled(Enrolled {
            certificate: "der".into(),
            member: samples::member(),
        })),
    ]
}

fn plan() -> CopyPlan {
    let (scopes, grant) = (Scopes::all(), Grant::everything());
    let target = ReplicationFilter {
        scopes,
        grant,
        members: Members::none().with("till"),
        ..ReplicationFilter::default()
    };
    let (kept, kept_members) = (Some(Scopes::from_iter([shops()])), Members::none());
    CopyPlan {
        target,
        kept,
        kept_members,
        only_new_members: true,
        cursor: "k".into(),
        ..CopyPlan::default()
    }
}

fn shops() -> Scope {
    Scope::new("stock", "shop/")
}

pub fn requests() -> Vec<Vec<u8>> {
    let (minute, filter) = (Duration::from_mins(1), "a.b[0] in (1, 'x')".parse().unwrap());
    let write = Write::from(Put::new("stock", "tea", "{}").key("k").vector(&[1.0]).ttl(minute))
        .and(Delete::new("stock", "tea").if_version(Version(position(3))))
        .and(foreshore_model::Patch::new("stock", "tea").merge(r#"{"a":null}"#).add("b[0].c", 1.5))
        .and(DeleteRange::record("stock", "tea").from("a").to("b").timestamp(NOW));
    let call = Call::new("till", "sell", r#"{"n":[1]}"#);
    let queued = QueuedCall { call: call.clone(), origin: CallOrigin::new(NOW, "0a1b".into(), 5) };
    let incarnations = BTreeMap::from([("stock".into(), 1)]);
    let deliver = |work| Delivery { via: vec![], incarnations: incarnations.clone(), work };
    let query = Query::scope(shops()).keys(["a"]).filter(filter).resume(PageToken("t".into()));
    let create = Admin::CreateNamespace(NewNamespace::new("stock").rule(Rule::Ttl(Some(minute))));
    let follow = Follow {
        wanted: Scopes::all(),
        copying: Some((position(3), plan())),
        has_alternatives: true,
        members: Members::none().with("kiosk"),
        ..Follow::default()
    };
    let requests = [
        Request::Status,
        Request::Get(Get { ns: "stock".into(), id: "tea".into(), key: "k".into() }),
        Request::Query(query.into()),
        Request::Search(Search::new(shops(), &[0.5, 2.0]).effort(9).into()),
        Request::Search(Search::keywords(shops(), "green te*").into()),
        Request::Write(write.clone().request_id("once").background()),
        Request::FinishUpload {
            ns: "stock".into(),
            id: "tea".into(),
            value: samples::large_value(),
        },
        Request::Deliver(vec![deliver(Work::Write(write)), deliver(Work::Call(queued))]),
        Request::Call(call),
        Request::Admin { change: create.into(), request: RequestId::Named("once".into()) },
        Request::Invite(Invite::new("till", Role::Edge, Grant::everything()).into()),
        Request::ChangeCluster(ClusterChange::TransferLeader { to: None }),
        Request::Rows("a".into().."b".into()),
        Request::Watch(Watch::new(shops()).start(Start::After(position(3))).into()),
        Request::Follow(follow.into()),
    ];
    let forwarded = Context {
        repeat: true,
        heard: Some(7),
        level: Some(ReadLevel::MaxStale(minute)),
        seen: Some(position(3)),
        via: vec!["idp:till".into()],
        token: Some(foreshore_model::user::Jwt::new("header.claims.signature")),
    };
    let frame = |(id, request)| {
        let context = if id % 4 == 1 { forwarded.clone() } else { Context::default() };
        packed(&RequestFrame { id, timeout_ms: 5_000, context, request })
    };
    (0..).zip(requests).map(frame).collect()
}

fn replies() -> Vec<Vec<u8>> {
    let item = samples::cell("{}").into_item("tea".into(), "k".into(), true).unwrap();
    let (position, refusal) = (position(3), Error::denied("outside the grant"));
    let outcomes = vec![Outcome::Applied(NOW), Outcome::Rejected(refusal.clone())];
    let hits = vec![vec![Hit { item: item.clone(), distance: 0.25, score: Some(1.5) }]];
    let replies = [
        Reply::Delivered(vec![Err(refusal)]),
        Reply::Page(Page {
            items: vec![item.clone()],
            next: None,
            position,
            index: None,
            sort: None,
        }),
        Reply::Found(Found { position, hits, field_index: None }),
        Reply::Receipt(Receipt { position, version: None, outcomes, entry: Some(4) }),
        Reply::Namespaces(vec![samples::stock()].into()),
        Reply::Event(Event::State(vec![item])),
        Reply::Feed(FeedEvent::Batch(samples::batches()[0].to_bytes())),
        Reply::Feed(FeedEvent::Copy {
            position,
            plan: Box::new(plan()),
            expected_bytes: 9,
            forked: false,
        }),
    ];
    replies.map(|reply| packed(&ReplyFrame { id: 1, reply })).into()
}
