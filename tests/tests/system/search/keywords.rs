//! Keyword and hybrid search, held to BM25 computed here over what a scan returns.

use std::collections::HashMap;
use std::time::Duration;

use foreshore::admin::NewNamespace;
use foreshore::{Delete, DeleteRange, ErrorKind, Format, Grant, TextIndex};
use foreshore_tests::{WAIT_LIMIT, eventually, grant, real_file, scopes};
use serde_json::{Value, json};

use super::*;

/// Up to nine words, of which lower numbers are far commoner.
fn sentence(seed: u64) -> String {
    let mut random = StdRng::seed_from_u64(seed);
    let count = random.random_range(1..10);
    let word = |_| format!("w{}", 300f64.powf(random.random::<f64>()) as u32);
    Vec::from_iter((0..count).map(word)).join(" ")
}

fn id_of(number: u64) -> String {
    format!("shop{}/{number:05}", number % 3)
}

fn note(number: u64, text: &str) -> Put {
    Put::new(NS, id_of(number), json!({"n": number, "text": text}).to_string())
}

async fn write_notes(db: &Db, numbers: std::ops::Range<u64>, round: u64) {
    load(db, numbers.map(|number| note(number, &sentence(round * 100_000 + number)))).await;
}

async fn create_text_index(db: &Db) {
    db.create_text_index(NS, TextIndex::new("words", ["text".parse().unwrap()])).await.unwrap();
}

/// A core with `count` notes and a text index, which may not be built yet.
async fn indexed(count: u64) -> Cluster {
    let cluster = cluster(0).await;
    write_notes(&cluster.admin, 0..count, 0).await;
    create_text_index(&cluster.admin).await;
    cluster
}

fn words(scope: &str, text: &str) -> Search {
    Search::keywords(scope.parse().unwrap(), text)
}

async fn ids(db: &Db, search: Search) -> Vec<String> {
    hits(db, search).await.into_iter().map(|hit| hit.item.id).collect()
}

fn split(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_lowercase).collect()
}

/// Each item of a scope that has words, with those words.
struct Reference(Vec<(Item, Vec<String>)>);

impl Reference {
    async fn read(db: &Db, scope: &str) -> Self {
        let items: Vec<Item> =
            db.scan(Query::scope(scope.parse().unwrap())).try_collect().await.unwrap();
        let with_words = |item: Item| {
            let words = split(item.json::<Value>().unwrap()["text"].as_str()?);
            (!words.is_empty()).then_some((item, words))
        };
        Self(items.into_iter().filter_map(with_words).collect())
    }

    /// The items that have any word of `text`, with their BM25 scores, best first.
    fn rank(&self, text: &str) -> Vec<(&Item, f64)> {
        let count = self.0.len() as f64;
        let average = self.0.iter().map(|(_, words)| words.len()).sum::<usize>() as f64 / count;
        let mut scored = Vec::from_iter(self.0.iter().map(|(item, _)| (item, 0.0f64)));
        for word in split(text) {
            let frequency = |words: &[String]| words.iter().filter(|it| **it == word).count();
            let frequencies = Vec::from_iter(self.0.iter().map(|(_, words)| frequency(words)));
            let having = frequencies.iter().filter(|it| **it > 0).count() as f64;
            let idf = (1.0 + (count - having + 0.5) / (having + 0.5)).ln();
            for ((scored, f), (_, words)) in scored.iter_mut().zip(frequencies).zip(&self.0) {
                let norm = 1.2 * (0.25 + 0.75 * words.len() as f64 / average);
                scored.1 += idf * f as f64 * 2.2 / (f as f64 + norm);
            }
        }
        scored.retain(|(_, score)| *score > 0.0);
        scored.sort_by(|a, b| b.1.total_cmp(&a.1));
        scored
    }

    async fn assert_agrees(&self, db: &Db, search: Search) {
        let text = search.text.clone().unwrap();
        let mut expected = self.rank(&text);
        expected
            .retain(|(item, _)| search.filter.as_ref().is_none_or(|it| it.matches(&item.value)));
        let found = hits(db, search).await;
        assert_eq!(found.len(), expected.len().min(10), "{text}");
        for (hit, (_, at_this_rank)) in found.iter().zip(&expected) {
            let (_, own) = expected.iter().find(|it| *it.0 == hit.item).expect("a hit is no match");
            let is_close = |score: &f64| (f64::from(hit.score.unwrap()) / score - 1.0).abs() < 1e-5;
            assert!(is_close(own) && is_close(at_this_rank), "{text}: {hit:?}, and not {own}");
        }
    }
}

async fn assert_like_bm25(db: &Db, scope: &str) {
    let reference = Reference::read(db, scope).await;
    for seed in 0..4 {
        let mut search = words(scope, &sentence(9_000_000 + seed));
        search.filter = (seed == 3).then(|| "n > 40 and n < 400".parse().unwrap());
        reference.assert_agrees(db, search).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn real_questions_rank_as_in_an_independent_bm25_and_match_as_in_fts5() {
    let Some(path) = real_file("banking77-train.csv") else { return };
    let mut rows = csv::Reader::from_path(path).unwrap();
    let texts = Vec::from_iter(rows.records().map(|row| row.unwrap()[0].to_owned()));
    let cluster = indexed(0).await;
    let db = &cluster.admin;
    load(db, (0..).zip(&texts).map(|(number, text)| note(number, text))).await;
    assert_eq!(built(db).await.items, texts.len() as u64);
    let reference = Reference::read(db, NS).await;
    for text in texts.iter().step_by(400) {
        reference.assert_agrees(db, words(NS, &split(text).join(" "))).await;
    }

    let sqlite = rusqlite::Connection::open_in_memory().unwrap();
    sqlite.execute_batch("CREATE VIRTUAL TABLE t USING fts5(id UNINDEXED, text); BEGIN").unwrap();
    for (number, text) in (0..).zip(&texts) {
        sqlite.execute("INSERT INTO t VALUES (?, ?)", (id_of(number), text)).unwrap();
    }
    sqlite.execute_batch("COMMIT").unwrap();
    // FTS5 weighs a clause's rarity differently, so the scores of one clause differ by one factor.
    for text in ["pin", "exchang*", "tr*", r#""top up""#, r#""my card has""#] {
        let theirs: HashMap<String, f64> = {
            let mut select = sqlite.prepare("SELECT id, -rank FROM t WHERE t MATCH ?").unwrap();
            let rows = select.query_map([text], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
            rows.map(Result::unwrap).collect()
        };
        let ours = hits(db, words(NS, text).k(10_000).keys_only()).await;
        assert_eq!(ours.len(), theirs.len(), "{text}");
        let factor = |hit: &Hit| f64::from(hit.score.unwrap()) / theirs[&hit.item.id];
        assert!(
            ours.iter().all(|hit| (factor(hit) / factor(&ours[0]) - 1.0).abs() < 1e-4),
            "{text}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn scores_are_right_before_the_build_and_after_rewrites_merges_and_a_kill() {
    let mut cluster = indexed(2_000).await;
    assert_like_bm25(&cluster.admin, NS).await;
    for round in 1..=5 {
        write_notes(&cluster.admin, round * 700..round * 700 + 1_100, round).await;
        let deletes = (0..50).map(|number| Delete::new(NS, id_of(round * 100 + number)));
        cluster.admin.write(Write::from_iter(deletes)).await.unwrap();
        assert_like_bm25(&cluster.admin, "things/shop1/").await;
        built(&cluster.admin).await;
    }
    cluster.core.kill();
    cluster.core.start();
    assert_like_bm25(&cluster.admin, NS).await;
    assert_eq!(built(&cluster.admin).await.items, 4_600 - 250);
    assert_like_bm25(&cluster.admin, NS).await;

    cluster.admin.drop_index(NS, "words").await.unwrap();
    let refusal = cluster.admin.search(words(NS, "w1")).await.unwrap_err();
    assert!(refusal.kind() == ErrorKind::NotFound && refusal.message().contains("index of text"));
    eventually("its files go", async || index_files(&cluster.core.dir).is_empty().then_some(()))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_a_delete_and_an_expiry_each_show_in_the_very_next_search() {
    let cluster = indexed(600).await;
    let db = &cluster.admin;
    built(db).await;
    db.write(note(1, "walrus")).await.unwrap();
    assert_eq!(ids(db, words(NS, "walrus")).await, [id_of(1)]);
    db.write(note(1, "carpenter")).await.unwrap();
    assert!(ids(db, words(NS, "walrus")).await.is_empty());
    db.write(DeleteRange::record(NS, id_of(1))).await.unwrap();
    assert!(ids(db, words(NS, "carpenter")).await.is_empty());

    // This value is stored in chunks.
    db.write(note(2, &format!("{} oyster", "-".repeat(1_200_000)))).await.unwrap();
    assert!(hits(db, words(NS, "oyster")).await[0].item.value.len() > 1_200_000);

    db.write(note(3, "mayfly").ttl(Duration::from_secs(2))).await.unwrap();
    assert_eq!(ids(db, words(NS, "mayfly")).await, [id_of(3)]);
    eventually("it expires", async || {
        db.get(NS, &id_of(3), "").await.unwrap().is_none().then_some(())
    })
    .await;
    assert!(ids(db, words(NS, "mayfly")).await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn expired_items_change_no_score_while_they_wait_in_a_segment_to_be_swept() {
    let mut cluster = indexed(300).await;
    let db = cluster.embedded("edge", Grant::everything()).await;
    let brief = |number| note(number, &sentence(number)).ttl(Duration::from_secs(2));
    load(&cluster.admin, (300..700).map(brief)).await;
    db.sync().await.unwrap();
    // Only a core sweeps.
    cluster.core.kill();
    built(&db).await;
    eventually("they expire", async || {
        db.get(NS, &id_of(699), "").await.unwrap().is_none().then_some(())
    })
    .await;
    assert_like_bm25(&db, NS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_outside_a_grant_changes_a_hit_or_a_score() {
    let cluster = indexed(900).await;
    let client = cluster.client("client", grant("things/shop0/", ""), None).await;
    built(&client).await;
    let search = words(NS, r#"w3 w20 w1* "w1" secret"#).k(300);
    let before = hits(&client, search.clone()).await;
    assert!(before.len() > 10 && before.iter().all(|hit| hit.item.id.starts_with("shop0/")));

    let others = (0..1_500).map(|number| note(3 * number + 1, "secret w3 w3 w1 w100"));
    load(&cluster.admin, others).await;
    assert_eq!(hits(&client, search.clone()).await, before);
    built(&cluster.admin).await;
    assert_eq!(hits(&client, search).await, before);
    let reference = Reference::read(&cluster.admin, "things/shop0/").await;
    reference.assert_agrees(&client, words(NS, "w3 w20 secret")).await;
    let denial = client.search(words("things/shop1/", "secret")).await.unwrap_err();
    assert_eq!(denial.kind(), ErrorKind::Denied);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_offline_edge_ranks_its_pending_writes_and_never_guesses_at_what_it_lacks() {
    let mut cluster = indexed(1_500).await;
    let (ours, options) =
        ("things/shop0/", cluster.edge_options("edge", Grant::everything()).await);
    let db = Db::open(options.follow(scopes(ours))).await.unwrap().with_timeout(WAIT_LIMIT);
    db.sync().await.unwrap();
    assert_eq!(built(&db).await.items, 500);
    for scope in [ours, NS] {
        let search = words(scope, "w2 w9*");
        assert_eq!(hits(&db, search.clone()).await, hits(&cluster.admin, search).await);
    }

    cluster.core.stop();
    db.write(note(0, "walrus w1")).await.unwrap();
    db.write(note(9_000, "w2 w2 w2")).await.unwrap();
    db.write(Delete::new(NS, id_of(3))).await.unwrap();
    db.write(DeleteRange::record(NS, id_of(6))).await.unwrap();
    let found = db.local().unwrap().search(&words(ours, "walrus")).unwrap().hits.remove(0);
    assert!(found.len() == 1 && found[0].item.pending && found[0].item.id == id_of(0));
    assert_like_bm25(&db, ours).await;
    // The searches so far have analysed the write that this one replaces.
    db.write(note(9_000, "oyster w2")).await.unwrap();
    assert_eq!(ids(&db, words(ours, "oyster")).await, [id_of(9_000)]);
    let found = hits(&db, words(ours, "walrus")).await;
    assert_eq!(db.search(words(NS, "w1")).await.unwrap_err().kind(), ErrorKind::Unavailable);

    cluster.core.start();
    db.sync().await.unwrap();
    let committed = hits(&db, words(ours, "walrus")).await.remove(0);
    assert!(!committed.item.pending && committed.score == found[0].score);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_file_of_a_text_index_is_named_and_made_again() {
    let mut cluster = indexed(1_000).await;
    for ending in ["postings", "points"] {
        built(&cluster.admin).await;
        cluster.core.stop();
        let mut files = index_files(&cluster.core.dir).into_iter();
        let path = files.find(|path| path.extension().is_some_and(|it| it == ending)).unwrap();
        let mut bytes = std::fs::read(&path).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        cluster.core.start();
        assert_like_bm25(&cluster.admin, NS).await;
        assert_eq!(built(&cluster.admin).await.built, 1_000);
        assert_like_bm25(&cluster.admin, NS).await;
        assert!(cluster.core.log().contains(&format!("{}: its checksum is wrong", path.display())));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hybrid_search_sums_reciprocal_ranks_under_one_filter() {
    let cluster = indexed(0).await;
    let db = &cluster.admin;
    load(db, (0..900).map(|number| note(number, &sentence(number)).vector(&vector(number)))).await;
    create_index(&cluster, "near", Metric::L2).await;
    db.create_field_index(NS, "n", "n".parse().unwrap()).await.unwrap();
    built(db).await;
    let (text, filter) = ("w2 w17", || "n < 400".parse().unwrap());

    let mut expected = HashMap::<String, f64>::new();
    for search in [words(NS, text), near(NS, 5).exact()] {
        for (rank, id) in (1u32..).zip(ids(db, search.filter(filter()).k(100)).await) {
            *expected.entry(id).or_default() += 1.0 / f64::from(60 + rank);
        }
    }
    let mut expected = Vec::from_iter(expected.into_iter().map(|(id, score)| (id, score as f32)));
    expected.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let hybrid = Search::hybrid(NS.parse().unwrap(), text, &vector(5)).filter(filter()).exact();
    let found = db.search(hybrid.clone().k(60)).await.unwrap();
    let scored = found.hits[0].iter().map(|hit| (hit.item.id.clone(), hit.score.unwrap()));
    assert_eq!(Vec::from_iter(scored), expected[..60]);
    assert_eq!(found.field_index.as_deref(), Some("n"));
    let nearest = found.hits[0].iter().find(|hit| hit.item.id == id_of(5)).unwrap();
    assert_eq!(nearest.measured_distance(), Some(0.0));

    create_index(&cluster, "other", Metric::Dot).await;
    assert!(db.search(hybrid.clone()).await.unwrap_err().message().contains("near, other"));
    for names in ["near", "words,near"] {
        assert_eq!(hits(db, hybrid.clone().index(names)).await, found.hits[0][..10]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_indexes_several_fields_and_takes_any_text() {
    let cluster = cluster(0).await;
    let cli = cluster.core.cli();
    for (id, value) in [
        ("shoes", r#"{"title":"Running shoes","tags":["sport"],"price":80}"#),
        ("cafe", r#"{"title":"Café crème","tags":["東京都"],"price":4}"#),
        ("socks", r#"{"title":"Socks for long runs in old shoes","price":9}"#),
    ] {
        cli.ok(&["put", NS, id, value]);
    }
    let create =
        |ns, flags: &[&str]| cli.run(&[&["index", "create", ns, "words"][..], flags].concat());
    cli.run(&["search", NS, "--text", "run"]).fails(3, "index create");
    create(NS, &["--text", "title", "--language", "elvish"]).fails(2, "english");
    create(NS, &["--text", "title", "--dim", "2"]).fails(2, "--dim");
    cluster.admin.create_namespace(NewNamespace::new("raw").format(Format::Bytes)).await.unwrap();
    create("raw", &["--text", "title"]).fails(2, "holds bytes");
    create(NS, &["--text", "title,tags", "--language", "english"]).ok();
    let status = cli.json(&["index", "wait", NS]).remove(0);
    assert_eq!((&status["text"], &status["items"]), (&json!(["title", "tags"]), &json!(3)));

    for (text, expected) in [
        ("run", &["shoes", "socks"][..]),
        ("runni*", &["shoes"]),
        (r#""old shoe""#, &["socks"]),
        ("CAFE", &["cafe"]),
        ("東京", &["cafe"]),
        ("-sport AND (\"", &["shoes"]),
        ("", &[]),
    ] {
        let found = cli.json(&["search", NS, "--text", text]);
        assert_eq!(Vec::from_iter(found.iter().map(|hit| hit["id"].as_str().unwrap())), expected);
        assert!(found.iter().all(|hit| hit["score"].is_f64() && hit.get("distance").is_none()));
    }
    let cheap = cli.ok(&["search", NS, "--text", "run", "--where", "price < 10"]);
    assert!(cheap.starts_with("SCORE") && cheap.contains("socks") && cheap.lines().count() == 2);
    cli.run(&["search", NS, "--text", "run", "--where", "prise < 10"]).fails(2, "`price`");
    cli.run(&["search", NS, "--text", "run", "--vector", "[[1],[2]]"]).fails(2, "one vector");
}
