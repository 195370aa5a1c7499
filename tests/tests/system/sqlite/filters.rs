//! Random filters, with parameters, against the same conditions in SQL.
//!
//! SQL coerces types and has a third truth value, so each test is written with a check of the type,
//! and is never null.

use foreshore::{Db, Filter};
use rand::Rng;
use serde_json::{Map, Value, json};

use super::twins::{NS, Twins, WORDS, all};

const FIELDS: &[&str] = &["shop", "name", "qty", "price", "open", "mixed", "size.w", "gone"];
const TEXTS: &[&str] = &["shop", "name", "mixed"];
const ORDERS: &[&str] = &["<", "<=", ">", ">="];

/// An SQL expression for a value, and one for its type as a filter sees it.
struct Typed {
    value: String,
    kind: String,
}

impl Typed {
    fn at(json: &str, path: &str) -> Self {
        let kind = format!(
            "CASE coalesce(json_type({json}, '${path}'), 'null') WHEN 'integer' THEN 'real' \
             WHEN 'false' THEN 'true' ELSE coalesce(json_type({json}, '${path}'), 'null') END"
        );
        Self { value: format!("({json} ->> '${path}')"), kind }
    }

    fn field(name: &str) -> Self {
        Self::at("items.value", &format!(".{name}"))
    }

    fn literal(value: &Value) -> Self {
        Self::at(&format!("'{}'", value.to_string().replace('\'', "''")), "")
    }

    /// SQLite lowers only ASCII, and the words have no other capitals.
    fn lowered(self) -> Self {
        let Self { value, kind } = self;
        Self { value: format!("iif({kind} = 'text', lower({value}), {value})"), kind }
    }

    fn compared(&self, operator: &str, other: &Self) -> String {
        let operator = if operator == "=" { "IS" } else { operator };
        let (ours, theirs) = (&self.value, &other.value);
        format!("({} = {} AND coalesce({ours} {operator} {theirs}, 0))", self.kind, other.kind)
    }
}

struct Generator<'a> {
    twins: &'a mut Twins,
    params: Map<String, Value>,
}

impl Generator<'_> {
    /// A filter, and the same in SQL.
    fn expression(&mut self, depth: usize) -> (String, String) {
        if depth == 0 || self.twins.rng.random_bool(0.3) {
            return self.test();
        }
        let (filter, sql) = self.expression(depth - 1);
        let operator = self.twins.pick(&["and", "or", "not"]);
        if operator == "not" {
            return (format!("not ({filter})"), format!("(NOT {sql})"));
        }
        let (other, other_sql) = self.expression(depth - 1);
        (format!("({filter} {operator} {other})"), format!("({sql} {operator} {other_sql})"))
    }

    fn param(&mut self, value: Value) -> String {
        let name = format!("p{}", self.params.len());
        self.params.insert(name.clone(), value);
        format!(":{name}")
    }

    fn test(&mut self) -> (String, String) {
        let (name, order) = (self.twins.pick(FIELDS), self.twins.pick(ORDERS));
        let operator = self.twins.pick(&["=", order]);
        let (text, word) = (self.twins.pick(TEXTS), json!(self.twins.pick(WORDS)));
        let suffix = self.twins.pick(&["", " ignoring case"]);
        let cased = |it: Typed| if suffix.is_empty() { it } else { it.lowered() };
        let (field, literal) = (cased(Typed::field(name)), cased(Typed::literal(&word)));
        match self.twins.rng.random_range(0..9) {
            0 => {
                // `a <= null` holds of null, which SQL has no way to say.
                let value = self.twins.scalar();
                let operator = if value.is_null() { "=" } else { operator };
                let sql = field.compared(operator, &cased(Typed::literal(&value)));
                (format!("{name} {operator} {}{suffix}", self.param(value)), sql)
            }
            1 => {
                let len = self.twins.rng.random_range(0..14);
                let values = Vec::from_iter((0..len).map(|_| self.twins.scalar()));
                let each = values.iter().map(|it| field.compared("=", &cased(Typed::literal(it))));
                let sql = each.fold("0".to_owned(), |sql, next| format!("{sql} OR {next}"));
                (format!("{name} in {}{suffix}", self.param(values.into())), format!("({sql})"))
            }
            form @ (2 | 3) => {
                let (test, place) =
                    if form == 2 { ("starts with", "=") } else { ("contains", ">=") };
                let Typed { value, kind } = cased(Typed::field(text));
                let sql =
                    format!("({kind} = 'text' AND instr({value}, {}) {place} 1)", literal.value);
                (format!("{text} {test} {}{suffix}", self.param(word)), sql)
            }
            4 => {
                let tag = cased(Typed { value: "tag.value".into(), kind: "tag.type".into() });
                let sql = format!(
                    "EXISTS (SELECT 1 FROM json_each(items.value, '$.tags') tag WHERE {})",
                    tag.compared("=", &literal)
                );
                (format!("tags contains {}{suffix}", self.param(word)), sql)
            }
            5 => (format!("{name} exists"), format!("(json_type(value, '$.{name}') IS NOT NULL)")),
            6 => {
                let other = self.twins.pick(FIELDS);
                let sql = field.compared(operator, &cased(Typed::field(other)));
                (format!("{name} {operator} $.{other}{suffix}"), sql)
            }
            7 => {
                let sql = format!(
                    "EXISTS (SELECT 1 FROM json_each(items.value, '$.lines') line \
                     WHERE (line.value ->> 'sent') {order} (line.value ->> 'qty'))"
                );
                (format!("lines.sent {order} lines.qty"), sql)
            }
            _ => self.distance(order),
        }
    }

    /// The bundled SQLite has no trigonometry. The ids are worked out here, by another formula than
    /// the product's: from the straight line between the two points.
    fn distance(&mut self, order: &str) -> (String, String) {
        let rng = &mut self.twins.rng;
        let (lat, lon) = (rng.random_range(-90.0..90.0_f64), rng.random_range(-180.0..180.0_f64));
        let metres = rng.random_range(0.0..1.2e7_f64);
        let in_space = |lat: f64, lon: f64| {
            let (lat, lon) = (lat.to_radians(), lon.to_radians());
            [lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()]
        };
        let id_if_matching = |row: &Vec<Value>| {
            let (a, b) = (in_space(row[1].as_f64()?, row[2].as_f64()?), in_space(lat, lon));
            let chord = (a[0] - b[0]).hypot(a[1] - b[1]).hypot(a[2] - b[2]);
            let is_nearer = 2.0 * 6_371_008.8 * (chord / 2.0).asin() < metres;
            (is_nearer == order.starts_with('<')).then(|| format!("'{}'", row[0].as_str().unwrap()))
        };
        let rows = self.twins.rows("SELECT id, value ->> 'lat', value ->> 'lon' FROM items");
        let ids = Vec::from_iter(rows.iter().filter_map(id_if_matching)).join(",");
        let [lat, lon, metres] = [lat, lon, metres].map(|it| self.param(json!(it)));
        (format!("distance(lat, lon, {lat}, {lon}) {order} {metres}"), format!("(id IN ({ids}))"))
    }
}

async fn check(twins: &mut Twins, db: &Db) {
    let mut with_matches = 0;
    for _ in 0..100 {
        let mut generator = Generator { twins: &mut *twins, params: Map::new() };
        let (source, sql) = generator.expression(2);
        let filter = Filter::with_params(&source, &generator.params).unwrap();
        let sql = format!("SELECT id FROM items WHERE {sql} ORDER BY id");
        with_matches +=
            usize::from(twins.assert_same_ids(db, all().filter(filter), &sql).await > 0);
    }
    assert!(with_matches > 40, "only {with_matches} filters matched anything");
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_find_what_sqlite_finds_with_indexes_and_pending_writes() {
    let mut twins = Twins::start().await;
    let (core, edge) = (twins.cluster.admin.clone(), twins.edge.clone());
    check(&mut twins, &core).await;

    for field in ["name", "mixed", "price", "tags", "lat"] {
        core.create_field_index(NS, field, field.parse().unwrap()).await.unwrap();
    }
    core.wait_for_indexes(NS, None, |_| {}).await.unwrap();
    for (filter, index) in
        [("name starts with 'tea'", "name"), ("distance(lat, lon, 0, 0) < 1e6", "lat")]
    {
        let page = core.page(all().filter(filter.parse().unwrap())).await.unwrap();
        assert_eq!(page.index.as_deref(), Some(index), "{filter}");
    }
    check(&mut twins, &core).await;

    edge.sync().await.unwrap();
    twins.cluster.core.kill();
    twins.change(60).await;
    check(&mut twins, &edge).await;
}
