//! Requests that are numbered in sessions, between clients and nodes that do and do not know of them.

use foreshore::ErrorKind::{ConditionFailed, OutcomeUnknown};
use foreshore::session::SessionId;
use foreshore::{Call, Grant, Put, Result, Write};
use foreshore_net::Client;
use foreshore_protocol::{Context, Reply, Request};
use foreshore_tests::WAIT_LIMIT;

use super::{assert_fails, cluster, now, value};

async fn send(client: &Client, request: &Request, heard: Option<u32>) -> Result<Reply> {
    client.request(request.clone(), Context { heard, ..Context::default() }, WAIT_LIMIT).await
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_and_calls_run_once_across_a_crash_whether_or_not_an_attempt_says_heard() {
    let mut cluster = cluster().await;
    crate::scene::deploy(&cluster.admin, "counter", "counter").await;
    let session = SessionId { created: now(), nonce: 1 << 40 };
    let requests = Vec::from_iter((0..4).map(|number| {
        let request = Some(session.request(number));
        let add = Call::new("counter", "add", r#"{"ns": "serial", "id": "sum", "by": 1}"#);
        let create = Put::new("serial", number.to_string(), "1").if_absent();
        match number % 2 {
            0 => Request::Call(Call { request, ..add }),
            _ => Request::Write(Write { request, ..create.into() }),
        }
    }));
    let (client, mut first) = (Client::for_folder(&cluster.core.dir).unwrap(), Vec::new());
    for (request, heard) in requests.iter().zip([Some(0), Some(0), None, None]) {
        first.push(send(&client, request, heard).await.unwrap());
    }
    cluster.core.kill();
    cluster.core.start();

    let client = Client::for_folder(&cluster.core.dir).unwrap();
    for (request, first) in requests.iter().zip(&first) {
        for heard in [Some(0), None] {
            assert_eq!(send(&client, request, heard).await.unwrap(), *first);
        }
    }
    let next = Write { request: Some(session.request(4)), ..Put::new("serial", "b", "1").into() };
    send(&client, &Request::Write(next), Some(4)).await.unwrap();
    assert_fails(send(&client, &requests[0], None).await, OutcomeUnknown, "not run again");
    assert_eq!(value(&cluster.admin, "serial", "sum").await.unwrap(), "2");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_queues_a_numbered_write_once_and_delivers_it_after_the_client_has_heard() {
    let cluster = cluster().await;
    let edge = cluster.edge("shop", Grant::everything(), &[]).await;
    edge.cli().ok(&["sync"]);
    let (client, session) =
        (Client::for_folder(&edge.dir).unwrap(), SessionId { created: now(), nonce: 1 << 40 });
    let write = |number, put: Put| {
        Request::Write(Write { request: Some(session.request(number)), ..put.into() })
    };
    // A later request overtakes it, as one can while the write waits in the outbox.
    let create = || Put::new("serial", "a", "1").if_absent();
    send(&client, &write(1, create()), Some(1)).await.unwrap();
    assert_fails(send(&client, &write(2, create()), Some(2)).await, ConditionFailed, "exists");

    let queued = write(0, Put::new("stamped", "a", "1"));
    let first = send(&client, &queued, Some(0)).await.unwrap();
    assert_eq!(send(&client, &queued, Some(0)).await.unwrap(), first);
    edge.cli().ok(&["sync"]);
    assert_eq!(value(&cluster.admin, "stamped", "a").await.unwrap(), "1");
}
