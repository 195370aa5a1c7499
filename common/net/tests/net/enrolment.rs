use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use foreshore_model::ErrorKind::{Denied, Invalid, Unavailable};
use foreshore_model::catalog::Member;
use foreshore_model::{Error, Grant, Result, Role};
use foreshore_net::{
    Authority, Client, Handshake, Listener, Profile, Sockets, Ticket, key_fingerprint,
};
use foreshore_protocol::Enrolled;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};

use crate::cluster::{Cluster, LONG, SHORT, TIME, any_port, assert_fails, next_handshake};

fn ticket_to(cluster: &Cluster, listener: &Listener) -> Ticket {
    Ticket::new(vec![listener.address().to_string()], &cluster.authority)
}

async fn enrol(dir: impl AsRef<Path>, ticket: &Ticket) -> Result<Profile> {
    let (dir, ticket) = (dir.as_ref().to_owned(), ticket.clone());
    let task = async move { Profile::enrol(&dir, &ticket, &[], None, LONG).await };
    tokio::spawn(task).await.unwrap()
}

fn key_of(handshake: &Handshake) -> String {
    key_fingerprint(&handshake.hello.enrol.as_ref().unwrap().signing_request).unwrap()
}

/// Plays a core that makes the next joiner an edge.
async fn admit(cluster: &Cluster, listener: &Listener, ticket: &Ticket) {
    let handshake = next_handshake(listener).await;
    assert_eq!(handshake.peer, None);
    let request = handshake.hello.enrol.as_ref().unwrap();
    assert_eq!(request.secret, ticket.secret());
    let (name, role, key) = ("büro-7".to_owned(), Role::Edge, key_of(&handshake));
    let certificate = cluster.authority.issue(&name, role, &request.signing_request).unwrap();
    let member = Member::new(name, role, Grant::default(), key);
    handshake.enrolled(Enrolled { certificate, member }).await;
}

/// Enrols the folder `shop`, and stops the core.
async fn enrolled(cluster: &Cluster) -> (Ticket, Profile) {
    let core = cluster.listen(Role::Core);
    let ticket = ticket_to(cluster, &core);
    let (profile, ()) =
        tokio::join!(enrol(cluster.path("shop"), &ticket), admit(cluster, &core, &ticket));
    (ticket, profile.unwrap())
}

/// Enrols at a node that must not get as far as a hello, where the secret is.
async fn enrol_in_secret(dir: &Path, ticket: &Ticket, listener: &Listener) -> Result<Profile> {
    tokio::select! {
        outcome = enrol(dir, ticket) => outcome,
        _ = next_handshake(listener) => panic!("the secret was sent"),
    }
}

#[tokio::test]
async fn a_profile_that_is_enrolled_in_memory_is_recognised_and_cannot_be_renewed() {
    let (cluster, sockets) = (Cluster::new(), Sockets::default());
    let core = cluster.listen(Role::Core);
    let ticket = ticket_to(&cluster, &core);
    let enrolling = Profile::enrol_in_memory(&ticket, &sockets, LONG);
    let profile = tokio::join!(enrolling, admit(&cluster, &core, &ticket)).0.unwrap();
    assert_fails(profile.signing_request(), Invalid, "no folder");

    let core = cluster.listen(Role::Core);
    let client = Client::new(&profile, vec![core.address().to_string()]);
    let handshake = tokio::select! {
        outcome = client.connect(LONG) => panic!("nobody welcomed it: {outcome:?}"),
        handshake = next_handshake(&core) => handshake,
    };
    assert_eq!(handshake.peer.as_ref().map(|peer| &peer.key), Some(&profile.member().key));
}

#[tokio::test]
async fn a_ticket_yields_a_private_profile_that_nodes_recognise() {
    let cluster = Cluster::new();
    let (ticket, profile) = enrolled(&cluster).await;
    assert_eq!(profile.addresses(), ticket.addresses);
    let mode = |path| fs::metadata(cluster.path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode("shop"), mode("shop/member.key"), mode("core/ca.key")], [0o700, 0o600, 0o600]);

    let core = cluster.listen(Role::Core);
    let client = Client::for_folder(cluster.path("shop")).unwrap();
    client.set_addresses(vec![core.address().to_string()]);
    let peer = tokio::select! {
        outcome = client.connect(LONG) => panic!("nobody welcomed it: {outcome:?}"),
        handshake = next_handshake(&core) => handshake.peer.unwrap(),
    };
    assert_eq!((&*peer.name, peer.role, &peer.key), ("büro-7", Role::Edge, &profile.member().key));
}

#[tokio::test]
async fn a_redeemed_ticket_is_ignored_and_any_other_changes_nothing() {
    let cluster = Cluster::new();
    let (ticket, profile) = enrolled(&cluster).await;
    let dir = cluster.path("shop");
    let files = || {
        ["ca.pem", "member.key", "member.pem", "profile.json"]
            .map(|name| fs::read(dir.join(name)).unwrap())
    };
    let before = files();

    assert_eq!(enrol(&dir, &ticket).await.unwrap().member(), profile.member());
    let second = Ticket::new(ticket.addresses.clone(), &cluster.authority);
    assert_fails(enrol(&dir, &second).await, Invalid, "already enrolled");
    let foreign = Ticket::new(ticket.addresses.clone(), &Cluster::new().authority);
    assert_fails(enrol(&dir, &foreign).await, Invalid, "another cluster");
    let as_core = Profile::enrol(&dir, &ticket, &[], Some(Role::Core), LONG).await;
    assert_fails(as_core, Invalid, "--role core");
    assert_eq!(files(), before);

    let moved = ["127.0.0.1:9".to_owned()];
    Profile::enrol(&dir, &ticket, &moved, None, LONG).await.unwrap();
    assert_eq!(Profile::load(&dir).unwrap().addresses(), moved);
}

#[tokio::test]
async fn a_failed_enrolment_is_repeated_with_the_same_key() {
    let cluster = Cluster::new();
    let core = cluster.listen(Role::Core);
    let (ticket, dir) = (ticket_to(&cluster, &core), cluster.path("shop"));
    let refusal = Error::denied("the ticket is spent");
    let refusing = async {
        let handshake = next_handshake(&core).await;
        let key = key_of(&handshake);
        handshake.refuse(refusal.clone()).await;
        key
    };
    let (outcome, first_key) = tokio::join!(enrol(&dir, &ticket), refusing);
    assert_eq!(outcome.unwrap_err(), refusal);
    assert_fails(Profile::load(&dir), Invalid, "foreshore login");

    let (profile, ()) = tokio::join!(enrol(&dir, &ticket), admit(&cluster, &core, &ticket));
    assert_eq!(profile.unwrap().member().key, first_key);
}

#[tokio::test]
async fn the_secret_is_shown_only_to_a_core_of_the_tickets_cluster() {
    let (cluster, other) = (Cluster::new(), Cluster::new());
    let dir = cluster.path("shop");

    let edge = cluster.listen(Role::Edge);
    let outcome = enrol_in_secret(&dir, &ticket_to(&cluster, &edge), &edge).await;
    assert_fails(outcome, Denied, "only a core");

    let stranger = other.listen(Role::Core);
    let outcome = enrol_in_secret(&dir, &ticket_to(&cluster, &stranger), &stranger).await;
    assert_fails(outcome, Denied, "another cluster");

    // Showing the right authority's certificate is not being signed by it.
    fs::copy(cluster.path("core/ca.pem"), other.path("core/ca.pem")).unwrap();
    let impostor = Listener::bind(any_port(), &Profile::load(other.path("core")).unwrap()).unwrap();
    let outcome = enrol_in_secret(&dir, &ticket_to(&cluster, &impostor), &impostor).await;
    assert_fails(outcome, Denied, "another cluster");
}

#[tokio::test]
async fn a_joiner_is_never_welcomed_as_a_member() {
    let cluster = Cluster::new();
    let core = cluster.listen(Role::Core);
    let ticket = ticket_to(&cluster, &core);
    let welcoming = async { next_handshake(&core).await.welcome(Role::Core, TIME).await };
    let (joiner, node) = tokio::join!(enrol(cluster.path("shop"), &ticket), welcoming);
    assert_fails(joiner, Denied, "certificate");
    assert_fails(node, Denied, "certificate");
}

#[tokio::test]
async fn enrolling_at_a_silent_address_names_udp() {
    let cluster = Cluster::new();
    let silent = std::net::UdpSocket::bind(any_port()).unwrap();
    let address = [silent.local_addr().unwrap().to_string()];
    let ticket = Ticket::new(vec!["127.0.0.1:9".into()], &cluster.authority);
    let outcome = Profile::enrol(cluster.path("shop"), &ticket, &address, None, SHORT).await;
    assert_fails(outcome, Unavailable, &format!("UDP from {}", address[0]));
}

#[tokio::test]
async fn an_edge_enrols_at_an_upstream_without_waiting_out_its_tickets_address() {
    let cluster = Cluster::new();
    let (silent, core) =
        (std::net::UdpSocket::bind(any_port()).unwrap(), cluster.listen(Role::Core));
    let ticket = Ticket::new(vec![silent.local_addr().unwrap().to_string()], &cluster.authority);
    let (dir, upstreams) = (cluster.path("shop"), [core.address().to_string()]);
    let enrolling = Profile::enrol_edge(&dir, &ticket, &upstreams, 100 * LONG);
    let both = async { tokio::join!(enrolling, admit(&cluster, &core, &ticket)).0 };
    let profile = tokio::time::timeout(LONG, both).await.unwrap().unwrap();
    assert_eq!(profile.addresses(), upstreams);
}

#[tokio::test]
async fn a_relay_among_the_upstreams_does_not_end_an_enrolment_at_a_slow_core() {
    let cluster = Cluster::new();
    let (core, relay) = (cluster.listen(Role::Core), cluster.listen(Role::Edge));
    let (dir, ticket) = (cluster.path("shop"), ticket_to(&cluster, &core));
    let upstreams = [relay.address().to_string()];
    let nodes = async {
        let secret = relay.accept().await.unwrap().handshake().await;
        assert!(secret.is_err(), "the secret was sent");
        admit(&cluster, &core, &ticket).await;
    };
    let (profile, ()) = tokio::join!(Profile::enrol_edge(&dir, &ticket, &upstreams, LONG), nodes);
    assert_eq!(profile.unwrap().addresses(), ticket.addresses);
}

#[test]
fn a_certificate_takes_only_the_key_from_its_request() {
    let mut params = CertificateParams::new(["node.foreshore.internal".to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let mut request =
        params.serialize_request(&KeyPair::generate().unwrap()).unwrap().der().to_vec();
    let authority = Cluster::new().authority;

    let issued = authority.issue("till", Role::Client, &request).unwrap();
    let (_, certificate) = x509_parser::parse_x509_certificate(&issued).unwrap();
    assert_eq!(certificate.subject().to_string(), "OU=client, CN=till");
    assert!(!certificate.is_ca());
    assert!(certificate.subject_alternative_name().unwrap().is_none());
    assert!(!certificate.extended_key_usage().unwrap().unwrap().value.server_auth);
    assert_eq!(certificate.validity().not_before.timestamp(), 0);
    let days = certificate.validity().time_to_expiration().unwrap().whole_days();
    assert!((364..=365).contains(&days), "{days}");

    *request.last_mut().unwrap() ^= 1;
    assert_fails(key_fingerprint(&request), Invalid, "signing request");
    assert_fails(authority.issue("till", Role::Client, &request), Invalid, "signing request");
}

#[test]
fn an_authority_lasts_and_is_never_replaced_in_silence() {
    let cluster = Cluster::new();
    let (dir, member) = (cluster.path("core"), cluster.profile(Role::Core).member().clone());
    let reopened = Authority::open_or_create(&dir).unwrap();
    assert_eq!(reopened.fingerprint(), cluster.authority.fingerprint());
    assert_eq!(reopened.profile_for(&dir, "core", Role::Core).unwrap().member(), &member);

    let other = Cluster::new();
    fs::copy(other.path("core/ca.key"), dir.join("ca.key")).unwrap();
    assert_fails(Authority::open_or_create(&dir), Invalid, "ca.key is damaged");
    fs::remove_file(dir.join("ca.key")).unwrap();
    assert_fails(Authority::open_or_create(&dir), Invalid, "ca.key is missing");
    fs::remove_file(dir.join("ca.pem")).unwrap();
    assert_fails(Authority::open_or_create(&dir), Invalid, "ca.pem is missing");
}
