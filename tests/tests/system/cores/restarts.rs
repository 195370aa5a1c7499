//! A core that starts again shows nothing older than it has shown, and an old copy of one is refused.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;

use foreshore_model::codec::Decoder;

use super::*;
use crate::scene::files_in;

const LOCAL_GET: [&str; 7] = ["get", "stock", "a", "--read", "local", "--timeout", "1s"];

/// Three voters, of which a follower serves HTTP and has flushed a state with `a` = 1 and two members.
struct Scene {
    cores: Cores,
    follower: usize,
    http: SocketAddr,
    token: String,
}

impl Scene {
    async fn start() -> Self {
        let mut cores = three(&[]).await;
        let follower = (cores.leader().await + 1) % 3;
        let http = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let token = admin_cli(&cores).ok(&["token", "shop", "--read", "*"]);
        let address = cores[follower].address.to_string();
        cores.cluster.client("till", Grant::everything(), Some(&address)).await;
        put(&cores.admin, "stock", "a", 1).await;
        cores[follower].cli().ok(&["sync"]);
        cores[follower].stop();
        cores[follower].args.extend(["--http".into(), http.to_string()]);
        cores[follower].start();
        cores.wait_for_voters(3).await;
        let scene = Self { cores, follower, http, token };
        assert_eq!(scene.http_status(), 200);
        scene
    }

    /// Has the follower show `a` = 2 and no members, and then kills all three.
    async fn change_and_crash(&mut self) {
        put(&self.cores.admin, "stock", "a", 2).await;
        for member in ["shop", "till"] {
            self.cores.admin.revoke(member).await.unwrap();
        }
        self.follower().cli().ok(&["sync"]);
        self.assert_is_current();
        (0..3).for_each(|number| self.cores[number].doom());
        (0..3).for_each(|number| self.cores[number].kill());
    }

    fn assert_is_current(&mut self) {
        assert_eq!(self.follower().cli().ok(&LOCAL_GET), "2");
        assert!([401, 503].contains(&self.http_status()));
        let output = Cli::new(self.cores.cluster.path("till")).run(&LOCAL_GET);
        assert!(matches!(output.code, Some(5 | 6)), "{output:?}");
    }

    fn follower(&mut self) -> &mut Process {
        &mut self.cores[self.follower]
    }

    fn http_status(&self) -> u16 {
        let (mut stream, mut answer) = (TcpStream::connect(self.http).unwrap(), String::new());
        let (host, token) = (self.http, &self.token);
        let headers = format!("Host: {host}\r\nAuthorization: Bearer {token}\r\nConnection: close");
        write!(stream, "GET /v1/items/stock/a?read=local HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer.split(' ').nth(1).unwrap().parse().unwrap()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_follower_that_starts_alone_shows_no_old_value_and_takes_no_revoked_token() {
    let mut scene = Scene::start().await;
    scene.change_and_crash().await;
    scene.follower().start();
    scene.assert_is_current();
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_power_cut_a_core_serves_nothing_until_it_has_caught_up() {
    let mut scene = Scene::start().await;
    // The mark is the one file that a core relies on and does not sync.
    let mark = scene.follower().dir.join("log/applied");
    let before = fs::read(&mark).unwrap();
    scene.change_and_crash().await;
    fs::write(&mark, before).unwrap();

    // A clean stop in between settles nothing.
    for _ in 0..2 {
        scene.follower().start();
        let cli = scene.follower().cli();
        cli.run(&LOCAL_GET).fails(5, "");
        cli.run(&["scan", "stock", "--read", "local", "--timeout", "1s"]).fails(5, "");
        Cli::new(scene.cores.cluster.path("till")).run(&LOCAL_GET).fails(5, "");
        assert_eq!(scene.http_status(), 503);
        assert!(cli.ok(&["cluster", "status"]).contains("not stopped cleanly"));
        scene.follower().stop();
    }

    scene.follower().start();
    let other = (scene.follower + 1) % 3;
    scene.cores[other].start();
    scene.follower().cli().ok(&["sync"]);
    scene.assert_is_current();
    assert_eq!(scene.http_status(), 401);
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_clean_stop_a_core_serves_alone_though_its_log_ends_in_doubt() {
    let mut cores = three(&[]).await;
    put(&cores.admin, "stock", "a", 1).await;
    let leader = cores.leader().await;
    let db = cores[leader].db().await.with_timeout(SHORT_TIMEOUT);
    cores[(leader + 1) % 3].kill();
    cores[(leader + 2) % 3].kill();
    db.write(Put::new("stock", "a", "2")).await.unwrap_err();
    cores[leader].stop();
    cores[leader].start();
    assert_eq!(cores[leader].cli().ok(&LOCAL_GET), "1");
}

/// The offset in a stopped core's hard state, plus the end of its log.
fn write_count(dir: &Path) -> u64 {
    let mut hard_state = Decoder::new(fs::read(dir.join("log/raft")).unwrap().into());
    let (_version, offset): (u8, u64) = hard_state.take().unwrap();
    let mark = files_in(dir.join("log")).into_iter().find(|it| it.ends_with("synced")).unwrap();
    offset + u64::from_le_bytes(*fs::read(mark).unwrap().first_chunk().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_copy_of_a_voter_elects_nobody_and_stops() {
    let mut cores = three(&[]).await;
    let leader = cores.leader().await;
    let (copied, other, copy) = ((leader + 1) % 3, (leader + 2) % 3, cores.cluster.path("copy"));
    cores[copied].stop();
    copy_folder(&cores[copied].dir, &copy);
    cores[copied].start();
    cores.wait_for_voters(3).await;
    let id = fs::read_to_string(copy.join("voter")).unwrap();
    let copied_writes = write_count(&copy);
    let counts = cores[other].dir.join("peer-writes.json");
    eventually("the other core has been in touch with the newer one", async || {
        let counts: serde_json::Value = serde_json::from_slice(&fs::read(&counts).ok()?).unwrap();
        counts[&id].as_u64().filter(|writes| *writes > copied_writes)
    })
    .await;

    // Only the leader and the copied core have this write.
    cores[other].kill();
    put(&cores.admin, "stock", "a", 1).await;
    cores[leader].kill();
    cores[copied].kill();
    copy_folder(&copy, &cores[copied].dir);
    cores[copied].start();
    cores[other].start();
    assert_eq!(cores[copied].ended().await, Some(2));
    start_fails(&cores[copied], 2, "old copy");

    cores[leader].start();
    assert_eq!(value(&cores.admin, "stock", "a").await.unwrap(), "1");
}
