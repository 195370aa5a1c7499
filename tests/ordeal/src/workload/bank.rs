//! Transfers through a function, and reads of the whole bank.

use foreshore::{Call, Put, ReadLevel, Write};
use rand::Rng;
use serde_json::json;

use super::Client;
use crate::record::{Answer, Operation, SeenPosition, Shown, Space, number};

const HISTORY: &str = "bank";
const ACCOUNTS: usize = 4;
/// Little enough that transfers are often refused, and would be allowed a moment later.
const OPENING_BALANCE: i64 = 25;
pub const TOTAL: i64 = ACCOUNTS as i64 * OPENING_BALANCE;

pub fn transfer_call(ns: &str, from: &str, to: &str, amount: i64) -> Call {
    let argument = json!({"ns": ns, "from": from, "to": to, "amount": amount});
    Call::new("probe", "transfer", argument.to_string())
}

pub async fn open(client: &mut Client) {
    let ns = client.round.ns(Space::Bank);
    let account = |number: usize| Put::new(&ns, number.to_string(), OPENING_BALANCE.to_string());
    let balances = vec![OPENING_BALANCE; ACCOUNTS];
    let operation = Operation { balances, ..client.begin(HISTORY, "open") };
    let db = client.db(ReadLevel::Latest).with_timeout(foreshore_tests::WAIT_LIMIT);
    db.write(Write::from_iter((0..ACCOUNTS).map(account))).await.expect("the bank opens");
    client.end(operation, Answer::Acknowledged);
}

pub async fn work(mut client: Client) {
    // After an unknown outcome it only reads until it gets through, so an outage costs it one.
    let mut is_in_doubt = false;
    while client.pause().await {
        is_in_doubt =
            match !is_in_doubt && client.random.random_bool(0.75) && client.may_write(HISTORY) {
                true => transfer(&mut client).await == Answer::Unknown,
                false => !audit(&mut client).await && is_in_doubt,
            };
    }
    while !audit(&mut client).await {
        client.pause().await;
    }
}

async fn transfer(client: &mut Client) -> Answer {
    let from = client.random.random_range(0..ACCOUNTS);
    let to = (from + client.random.random_range(1..ACCOUNTS)) % ACCOUNTS;
    let amount = client.random.random_range(1..=OPENING_BALANCE);
    let call =
        transfer_call(&client.round.ns(Space::Bank), &from.to_string(), &to.to_string(), amount);
    let mut operation = Operation { from, to, amount, ..client.begin(HISTORY, "transfer") };
    // At any other level, an edge that is offline may refuse it on what it has.
    let result = client.db(ReadLevel::Latest).call(call).await;
    if let Ok(result) = &result {
        operation.balances = serde_json::from_slice(&result.value).expect("it gives two balances");
        client.saw(result.position, Shown::Receipt);
    }
    let answer = client.answer("transfer", &result);
    client.end(operation, answer);
    answer
}

async fn audit(client: &mut Client) -> bool {
    let operation = client.begin(HISTORY, "audit");
    let read = client.read(("audit", ReadLevel::Latest), Space::Bank, None).await;
    let Some(accounts) = read else { return false };
    let balances = accounts.iter().map(number).collect();
    client.end(Operation { balances, ..operation }, Answer::Acknowledged);
    true
}

pub async fn read_locally(mut client: Client, is_on_edge: bool) {
    // A handle would hide an edge that went backwards, by having it wait. Its status does not.
    let handle = format!("the status for {}", client.name);
    while client.pause().await {
        if is_on_edge {
            let status = client.db(ReadLevel::Local).status().await;
            client.answer("status", &status);
            if let Ok(status) = status {
                let (handle, position) = (handle.clone(), status.position.unwrap_or_default());
                client.journal.records().sightings.push(SeenPosition {
                    handle,
                    position,
                    shown: Shown::Status,
                });
            }
        }
        client.read(("local read", ReadLevel::Local), Space::Bank, None).await;
    }
}
