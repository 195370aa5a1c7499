use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;

use foreshore_model::ErrorKind::{Internal, Invalid, Unavailable};
use foreshore_model::Role;
use foreshore_net::{Client, lock_folder};
use foreshore_storage::write_atomically;

use crate::cluster::{Cluster, LONG, SHORT, assert_fails, connect, round_trip};

#[test]
fn a_folder_is_private_and_held_by_one_node_of_one_kind() {
    let cluster = Cluster::new();
    let dir = cluster.path("new/data");
    let folder = lock_folder(&dir, Role::Edge).unwrap();
    assert_eq!(fs::metadata(folder.path()).unwrap().permissions().mode() & 0o777, 0o700);
    assert_fails(lock_folder(&dir, Role::Edge), Internal, &format!("{} is in use", dir.display()));
    drop(folder);
    assert_fails(lock_folder(&dir, Role::Core), Invalid, "is edge, not core");
    lock_folder(&dir, Role::Edge).unwrap();

    cluster.profile(Role::Client);
    assert_fails(lock_folder(cluster.path("client"), Role::Core), Invalid, "is client, not core");
    assert_fails(lock_folder(cluster.path("core/ca.pem"), Role::Core), Invalid, "ca.pem");
}

#[test]
fn a_folder_from_a_later_release_is_refused_untouched() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("folder.json"), r#"{"format": 3, "kind": {"new": 1}}"#).unwrap();
    assert_fails(lock_folder(&dir, Role::Core), Invalid, "later release");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn a_client_stuck_in_its_probe_does_not_keep_a_node_out() {
    let dir = tempfile::tempdir().unwrap();
    drop(lock_folder(&dir, Role::Core).unwrap());
    let probe = File::open(dir.path().join("address")).unwrap();
    probe.try_lock_shared().unwrap();
    lock_folder(&dir, Role::Core).unwrap();
}

#[test]
fn an_atomic_write_replaces_the_file_and_leaves_nothing_else() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("state.json");
    fs::write(&path, "the old and longer text").unwrap();
    write_atomically(&path, "new").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

    fs::create_dir(dir.path().join("taken")).unwrap();
    assert_fails(write_atomically(dir.path().join("taken"), "new"), Invalid, "taken");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
}

#[tokio::test]
async fn a_folders_client_follows_its_node_from_port_to_port() {
    let cluster = Cluster::new();
    let dir = cluster.path("core");
    let first = cluster.listen(Role::Core);
    let folder = lock_folder(&dir, Role::Core).unwrap();
    let client = Client::for_folder(&dir).unwrap();
    assert_fails(client.connect(SHORT).await, Unavailable, "not listening");

    folder.announce(SocketAddr::from(([0, 0, 0, 0], first.address().port()))).unwrap();
    let _silent = connect(&client, &first).await;
    let session = client.session().unwrap();
    assert_eq!(session.address(), first.address());

    drop(folder);
    assert_fails::<()>(Err(session.closed().await), Unavailable, "has stopped");
    assert_fails(client.connect(LONG).await, Unavailable, "no node is running");

    let folder = lock_folder(&dir, Role::Core).unwrap();
    assert_fails(client.connect(SHORT).await, Unavailable, "not listening");
    let second = cluster.listen(Role::Core);
    folder.announce(second.address()).unwrap();
    round_trip(&client, &connect(&client, &second).await).await;
}

#[test]
fn a_folder_whose_node_has_yet_to_label_it_is_worth_trying_again() {
    let dir = tempfile::tempdir().unwrap();
    assert_fails(Client::for_node_folder(dir.path()), Unavailable, "first start");
}
