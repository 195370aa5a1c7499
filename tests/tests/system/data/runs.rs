//! Writes that arrive together, and so are decided as one run.

use foreshore::{Delete, ErrorKind, Put};
use futures::future::join_all;

use super::{assert_fails, cluster, contents, noise, value};

/// Each delete's commit carries the value that it replaces, so the run takes several jobs.
#[tokio::test]
async fn each_write_of_a_run_that_outgrows_its_job_gets_its_own_answer() {
    let cluster = cluster().await;
    let (db, ids) = (&cluster.admin, Vec::from_iter((0..12).map(|n| n.to_string())));
    let put = |id| db.write(Put::new("bytes", id, noise(200 << 10, 1)));
    let versions = join_all(ids.iter().map(put)).await.into_iter().map(|it| it.unwrap().version);
    let versions = Vec::from_iter(versions.map(Option::unwrap));

    let is_stale = |n: usize| n % 3 == 1;
    let delete = |n: usize| {
        let version = versions[if is_stale(n) { 0 } else { n }];
        db.write(Delete::new("bytes", &ids[n]).if_version(version))
    };
    for (n, reply) in join_all((0..ids.len()).map(delete)).await.into_iter().enumerate() {
        assert_eq!(value(db, "bytes", &ids[n]).await.is_some(), is_stale(n), "item {n}");
        match is_stale(n) {
            true => assert_fails(reply, ErrorKind::ConditionFailed, &format!("\"{n}\"")),
            false => assert!(reply.unwrap().version.is_some()),
        }
    }
}

#[tokio::test]
async fn a_refused_write_leaves_the_rest_of_its_run_alone() {
    let cluster = cluster().await;
    let puts =
        [("serial", "a", "1"), ("serial", "b", "{"), ("nowhere", "c", "3"), ("serial", "d", "4")];
    let replies = join_all(puts.map(|(ns, id, json)| cluster.admin.write(Put::new(ns, id, json))));
    let refusals =
        Vec::from_iter(replies.await.iter().map(|it| it.as_ref().err().map(|it| it.kind())));
    assert_eq!(refusals, [None, Some(ErrorKind::Invalid), Some(ErrorKind::NotFound), None]);
    assert_eq!(contents(&cluster.admin, "serial").await, "a:=1 d:=4");
}
