//! Work that an edge takes with the network down. Each write or call also makes a record that no
//! other does, so the log tells what became of it.

use std::time::{Duration, SystemTime};

use foreshore::{Delete, Op, OutboxEntry, Position, Put, ReadLevel, Result, Timestamp, Write};
use rand::Rng;

use super::Client;
use super::bank::transfer_call;
use crate::record::{Answer, CompetingWrite, Sent, Shown, Space, Trace};

const SHELF: &str = "shelf";
/// Writers compete for one record for this long, and then for the next.
const CONTEST: Duration = Duration::from_secs(1);

/// The namespace and the id of the record that only this entry makes.
pub fn trace_of(entry: &OutboxEntry) -> (String, String) {
    let Some(call) = &entry.call else {
        return (entry.ops[0].ns().into(), entry.ops[0].id().into());
    };
    let argument: serde_json::Value = serde_json::from_slice(&call.argument).expect("it is JSON");
    let field = |name| argument[name].as_str().expect("it is a transfer").to_owned();
    (field("ns"), field("to"))
}

pub async fn write_notes(mut client: Client) {
    let ns = client.round.ns(Space::Notes);
    while client.pause().await {
        let (unique, contest) = (client.unique(), client.journal.now() / CONTEST.as_nanos() as u64);
        // Few stamps, so that there are ties, and in no order, so that late writes lose.
        let rival = CompetingWrite {
            id: format!("contest{contest}"),
            stamp: client.random.random_range(1..=4),
            value: client.random.random_bool(0.85).then_some(unique),
        };
        let stamp = Timestamp::from(SystemTime::UNIX_EPOCH + Duration::from_secs(rival.stamp));
        let contested: Op = match rival.value {
            Some(value) => Put::new(&ns, &rival.id, value.to_string()).timestamp(stamp).into(),
            None => Delete::new(&ns, &rival.id).timestamp(stamp).into(),
        };
        let write = Write::from(Put::new(&ns, unique.to_string(), "1")).and(contested);
        let receipt = client.db(ReadLevel::Local).write(write).await;
        let told = receipt.map(|receipt| (receipt.position, receipt.entry));
        if note(&client, ("timestamp write", Space::Notes), unique, Some(rival), &told) {
            let (id, level) = (unique.to_string(), ("local read", ReadLevel::Local));
            if client.read(level, Space::Notes, Some(&id)).await.is_some_and(|it| it.is_empty()) {
                let complaint = format!("{} did not read its own write of {id}", client.name);
                client.journal.records().complaints.push(complaint);
            }
        }
    }
}

pub async fn sell(mut client: Client) {
    let ns = client.round.ns(Space::Stock);
    while client.pause().await {
        let unique = client.unique();
        let call = transfer_call(&ns, SHELF, &unique.to_string(), 1).queued();
        let result = client.db(ReadLevel::Local).call(call).await;
        let told = result.map(|result| (result.position, result.entry));
        note(&client, ("queued call", Space::Stock), unique, None, &told);
    }
}

/// Empties the shelf now and then, so that the core rejects sales that an edge has allowed.
pub async fn restock(mut client: Client) {
    let ns = client.round.ns(Space::Stock);
    while client.pause().await {
        let held = if client.random.random_bool(0.25) { "0" } else { "100" };
        let receipt = client.db(ReadLevel::Latest).write(Put::new(&ns, SHELF, held)).await;
        client.answer("restock", &receipt);
    }
}

/// Records a position and an outbox entry, or an error. Returns whether it was acknowledged.
fn note(
    client: &Client,
    (kind, space): (&'static str, Space),
    unique: i64,
    rival: Option<CompetingWrite>,
    told: &Result<(Position, Option<u64>)>,
) -> bool {
    let answer = client.answer(kind, told);
    if let Ok((position, _)) = told {
        client.saw(*position, Shown::Receipt);
    }
    let committed = if let Ok((position, None)) = told { Some(position.seq) } else { None };
    let (handle, trace) = (client.name.clone(), Trace::Id(unique.to_string()));
    client.journal.records().sent.push(Sent { handle, space, trace, answer, committed, rival });
    answer == Answer::Acknowledged
}
