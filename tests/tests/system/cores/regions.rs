//! Cores that are far apart. A proxy in front of a core delays the connections that are made to it.

use std::net::UdpSocket;
use std::time::Duration;

use foreshore_tests::{Conditions, Proxy};
use futures::future::join_all;

use super::*;

/// A core's address, and the proxy that it advertises instead.
struct Region {
    flags: [String; 4],
    proxy: Proxy,
}

impl Region {
    fn new(round_trip_ms: u64) -> Self {
        let address = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let proxy = Proxy::start(address, link(round_trip_ms));
        let (listen, advertise) = (address.to_string(), proxy.address().to_string());
        Self { flags: ["--listen".into(), listen, "--advertise".into(), advertise], proxy }
    }

    fn flags(&self) -> [&str; 4] {
        self.flags.each_ref().map(String::as_str)
    }
}

fn link(round_trip_ms: u64) -> Conditions {
    Conditions { delay: Duration::from_millis(round_trip_ms / 2), ..Conditions::default() }
}

#[tokio::test(flavor = "multi_thread")]
async fn voters_600_ms_apart_elect_a_leader_keep_it_and_replace_it() {
    let regions = [0, 0, 600].map(Region::new);
    let mut cores = Cores::around(cluster(&regions[0].flags()).await).await;
    cores.add(&regions[1].flags()).await;
    cores.wait_for_voters(2).await;
    let admin = cores.admin.clone();
    // A second run of one would find the item there.
    let write = async |id: usize| {
        let receipt = admin.write(Put::new("stock", id.to_string(), "1").if_absent()).await;
        receipt.unwrap().position.epoch
    };

    // The link lengthens under two voters, and the third joins over it.
    regions.iter().for_each(|region| region.proxy.set(link(600)));
    write(0).await;
    cores.add(&regions[2].flags()).await;
    cores.wait_for_voters(3).await;
    assert_eq!(cores.leader().await, 0, "the lead moved for no reason");

    // They start again with nothing measured.
    (0..3).for_each(|number| cores[number].kill());
    (0..3).for_each(|number| cores[number].start());
    let epoch = write(1).await;
    let read_at = async |number: usize| value(&cores[number].db().await, "stock", "1").await;
    let read = join_all((0..3).map(read_at)).await;
    assert!(read.iter().all(|value| value.as_deref() == Some("1")), "{read:?}");
    let epochs = join_all((0..198).map(|n| write(2 + n))).await;
    assert!(epochs.iter().all(|it| *it == epoch), "the lead moved or lapsed for no reason");

    let leader = cores.leader().await;
    cores[leader].kill();
    assert_ne!(write(200).await, epoch);
    assert_eq!(ids(&admin, "stock").await.len(), 201);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_far_voter_makes_the_majority_when_a_near_one_fails_and_can_lead() {
    let (mut cores, region) = (Cores::around(cluster(&[]).await).await, Region::new(0));
    let (near, far) = (cores.add(&[]).await, cores.add(&region.flags()).await);
    cores.wait_for_voters(3).await;
    region.proxy.set(link(600));
    put(&cores.admin, "stock", "a", 1).await;

    cores[near].kill();
    put(&cores.admin, "stock", "a", 2).await;
    assert_eq!(value(&cores.admin, "stock", "a").await.unwrap(), "2");

    let transfer = ["cluster", "transfer-leader", &Cores::name(far), "--timeout", "1m"];
    admin_cli(&cores).ok(&transfer);
    put(&cores.admin, "stock", "a", 3).await;
    assert_eq!(cores[far].db().await.status().await.unwrap().upstream, None);
    assert_eq!(value(&cores[0].db().await, "stock", "a").await.unwrap(), "3");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_core_too_far_away_for_heartbeats_is_a_standby_and_gets_no_vote() {
    let (mut cores, region) = (Cores::around(cluster(&[]).await).await, Region::new(1_100));
    let far = cores.add(&[&["--standby"][..], &region.flags()[..]].concat()).await;

    admin_cli(&cores).run(&["cluster", "promote", "core1"]).fails(4, "too far away");
    put(&cores.admin, "stock", "a", 1).await;
    assert_eq!(value(&cores[far].db().await, "stock", "a").await.unwrap(), "1");
}
