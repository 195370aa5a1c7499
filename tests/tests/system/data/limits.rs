//! Each limit lets its own size through, and refuses one more by name.

use std::time::Duration;

use foreshore::ErrorKind::Invalid;
use foreshore::admin::NewNamespace;
use foreshore::limits::{self, Limit};
use foreshore::units::{format_duration, format_size};
use foreshore::{DeleteRange, Filter, Grant, Mode, Put, Query, Result, Scope, Timestamp, Write};
use foreshore_net::Client;
use foreshore_protocol::{Context, Request};
use foreshore_tests::WAIT_LIMIT;

use super::{assert_fails, cluster, scope};

async fn holds<T>(limit: Limit, attempt: impl AsyncFn(usize) -> Result<T>) {
    attempt(limit.max).await.map(drop).unwrap_or_else(|error| panic!("{}: {error}", limit.what));
    assert_fails(attempt(limit.max + 1).await.map(drop), Invalid, limit.exceeded().message());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_node_itself_holds_writes_to_their_limits() {
    let cluster = cluster().await;
    // Below the SDK, which would refuse most of these without asking.
    let client = Client::for_folder(&cluster.core.dir).unwrap();
    let send = async |write: Write| {
        client.request(Request::Write(write), Context::default(), WAIT_LIMIT).await
    };
    let put = || Put::new("bytes", "a", "");

    holds(limits::ID, async |len| send(Put::new("bytes", "i".repeat(len), "").into()).await).await;
    holds(limits::KEY, async |len| send(put().key(vec![0; len]).into()).await).await;
    holds(limits::CHUNK, async |len| send(Put::new("bytes", "a", vec![0; len]).into()).await).await;
    holds(limits::VECTOR, async |len| send(put().vector(&vec![0.5; len]).into()).await).await;
    holds(limits::BATCH_OPS, async |len| send(Write::from_iter(vec![put(); len])).await).await;
    let named = |len| Write::from(put()).request_id("r".repeat(len));
    holds(limits::REQUEST_ID, async |len| send(named(len)).await).await;
    let nested = |depth| Put::new("serial", "a", "[".repeat(depth) + &"]".repeat(depth));
    holds(limits::JSON_DEPTH, async |depth| send(nested(depth).into()).await).await;

    let weighing = |bytes: usize| {
        let (each, empty) = (bytes / 16, Write::from(put()).weight());
        let put = |len: usize| Put::new("bytes", "a", vec![0; len - empty]);
        Write::from_iter(vec![put(each); 15]).and(put(bytes - 15 * each))
    };
    holds(limits::BATCH_BYTES, async |bytes| send(weighing(bytes)).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_small_batch_that_would_split_tombstones_without_end_is_refused_whole() {
    let cluster = cluster().await;
    cluster.namespace("merged", Mode::Timestamp).await;
    let now = Timestamp::from(std::time::SystemTime::now());
    let delete = |from: String, to: Option<String>, age: u64| DeleteRange {
        ns: "merged".into(),
        id: "i".repeat(1_000),
        from: from.into(),
        to: to.map(Into::into),
        timestamp: Some(now - Duration::from_millis(age)),
    };
    // Each of the older, wide deletes has to step around every one of the newer.
    let narrow = (0..200).map(|n| delete(format!("{n:03}"), Some(format!("{n:03}x")), 0));
    let wide = (1..200).rev().map(|age| delete(String::new(), None, age));
    let write = Write::from_iter(narrow.chain(wide)).and(Put::new("merged", "a", "1"));
    assert_fails(cluster.admin.write(write).await, Invalid, limits::COMMIT.exceeded().message());
    assert_eq!(cluster.admin.get("merged", "a", "").await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_names_and_grants_are_held_to_theirs() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    let query = || Query::scope(scope("serial"));
    let filtered = async |filter: String| db.page(query().filter(filter.parse::<Filter>()?)).await;

    holds(limits::KEYS, async |len| db.page(query().keys((0..len).map(|n| n.to_string()))).await)
        .await;
    holds(limits::FILTER, async |len| filtered(format!("a = '{}'", "x".repeat(len - 6))).await)
        .await;
    holds(limits::FILTER_DEPTH, async |depth| filtered("not ".repeat(depth) + "a = 1").await).await;
    holds(limits::NAME, async |len| db.create_namespace(NewNamespace::new("n".repeat(len))).await)
        .await;

    cluster.client("wide", Grant::default(), None).await;
    let reading = |len| (0..len).map(|n| Scope::new("serial", format!("{n}/"))).collect();
    let grant = |len| Grant { read: reading(len), ..Grant::default() };
    holds(limits::SCOPES, async |len| db.set_grant("wide", grant(len)).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_value_past_the_limit_is_refused_before_any_of_it_is_sent() {
    let mut cluster = cluster().await;
    cluster.core.kill();
    let (too_long, refusal) = (limits::VALUE.max + 1, limits::VALUE.exceeded());
    let put = Put::new("bytes", "a", vec![0; too_long]);
    assert_fails(cluster.admin.write(put).await, Invalid, refusal.message());

    let path = cluster.path("sparse");
    std::fs::File::create(&path).unwrap().set_len(too_long as u64).unwrap();
    let file = format!("@{}", path.display());
    cluster.core.cli().run(&["put", "bytes", "a", &file]).fails(2, refusal.message());
}

#[test]
fn the_manual_states_every_limit_and_no_other() {
    let page = include_str!("../../../../docs/reference/limits.md");
    let rows = page.lines().filter(|line| line.starts_with('|')).skip(2);
    let cells =
        |row: &str| row.split('|').skip(1).take(2).map(|cell| cell.trim().to_lowercase()).collect();
    let mut stated: Vec<Vec<String>> = rows.map(cells).collect();

    let size = |bytes: usize| format_size(bytes as u64);
    let amount = |limit: &Limit| match limit.unit {
        "bytes" => size(limit.max),
        unit => format!("{} {unit}", limit.max),
    };
    let window = |window: Duration| format_duration(window);
    let refusing = limits::ALL.iter().map(|limit| (limit.what, amount(limit)));
    let others = [
        ("page", size(limits::PAGE_BYTES)),
        ("sort values in a page token", size(limits::TOKEN_KEY_BYTES)),
        ("indexed text of one item", format!("{} words", limits::INDEXED_WORDS)),
        ("text of a search", format!("{} words", limits::QUERY_WORDS)),
        ("previous values in one commit", size(limits::PREVIOUS_BYTES)),
        ("view kept for a reader that has stopped", window(limits::VIEW_IDLE)),
        ("view kept for any request", window(limits::VIEW_AGE)),
        ("time to validate one write", window(limits::VALIDATION_TIME)),
        ("items recovered for a slow reader", size(limits::REWOUND_BYTES)),
        ("memory of a generated request id", window(limits::GENERATED_ID_WINDOW)),
        ("stored outcomes of generated ids", format_size(limits::OUTCOME_BYTES_A_MINUTE)),
        ("stored outcomes of other ids", format_size(limits::OUTCOME_BYTES_A_DAY)),
        ("memory of a queued call", window(foreshore::CallOrigin::WINDOW)),
        ("memory of your own request id", window(limits::NAMED_ID_WINDOW)),
    ];
    let row = |(what, amount): (&str, String)| vec![what.to_lowercase(), amount.to_lowercase()];
    let mut actual = Vec::from_iter(refusing.chain(others).map(row));
    stated.sort();
    actual.sort();
    assert_eq!(stated, actual);
}
