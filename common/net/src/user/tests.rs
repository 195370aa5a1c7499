use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use foreshore_model::Grant;
use foreshore_model::catalog::Member;
use foreshore_storage::Folder;
use tokio::sync::Semaphore;

use super::token::tests::jwt;
use super::*;

const PAST: u64 = 1;
const FUTURE: u64 = 1 << 40;

fn url(digit: &str) -> String {
    format!("foreshore://127.0.0.1:7400/{}", digit.repeat(64))
}

fn token(issuer: &str, subject: &str, expiry: u64) -> String {
    jwt(&format!(r#"{{"iss":"{issuer}","sub":"{subject}","exp":{expiry}}}"#))
}

/// An application whose callback returns what it has been given last.
#[derive(Clone, Default)]
struct App {
    token: Arc<Mutex<Option<String>>>,
    calls: Arc<AtomicUsize>,
}

impl App {
    fn give(&self, subject: &str, expiry: u64) {
        *self.token.lock() = Some(token("idp", subject, expiry));
    }

    fn sign_in(&self) -> SignIn {
        let app = self.clone();
        SignIn::blocking(url("a"), move || {
            app.calls.fetch_add(1, Relaxed);
            app.token.lock().clone().ok_or_else(|| "the provider is down".into())
        })
    }
}

fn accept(user: &User, token: &UserToken, name: &str) -> Result<()> {
    let member = Member::new(name.into(), Role::Edge, Grant::default(), String::new());
    let signed_in = SignedIn { member, claims: "{}".into(), expires_at: token.expires_at };
    user.accepted(token, signed_in, foreshore_runtime::wall_clock())
}

#[tokio::test]
async fn the_callback_is_called_only_when_the_token_has_expired_or_was_refused() {
    let app = App::default();
    let user = User::new(&app.sign_in(), Role::Edge).unwrap();
    app.give("ann", PAST);
    user.token().await.unwrap();
    app.give("ann", FUTURE);
    let good = user.token().await.unwrap();
    accept(&user, &good, "idp:ann").unwrap();
    assert_eq!((user.token().await, app.calls.load(Relaxed)), (Ok(good.clone()), 2));

    app.give("ann", FUTURE + 1);
    assert!(user.refused(&good));
    let next = user.token().await.unwrap();
    assert_ne!(next, good);
    // A new token that is refused is tried again, and the provider is left alone.
    assert!(!user.refused(&next));
    assert_eq!((user.token().await, app.calls.load(Relaxed)), (Ok(next), 3));
}

#[tokio::test]
async fn another_users_token_is_never_given_out() {
    let app = App::default();
    let user = User::new(&app.sign_in(), Role::Client).unwrap();
    app.give("ann", PAST);
    let own = user.token().await.unwrap();
    for other in [token("idp", "bob", FUTURE), token("other", "ann", FUTURE)] {
        *app.token.lock() = Some(other);
        assert_eq!(user.token().await, Ok(own.clone()));
        assert!(user.successor(&own).await.is_err());
        let problem = user.problem(Timestamp::MAX, None).unwrap();
        assert!(problem.contains("expired") && problem.contains("sign out first"), "{problem}");
    }
    accept(&user, &own, "idp:ann").unwrap();
    assert!(accept(&user, &own, "renamed:ann").is_err());

    app.give("ann", FUTURE);
    user.sign_out();
    assert_eq!(user.token().await, Err(signed_out()));
}

#[tokio::test]
async fn waiters_share_one_call_which_outlives_them() {
    let (gate, calls) = (Arc::new(Semaphore::new(0)), Arc::new(AtomicUsize::new(0)));
    let shared = (gate.clone(), calls.clone());
    let sign_in = SignIn::new(url("a"), move || {
        let (gate, calls) = shared.clone();
        calls.fetch_add(1, Relaxed);
        async move { Ok(gate.acquire().await.map(|_| token("idp", "ann", FUTURE))?) }
    });
    let user = User::new(&sign_in, Role::Client).unwrap();
    for _ in 0..2 {
        assert!(timeout(Duration::from_millis(1), user.token()).await.is_err());
    }
    assert!(user.is_fetching());
    gate.add_permits(1);
    user.token().await.unwrap();
    assert_eq!((calls.load(Relaxed), user.is_fetching()), (1, false));
}

#[tokio::test]
async fn a_renewal_that_is_asked_for_takes_no_token_from_a_call_that_began_earlier() {
    let calls = AtomicUsize::new(0);
    let sign_in = SignIn::new(url("a"), move || {
        let expiry = FUTURE + calls.fetch_add(1, Relaxed) as u64;
        async move { Ok(token("idp", "ann", expiry)) }
    });
    let user = User::new(&sign_in, Role::Client).unwrap();
    // On this one thread, the first call is still under way when the second is asked for.
    let (earlier, asked) = futures::future::join(user.token(), user.fetch_anew()).await;
    assert!(earlier.unwrap().expires_at < asked.clone().unwrap().expires_at);
    assert_eq!(user.newest(), asked);
}

#[tokio::test]
async fn a_folder_admits_only_its_user_and_a_wipe_spares_other_files() {
    let (dir, app) = (tempfile::tempdir().unwrap(), App::default());
    let (dir, folder) = (dir.path(), Folder::try_lock(dir.path(), Role::Edge).unwrap().unwrap());
    app.give("ann", PAST);
    let ann = User::new(&app.sign_in(), Role::Edge).unwrap();
    accept(&ann, &ann.token().await.unwrap(), "idp:ann").unwrap();
    UserFolder::create(&folder, &ann).unwrap();

    let owner = UserFolder::load(dir).unwrap().unwrap();
    let with =
        |digit, issuer, subject| SignIn::with_token(url(digit), token(issuer, subject, PAST));
    let offline = App::default().sign_in();
    for (sign_in, outcome) in [
        (with("a", "idp", "ann"), Ok(())),
        (offline.clone().user("idp", "ann"), Ok(())),
        (offline.clone(), Err(ErrorKind::Denied)),
        (offline.user("idp", "bob"), Err(ErrorKind::Denied)),
        (with("a", "idp", "bob"), Err(ErrorKind::Denied)),
        (with("a", "other", "ann"), Err(ErrorKind::Denied)),
        (with("b", "idp", "ann"), Err(ErrorKind::Invalid)),
    ] {
        let user = User::new(&sign_in, Role::Edge).unwrap();
        assert_eq!(owner.admit(dir, &user).await.map_err(|error| error.kind()), outcome);
    }

    std::fs::write(dir.join("settings"), "the application's").unwrap();
    UserFolder::wipe(&folder).unwrap();
    assert!(UserFolder::load(dir).unwrap().is_none());
    assert!(dir.join("settings").exists() && !dir.join("signed-out").exists());
}
