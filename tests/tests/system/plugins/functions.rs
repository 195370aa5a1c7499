//! Functions as serializable transactions, and who may call them.

use foreshore::catalog::PluginSettings;
use foreshore::{Call, ErrorKind, Put};
use foreshore_tests::{Cli, grant};
use futures::future::join_all;
use serde_json::json;

use super::{call, calling, contents, core_with, deploy, file, reaching};

#[tokio::test(flavor = "multi_thread")]
async fn sixty_four_callers_on_one_counter_all_succeed_and_the_sum_is_exact() {
    let cluster = core_with("counter").await;
    let caller = async |n| {
        let db = cluster.client(&format!("caller-{n}"), calling("counter", "n"), None).await;
        (0..4).map(move |_| db.clone())
    };
    let handles = join_all((0..64).map(caller)).await.into_iter().flatten();
    let add = async |db| call(&db, "counter", "add", json!({"ns": "n", "id": "hits"})).await;
    let sums = join_all(handles.map(add)).await.into_iter();
    let mut sums: Vec<_> = sums.map(|sum| sum.unwrap().as_i64().unwrap()).collect();
    sums.sort_unstable();
    assert_eq!(sums, Vec::from_iter(1..=256));
    assert_eq!(contents(&cluster.admin, "n").await, ["hits/=256"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_that_arrive_together_each_count_once_and_fail_alone() {
    let cluster = core_with("counter").await;
    let db = cluster.client("caller", calling("counter", "n"), None).await;
    cluster.admin.write(Put::new("n", "text", "\"tea\"")).await.unwrap();
    // Early rounds show that the function is short. In each, five calls share a record.
    for round in 0..20 {
        let add = async |n: i64| {
            let id = match n {
                7 => "text".into(),
                _ if n % 10 == 0 => "shared".into(),
                _ => format!("own-{n}"),
            };
            let plugin = if n == 44 { "not-granted" } else { "counter" };
            call(&db, plugin, "add", json!({"ns": "n", "id": id, "by": n % 10 + 1})).await
        };
        let mut shared = Vec::new();
        for (n, sum) in (0..).zip(join_all((0..50).map(add)).await) {
            match n {
                7 => assert_eq!(sum.unwrap_err().kind(), ErrorKind::Plugin),
                44 => assert_eq!(sum.unwrap_err().kind(), ErrorKind::Denied),
                _ if n % 10 == 0 => shared.push(sum.unwrap().as_i64().unwrap()),
                _ => assert_eq!(sum.unwrap(), (round + 1) * (n % 10 + 1)),
            }
        }
        shared.sort_unstable();
        assert_eq!(shared, Vec::from_iter(5 * round + 1..=5 * round + 5));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn transfers_never_overdraw_and_every_sum_sees_all_the_money() {
    let cluster = core_with("probe").await;
    let db = &cluster.admin;
    db.write(Put::new("n", "account/0", "100")).await.unwrap();
    let transfer = async |n: u32| {
        let [from, to] = [n % 4, n % 4 + 1 + n % 3].map(|n| format!("account/{n}"));
        let moved = json!({"ns": "n", "from": from, "to": to, "amount": 30});
        match call(db, "probe", "transfer", moved).await {
            Ok(balances) => assert!(balances[0].as_i64().unwrap() >= 0),
            Err(error) => assert!(error.message().contains("insufficient funds"), "{error}"),
        }
        let audit = json!({"ns": "n", "prefix": "account/", "into": format!("audit/{n}")});
        assert_eq!(call(db, "probe", "sum", audit).await.unwrap(), 100);
    };
    join_all((0..40).map(transfer)).await;
    assert_ne!(db.get("n", "account/0", "").await.unwrap().unwrap().value, "100");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_conflicts_with_an_item_that_appears_in_its_range() {
    let cluster = core_with("probe").await;
    let db = &cluster.admin;
    db.write(Put::new("n", "seed", "1")).await.unwrap();
    // Each adds the total of all before it, so only one at a time can end with powers of two.
    let double = |n| call(db, "probe", "sum", json!({"ns": "n", "into": format!("sum-{n}")}));
    let totals = join_all((0..16).map(double)).await.into_iter();
    let mut totals: Vec<_> = totals.map(|total| total.unwrap().as_i64().unwrap()).collect();
    totals.sort_unstable();
    assert_eq!(totals, Vec::from_iter((0..16).map(|n| 1 << n)));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_or_a_trap_after_a_write_commits_nothing() {
    let cluster = core_with("probe").await;
    let write = json!({"ns": "n", "id": "a", "value": 1});
    for (function, cause) in [("write_then_fail", "failed after"), ("write_then_trap", "panicked")]
    {
        let error = call(&cluster.admin, "probe", function, write.clone()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Plugin);
        assert!(error.message().contains(cause), "{error}");
    }
    assert_eq!(contents(&cluster.admin, "n").await, [""; 0]);
    call(&cluster.admin, "probe", "put", write).await.unwrap();
    assert_eq!(contents(&cluster.admin, "n").await, ["a/=1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_is_told_its_caller_and_the_config() {
    let cluster = core_with("probe").await;
    let settings = PluginSettings { config: Some(r#"{"vat":20}"#.into()), ..reaching("n") };
    deploy(&cluster, "probe", settings).await;
    for name in ["ann", "bob"] {
        let db = cluster.client(name, calling("probe", ""), None).await;
        let told = call(&db, "probe", "context", json!(null)).await.unwrap();
        assert_eq!((&told["caller"], &told["config"]), (&json!(name), &json!({"vat": 20})));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_an_instance_remembers_does_not_outlast_its_callers_grant() {
    let cluster = core_with("probe").await;
    let db = cluster.client("ann", calling("probe", "n"), None).await;
    let calls = async || call(&db, "probe", "calls", json!(null)).await.unwrap();
    assert_eq!([calls().await, calls().await], [1, 2]);
    cluster.admin.set_grant("ann", calling("probe", "n/public/")).await.unwrap();
    assert_eq!(calls().await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_needs_a_grant_and_reaches_past_the_callers_only_as_owner() {
    let cluster = core_with("counter").await;
    cluster.client("stranger", grant("n", "n"), None).await;
    cluster.client("till", calling("counter", "n/till/ secret"), None).await;
    let add = |member, ns, id| {
        let argument = json!({"ns": ns, "id": id}).to_string();
        Cli::new(cluster.path(member)).run(&["call", "counter", "add", &argument])
    };
    add("stranger", "n", "till/1").fails(6, "does not allow calling");
    assert_eq!(add("till", "n", "till/1").ok(), "1");
    add("till", "n", "total").fails(6, "its caller's grant");
    add("till", "secret", "total").fails(6, "scopes it was deployed with");

    let deploy = ["plugin", "deploy", "counter", &file("counter"), "--read", "n", "--write", "n"];
    let as_owner = [&deploy[..], &["--as-owner"]].concat();
    Cli::new(cluster.path("till")).run(&as_owner).fails(6, "administrator");
    cluster.core.cli().ok(&as_owner);
    assert_eq!(add("till", "n", "total").ok(), "1");
    add("till", "secret", "total").fails(6, "scopes it was deployed with");
    add("stranger", "n", "total").fails(6, "does not allow calling");
    Cli::new(cluster.path("till")).run(&["get", "n", "total"]).fails(6, "does not allow");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_with_a_request_id_takes_effect_once_even_across_a_crash() {
    let mut cluster = core_with("counter").await;
    let db = cluster.admin.clone();
    let add = async |id| {
        let call = Call::new("counter", "add", r#"{"ns":"n","id":"hits"}"#).request_id(id);
        db.call(call).await.unwrap().value
    };
    assert_eq!(join_all(["first"; 8].map(add)).await, ["1"; 8]);
    assert_eq!(add("second").await, "2");
    cluster.core.kill();
    cluster.core.start();
    assert_eq!(add("first").await, "1");
    assert_eq!(contents(&db, "n").await, ["hits/=2"]);
}
