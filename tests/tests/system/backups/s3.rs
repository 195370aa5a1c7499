//! Backups in a bucket of SeaweedFS, which the test runs on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use super::*;

struct Seaweed {
    server: Child,
    endpoint: String,
    _dir: tempfile::TempDir,
}

impl Seaweed {
    async fn start(program: &Path) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let keys = json!([{"accessKey": "tester", "secretKey": "sesame"}]);
        let identities = json!({"identities": [{"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]});
        std::fs::write(dir.path().join("s3.json"), identities.to_string()).unwrap();
        let sockets = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = sockets.map(|socket| socket.local_addr().unwrap().port());
        let flags = ["s3.port", "filer.port", "master.port", "volume.port"]
            .into_iter()
            .zip(ports.chunks(2));
        let flags = flags.flat_map(|(flag, pair)| {
            [format!("-{flag}={}", pair[0]), format!("-{flag}.grpc={}", pair[1])]
        });
        let server = Command::new(program)
            .args([
                "server",
                "-dir=.",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-s3",
                "-s3.config=s3.json",
            ])
            .args([
                "-master.volumeSizeLimitMB=64",
                "-volume.max=16",
                "-master.telemetry=false",
                "-s3.port.iceberg=0",
            ])
            .args(flags)
            .current_dir(&dir)
            .stderr(Stdio::null())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let seaweed =
            Self { server, endpoint: format!("http://127.0.0.1:{}", ports[0]), _dir: dir };

        // To the filer, a bucket is a folder.
        let make_bucket = async || {
            let (mut filer, mut answer) =
                (TcpStream::connect(("127.0.0.1", ports[2])).ok()?, String::new());
            filer.write_all(b"POST /buckets/bucket/ HTTP/1.0\r\nContent-Length: 0\r\n\r\n").ok()?;
            filer.read_to_string(&mut answer).ok()?;
            answer.find(" 201 ")
        };
        eventually("the bucket is made", make_bucket).await;
        eventually("S3 listens", async || TcpStream::connect(("127.0.0.1", ports[0])).ok()).await;
        seaweed
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        self.server.kill().ok();
        self.server.wait().ok();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bucket_takes_backups_and_the_log_and_gives_them_back() {
    let Some(program) = std::env::var_os("FORESHORE_SEAWEEDFS") else {
        foreshore_tests::skip("./x installs SeaweedFS only with conda");
        return;
    };
    let (seaweed, mut site) = (Seaweed::start(program.as_ref()).await, Site::start(&[]).await);
    site.url = "s3://bucket/a prefix".into();
    site.cli = site
        .cli
        .with_env("AWS_ENDPOINT_URL", &seaweed.endpoint)
        .with_env("AWS_ACCESS_KEY_ID", "tester");
    site.cli = site.cli.with_env("AWS_SECRET_ACCESS_KEY", "wrong");
    site.backup("create", &[]).fails(6, "s3://bucket");
    site.cli = site.cli.with_env("AWS_SECRET_ACCESS_KEY", "sesame");

    fill(site.db(), "stock", "item", 8000, 1000).await;
    site.back_up();
    site.put("a", 1).await;
    site.back_up();
    site.backup("prune", &["--keep", "1"]).ok();
    assert_eq!(site.list().len(), 1);

    site.cluster.core.stop();
    let schedule = ["--backup-to", &site.url, "--backup-log-every", "100ms"];
    site.cluster.core = Process::spawn(site.cli.clone(), "core", &site.cluster.core.dir, &schedule);
    schedules::archived(&site, &site.put("a", 2).await).await;
    site.backup("verify", &[]).ok();
    let (restored, ..) = site.restore("restored", &[]).await;
    assert_eq!(digest(&restored), digest(&site.cluster.core));
}
