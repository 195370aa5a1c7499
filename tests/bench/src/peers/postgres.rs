//! PostgreSQL as a peer, over a Unix socket. It syncs each commit, and never checkpoints in a run.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use foreshore_tests::eventually;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use super::go_client::{GoClient, Measured};
use super::is_installed;
use crate::child::Child;
use crate::items::{VALUE_BYTES, value};

/// PostgreSQL does not run as root.
const NOBODY: u32 = 65_534;
const SETTINGS: &str = "listen_addresses= port=5432 max_connections=300 shared_buffers=1GB \
    wal_buffers=64MB max_wal_size=16GB checkpoint_timeout=1d autovacuum=off \
    wal_retrieve_retry_interval=10ms";

/// `ordered_id` and `scattered_id` of a number `n`, and a value that does not compress.
const ORDERED_ID: &str = "lpad(n::text, 16, '0')";
const SCATTERED_ID: &str = "lpad(to_hex(((n * 11400714819323198485 + 9223372036854775808) \
    % 18446744073709551616 - 9223372036854775808)::bigint), 16, '0')";
const VALUE: &str = "substr(sha512(int8send(n)) || sha512(int8send(~n)), 1, 100)";

pub struct Postgres {
    server: Child,
    dir: TempDir,
}

impl Postgres {
    async fn start(wal_level: &str) -> Option<Self> {
        is_installed("postgres").then_some(())?;
        let dir = TempDir::with_prefix("foreshore-postgres-").expect("a temporary folder");
        let log = dir.path().join("log");
        let unprivileged = |program| {
            let mut command = Command::new(program);
            if geteuid().is_root() {
                std::os::unix::fs::chown(&dir, Some(NOBODY), None).expect("root can");
                command.uid(NOBODY).gid(NOBODY);
            }
            command.current_dir(&dir).args(["-D", "data"]);
            command
        };
        let flags = ["--auth=trust", "--username=bench", "--no-locale", "--no-sync"];
        Child::start(unprivileged("initdb").args(flags)).finish().await;
        let mut command = unprivileged("postgres");
        command.args(SETTINGS.split(' ').flat_map(|setting| ["-c", setting]));
        command.arg(format!("--wal-level={wal_level}")).arg("-k").arg(dir.path());
        command.arg("--unix-socket-permissions=0700");
        let server = Child::start(command.stderr(File::create(&log).expect("the log opens")));
        let postgres = Self { server, dir };
        let is_ready = async || fs::read_to_string(&log).ok()?.find("ready to accept connections");
        eventually("PostgreSQL serves", is_ready).await;
        Some(postgres)
    }

    fn folder(&self) -> String {
        self.dir.path().display().to_string()
    }

    fn client(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("PGDATABASE", "postgres").args(["-h", &self.folder(), "-p5432", "-Ubench"]);
        command
    }

    /// Runs each statement as a transaction of its own, and returns what they select.
    async fn sql(&self, statements: &[&str]) -> String {
        let mut command = self.client("psql");
        command
            .args(["-XqAt", "-v", "ON_ERROR_STOP=1"])
            .env("PGOPTIONS", "--client-min-messages=warning");
        command.args(statements.iter().flat_map(|statement| ["-c", statement]));
        Child::start(&mut command).finish().await.trim_end().into()
    }

    async fn number(&self, statements: &[&str]) -> f64 {
        self.sql(statements).await.parse().expect("a number")
    }

    async fn load(&self, count: u64, id: &str, more_columns: &str, fill_factor: u8) {
        self.sql(&[
            &format!("CREATE TABLE items (id text, value bytea {more_columns}) WITH (fillfactor = {fill_factor})"),
            &format!("INSERT INTO items SELECT {id}, {VALUE} FROM generate_series(0::bigint, {count} - 1) n"),
            "ALTER TABLE items ADD PRIMARY KEY (id)",
            "VACUUM ANALYZE items",
        ])
        .await;
    }

    /// Ordered items with timestamps, and room on each page to update them without the index.
    pub async fn with_timestamps(count: u64) -> Option<Self> {
        let postgres = Self::start("replica").await?;
        postgres.load(count, ORDERED_ID, ", stamp timestamptz DEFAULT now()", 90).await;
        Some(postgres)
    }

    /// Upserts a second among `count` items, from `pgbench` with prepared statements. It is given
    /// a `total` to make, since a limit on its time would include connecting.
    pub async fn upserts(&self, count: u64, connections: usize, total: usize) -> f64 {
        let value: String =
            value(0, VALUE_BYTES).iter().map(|byte| format!("{byte:02x}")).collect();
        let script = format!(
            "\\set n random(0, {count} - 1)
            INSERT INTO items VALUES (lpad(:n, 16, '0'), '\\x{value}', now()) ON CONFLICT (id)
            DO UPDATE SET value = excluded.value, stamp = excluded.stamp WHERE items.stamp < excluded.stamp;"
        );
        let path = self.dir.path().join("upsert.sql");
        fs::write(&path, script).expect("the script is saved");
        let (started, each) = (self.sql(&["SELECT now()"]).await, total / connections);
        let mut command = self.client("pgbench");
        command.args(format!("-n -M prepared -c {connections} -t {each} -f").split(' '));
        let report = Child::start(command.arg(path)).finish().await;
        // Some items are picked more than once.
        let expected = count as f64 * (1.0 - (-(total as f64) / count as f64).exp());
        let updated = format!("SELECT count(*) FROM items WHERE stamp > '{started}'");
        assert!(self.number(&[&updated]).await > 0.9 * expected, "PostgreSQL lacks updates");
        let rate =
            report.split_once("tps = ").and_then(|(_, it)| it.split(' ').next()?.parse().ok());
        rate.unwrap_or_else(|| panic!("pgbench gave no rate: {report}"))
    }
}

impl Drop for Postgres {
    /// Killed outright, it would leave its workers and shared memory behind.
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.server.0), Signal::QUIT).ok();
        self.server.0.wait().ok();
    }
}

/// A publisher and a subscriber, which by default does not wait for its own syncs.
pub struct Replication {
    subscriber: Postgres,
    publisher: Postgres,
    held: u64,
}

impl Replication {
    /// Both hold the same ids as [`Items::scattered`](crate::items::Items::scattered).
    pub async fn loaded(held: u64) -> Option<Self> {
        let publisher = Postgres::start("logical").await?;
        let subscriber = Postgres::start("replica").await?;
        tokio::join!(
            publisher.load(held, SCATTERED_ID, "", 100),
            subscriber.load(held, SCATTERED_ID, "", 100)
        );
        publisher.sql(&["CREATE PUBLICATION items FOR TABLE items"]).await;
        let subscribe = format!(
            "CREATE SUBSCRIPTION items CONNECTION 'host={} port=5432 user=bench dbname=postgres'
            PUBLICATION items WITH (copy_data = false, binary = true)",
            publisher.folder()
        );
        subscriber.sql(&[&subscribe]).await;
        let replication = Self { subscriber, publisher, held };
        replication.wait_for_senders("1").await;
        Some(replication)
    }

    async fn wait_for_senders(&self, count: &str) {
        let senders = ["SELECT count(*) FROM pg_replication_slots WHERE active"];
        let is_so = async || (self.publisher.sql(&senders).await == count).then_some(());
        eventually("PostgreSQL's subscription starts or stops", is_so).await;
    }

    /// Commits a second, from when the first of a backlog shows on the subscriber until the last does.
    pub async fn catch_up(&mut self, commits: u64) -> f64 {
        let (first, last) = (self.held, self.held + commits - 1);
        self.subscriber.sql(&["ALTER SUBSCRIPTION items DISABLE"]).await;
        self.wait_for_senders("0").await;
        let backlog = format!(
            "DO $$ DECLARE n bigint := {first}; BEGIN WHILE n <= {last} LOOP
                INSERT INTO items VALUES ({SCATTERED_ID}, {VALUE}); COMMIT; n := n + 1;
            END LOOP; END $$"
        );
        let flush = ["RESET synchronous_commit", "SELECT pg_logical_emit_message(true, '', '')"];
        self.publisher.sql(&["SET synchronous_commit = off", &backlog, flush[0], flush[1]]).await;
        let time_between = format!(
            "CREATE FUNCTION pg_temp.time_between() RETURNS float8 LANGUAGE plpgsql AS $$
            DECLARE n bigint; shown timestamptz[]; BEGIN
                FOREACH n IN ARRAY ARRAY[{first}, {last}] LOOP
                    WHILE NOT EXISTS (SELECT FROM items WHERE id = {SCATTERED_ID}) LOOP
                        PERFORM pg_sleep(0.005);
                    END LOOP;
                    shown := shown || clock_timestamp();
                END LOOP;
                RETURN extract(epoch FROM shown[2] - shown[1]);
            END $$"
        );
        let statements = [
            "SET statement_timeout = '10min'",
            &time_between,
            "ALTER SUBSCRIPTION items ENABLE",
            "SELECT pg_temp.time_between()",
        ];
        let seconds = self.subscriber.number(&statements).await;
        self.held += commits;
        let held = self.subscriber.number(&["SELECT count(*) FROM items"]).await;
        assert_eq!(held, self.held as f64, "PostgreSQL's subscriber lacks rows");
        commits as f64 / seconds
    }

    /// From here on, the subscriber tells a listener of each row, which stands for a watch.
    pub async fn watched(self) -> Option<Watched> {
        let notify = "CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM pg_notify('items', NEW.id); RETURN NULL; END $$";
        let trigger =
            "CREATE TRIGGER tell AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION tell()";
        self.subscriber
            .sql(&[notify, trigger, "ALTER TABLE items ENABLE REPLICA TRIGGER tell"])
            .await;
        let flags = vec![
            format!("-publisher={}", self.publisher.folder()),
            format!("-subscriber={}", self.subscriber.folder()),
        ];
        Some(Watched { client: GoClient::new(flags, self.held)?, _servers: self })
    }
}

pub struct Watched {
    client: GoClient,
    _servers: Replication,
}

impl Watched {
    pub async fn lag(&self, interval: Duration, duration: Duration) -> Measured {
        self.client.lag(interval, duration).await
    }
}
