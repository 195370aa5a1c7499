//! What the cores tell each other about who is connected to them.

use foreshore::admin::Invite;
use foreshore::{MemberQuery, Role};
use foreshore_net::{Client, Profile};
use foreshore_protocol::{Context, Request};
use foreshore_tests::{Cores, WAIT_LIMIT};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn the_leader_knows_who_is_at_a_follower_and_lets_only_those_who_left_lapse() {
    let cores = Cores::start(2, &[]).await;
    let enrol = async |name: &str, lapses_after: Option<Duration>| {
        let invite = Invite { lapses_after, ..Invite::new(name, Role::Client, Grant::default()) };
        let (ticket, dir) = (cores.admin.invite(invite).await.unwrap(), cores.cluster.path(name));
        Db::login(&ticket, &dir, None).await.unwrap().close().await;
        Profile::load(dir).unwrap()
    };
    // Not a `Db`, which would move to the leader.
    let follower = cores[1 - cores.leader().await].address;
    let (lease, mut idle) = (Some(Duration::from_secs(5)), Vec::new());
    for (name, lease) in [("lasting", None), ("stays", lease)] {
        let client = Client::new(&enrol(name, lease).await, vec![follower.to_string()]);
        client.request(Request::Status, Context::default(), WAIT_LIMIT).await.unwrap();
        idle.push(client);
    }
    // Last to come, so that the others have been idle for longer when it lapses.
    enrol("leaves", lease).await;

    let clients = MemberQuery { role: Some(Role::Client), ..MemberQuery::default() };
    let left = eventually("one lapses", async || {
        let page = cores.admin.list_members(clients.clone()).await.ok()?;
        Some(page.members).filter(|all| all.len() < 3)
    })
    .await;
    let left = Vec::from_iter(left.iter().map(|member| (&*member.name, member.connected)));
    assert_eq!(left, [("lasting", true), ("stays", true)]);
    drop(idle);
}
