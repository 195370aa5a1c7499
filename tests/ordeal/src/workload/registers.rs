//! Puts, conditional puts and `latest` reads of a few records, each with a history of its own.

use foreshore::{Put, ReadLevel, Version};
use rand::Rng;

use super::Client;
use crate::record::{Answer, Operation, Sent, Shown, Space, Trace, number};

const REGISTERS: [&str; 3] = ["a", "b", "c"];

/// A register's value and version, unless it is absent.
type Known = Option<(i64, Version)>;

pub async fn work(mut client: Client) {
    let mut known: [Known; REGISTERS.len()] = Default::default();
    while client.pause().await {
        let which = client.random.random_range(0..REGISTERS.len());
        let (id, known) = (REGISTERS[which], &mut known[which]);
        let choice = client.random.random_range(0..4);
        if choice < 2 || !client.may_write(id) {
            get(&mut client, id, known).await;
        }
        // A condition comes straight after a read, so that it has a chance to hold.
        if matches!(choice, 1 | 2) && client.may_write(id) {
            put(&mut client, id, known, choice == 1).await;
        } else if choice == 3 {
            client.read(("local read", ReadLevel::Local), Space::Registers, None).await;
        }
    }
    for id in REGISTERS {
        while !get(&mut client, id, &mut None).await {
            client.pause().await;
        }
    }
}

async fn get(client: &mut Client, id: &str, known: &mut Known) -> bool {
    let operation = client.begin(id, "get");
    let read = client.read(("get", ReadLevel::Latest), Space::Registers, Some(id)).await;
    let Some(items) = read else { return false };
    *known = items.first().map(|item| (number(item), item.version));
    let value = known.map_or(0, |(value, _)| value);
    client.end(Operation { value, ..operation }, Answer::Acknowledged);
    true
}

async fn put(client: &mut Client, id: &str, known: &mut Known, is_conditional: bool) {
    let (value, space) = (client.unique(), Space::Registers);
    let put = Put::new(client.round.ns(space), id, value.to_string());
    let (kind, put, expected) = match *known {
        _ if !is_conditional => ("put", put, 0),
        Some((expected, version)) => ("put_if", put.if_version(version), expected),
        None => ("put_if", put.if_absent(), 0),
    };
    let operation = Operation { value, expected, ..client.begin(id, kind) };
    let receipt = client.db(ReadLevel::Latest).write(put).await;
    let answer = client.answer(kind, &receipt);
    client.end(operation, answer);
    if let Ok(receipt) = &receipt {
        client.saw(receipt.position, Shown::Receipt);
        *known = Some((value, receipt.version.expect("a put gives a version")));
    }
    let (handle, trace) = (client.name.clone(), Trace::Value(value));
    let committed = receipt.ok().map(|receipt| receipt.position.seq);
    client.journal.records().sent.push(Sent {
        handle,
        space,
        trace,
        answer,
        committed,
        rival: None,
    });
}
