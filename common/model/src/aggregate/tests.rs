use super::*;

/// Of items with these values, whose ids count from 0.
fn run(aggregate: &Aggregate, values: impl IntoIterator<Item = String>) -> Result<Aggregated> {
    aggregate.validate()?;
    let mut aggregator = Aggregator::new(aggregate)?;
    for (id, value) in values.into_iter().enumerate() {
        aggregator.add(&Item { id: id.to_string(), ..Item::default() }, value.as_bytes())?;
    }
    aggregator.finish(Position::ORIGIN, None)
}

fn parse(statistics: &str, field: Option<&str>) -> Result<Aggregate> {
    Aggregate::parse(Query::record("n", "i"), statistics, field.map(str::parse).transpose()?)
}

/// Of items whose field `a` has these values.
fn of(statistic: &str, field: &str, values: &[&str]) -> Result<String> {
    let values = values.iter().map(|value| format!(r#"{{"a": {value}}}"#));
    run(&parse(statistic, Some(field))?, values).map(|done| done.value)
}

/// Each group and its value.
fn grouped(statistics: &str, group_by: &str, values: &[&str]) -> Result<Vec<String>> {
    let aggregate = parse(statistics, None)?.group_by(group_by.parse()?);
    let done = run(&aggregate, values.iter().map(|it| (*it).to_owned()))?;
    assert_eq!((&*done.value, done.matched), ("null", values.len() as u64));
    Ok(done.groups.iter().map(|it| format!("{} {}", it.group, it.value)).collect())
}

const MIXED: &[&str] = &["10", "9.5", "null", r#""2""#, r#"[1e1, "b", true]"#, r#"{"x": 1}"#];

#[test]
fn nothing_is_rounded() {
    let most = i128::MAX.to_string();
    for (statistic, values, value) in [
        ("count", MIXED, "5"),
        ("distinct", MIXED, r#"[true,9.5,10,"2","b",{"x":1}]"#),
        (
            "distinct",
            &["1.50", "15e-1", "0", "-0.0", "1.5000000000000000001"],
            "[0,1.5,1.5000000000000000001]",
        ),
        ("max", &[r#""2026-01""#, r#""2025-12""#, r#""3""#], r#""3""#),
        ("min", &[r#""01234""#, r#""90210""#], r#""01234""#),
        ("max", &["9007199254740993", "9007199254740992.0"], "9007199254740993"),
        ("max", &["1234567890123456.77", "1234567890123456.78"], "1234567890123456.78"),
        ("sum", &["18446744073709551615", "1"], "18446744073709551616"),
        ("sum", &[&most, "1"], "170141183460469231731687303715884105728"),
        ("sum", &["0.1"; 10], "1"),
        ("sum", &["0.1", "0.2"], "0.3"),
        ("sum", &["19.99", "5", "null", "-24.98"], "0.01"),
        ("sum", &["1234567890123456.78", "0.01"], "1234567890123456.79"),
        ("sum", &["1e100", "1.5", "-1e100"], "1.5"),
        ("min", &["-1e999", "0"], "-1e999"),
        ("sum", &[], "0"),
        ("min", &["null"], "null"),
    ] {
        assert_eq!(of(statistic, "a", values), Ok(value.into()), "{statistic} {values:?}");
    }
}

#[test]
fn a_path_through_a_list_gives_every_element() {
    let values = [r#"[{"n": 2}, {"n": 1.5}, {}]"#, r#"{"n": 2}"#, "[]"];
    let all = ["count", "sum", "min", "max", "distinct"].map(|it| of(it, "a.n", &values).unwrap());
    assert_eq!(all, ["2", "5.5", "1.5", "2", "[1.5,2]"]);
}

#[test]
fn a_value_of_the_wrong_type_is_named_with_a_way_to_go_on() {
    for (statistic, field, values, named, advice) in [
        ("sum", "a", MIXED, r#"id "3" has the text "2""#, "`a is number`"),
        ("min", "a", MIXED, r#"id "3" has the text "2""#, "`a is number`"),
        ("max", "a", &[r#""n/a""#, "1"], r#"id "0" has the text "n/a""#, "`a is number`"),
        ("max", "a", &[r#""x""#, "true"], r#"id "1" has the boolean true"#, "`a is text`"),
        ("sum", "a", &["[1]"], "the list [1]", "`a is number`"),
        ("sum", "a.n", &[r#"[{"n": 1}, {"n": "2"}]"#], "sum of `a.n`", "`a.n is not text`"),
        ("max", "a", &[r#""5""#, r#""100""#], r#"the text "5""#, "the answer is 100"),
        ("max", "a", &[r#""5""#, r#""""#, r#""100""#], r#"the text "5""#, "the answer is 100"),
        ("min", "a", &[r#""5""#, r#"" ""#, r#""""#], r#"the text """#, "the answer is 5"),
        ("max", "a", &[r#""5""#, r#""NA""#, r#""100""#], r#"text "NA""#, "the answer is 100"),
        ("max", "a", &[r#""5""#, r#""NA""#], r#"the text "NA""#, "the answer is 5"),
        ("max", "a", &[r#""5 ""#, r#""100 ""#], r#"the text "5 ""#, "the answer is 100"),
        ("sum", "a", &["1", "1e-999999999"], r#"id "1""#, "1000 digits"),
        ("sum", "a", &["1e308", "1e308"], "the sum", "beyond a 64-bit float"),
    ] {
        let error = of(statistic, field, values).unwrap_err().to_string();
        assert!(error.contains(named) && error.contains(advice), "{error}");
    }
}

#[test]
fn an_average_is_of_the_values_that_are_there_and_is_rounded_once() {
    let most = i128::MAX.to_string();
    for (values, value) in [
        (&["0.1", "0.2", "null"][..], "0.15"),
        (&["1", "1", "2"], "1.3333333333333333333"),
        (&["-1", "-1", "0"], "-0.66666666666666666667"),
        (&["9007199254740993", "9007199254740994"], "9007199254740993.5"),
        (&[&*most], &*most),
        (&["1e308", "1e308"], "1e308"),
        (&["1", "-1"], "0"),
        (&["null"], "null"),
    ] {
        assert_eq!(of("avg", "a", values), Ok(value.into()), "{values:?}");
    }
    let error = of("avg", "a", MIXED).unwrap_err().to_string();
    assert!(error.contains(r#"avg of `a`: the item with id "3""#), "{error}");
}

#[test]
fn several_statistics_give_a_list() {
    assert_eq!(of("count(*), count, sum,avg", "a", &["1", "null", "2"]).unwrap(), "[3,2,3,1.5]");
    assert_eq!(of("count(*), sum", "a.n", &[r#"[{"n":1},{"n":2}]"#]).unwrap(), "[1,3]");
    assert_eq!(of("count, max", "a", &[]).unwrap(), "[0,null]");
    assert!(of("sum(b)", "a", &[]).unwrap_err().message().contains("none is of `a`"));
    assert!(parse("sum,", None).is_err() && parse(&["sum"; 33].join(","), None).is_err());
}

#[test]
fn equal_values_share_a_group_and_groups_are_in_order() {
    let keys = r#""b" 10 1.0 "1" true 9.50 1 null 1e0 "\u0062" 95e-1 -0.0 0 "B" false 100.0 1e2
        9007199254740993 9007199254740992.0 "a\nb""#;
    let mut values = Vec::from_iter(keys.split_whitespace().map(|it| format!(r#"{{"k":{it}}}"#)));
    values.push("{}".into());
    let groups = grouped("count", "k", &Vec::from_iter(values.iter().map(String::as_str)));
    let expected = r#"[null] 2|[false] 1|[true] 1|[0] 2|[1] 3|[9.5] 2|[10] 1|[100] 2|"#.to_owned()
        + r#"[9007199254740992] 1|[9007199254740993] 1|["1"] 1|["B"] 1|["a\nb"] 1|["b"] 2"#;
    assert_eq!(groups.unwrap().join("|"), expected);
    assert_eq!(grouped("count", "k", &[]), Ok(Vec::new()));
}

#[test]
fn terms_are_fields_buckets_or_parts_of_the_item() {
    let sales = [
        r#"{"a,b": "y", "at": "2026-03-02T00:00:00Z", "total": 0.1}"#,
        r#"{"a,b": "x", "at": 1772366400000, "total": 0.1}"#,
        r#"{"a,b": "x", "at": "2026-03-01", "total": 0.2}"#,
        r#"{"a,b": "x"}"#,
    ];
    assert_eq!(
        grouped("sum(total)", "'a,b', day(at, ms)", &sales).unwrap(),
        [r#"["x",null] 0"#, r#"["x","2026-03-01"] 0.3"#, r#"["y","2026-03-02"] 0.1"#]
    );
    assert_eq!(
        grouped("count", "@id, @key, year(@timestamp), day(@time)", &["1"]).unwrap(),
        [r#"["0","","1970-01-01",null] 1"#]
    );
    let error = grouped("count", "day(at)", &sales).unwrap_err().to_string();
    assert!(error.contains(r#"`day(at)`: the item with id "1""#) && error.contains("unit"));
    for wrong in ["", "a,", "days(a)", "0s(a)", "day(a, min)", "day(@time, s)", "@name", "day(a"] {
        assert!(wrong.parse::<GroupBy>().is_err(), "{wrong}");
    }
    assert!(parse("count", None).unwrap().time_zone("UTC").validate().is_err());
}

#[test]
fn an_item_is_in_the_group_of_each_element_with_the_values_that_belong_to_it() {
    let sales = [
        r#"{"total": 7, "tags": ["a", "b", "a"], "lines": [
            {"sku": "tea", "qty": 2}, {"sku": "cake", "qty": 1}, {"sku": "tea", "qty": 3}, {"qty": 9}]}"#,
        r#"{"total": 20, "tags": [], "lines": [{"sku": "tea", "qty": 10}]}"#,
    ];
    let by = |terms| grouped("count, sum(total), sum(lines.qty)", terms, &sales).unwrap();
    assert_eq!(by("lines.sku"), ["[null] [1,7,9]", r#"["cake"] [1,7,1]"#, r#"["tea"] [2,27,15]"#]);
    assert_eq!(by("tags"), ["[null] [1,20,10]", r#"["a"] [1,7,15]"#, r#"["b"] [1,7,15]"#]);
    assert_eq!(by("lines[1].sku"), ["[null] [1,20,10]", r#"["cake"] [1,7,15]"#]);
    assert_eq!((by("lines.sku, lines.qty").len(), by("lines.sku, tags").len()), (5, 7));
    let error = grouped("count", "lines", &sales).unwrap_err().to_string();
    assert!(error.contains("has the object"), "{error}");
}

#[test]
fn groups_are_bounded_in_bytes_whatever_takes_them() {
    let error_of = |statistics, terms: &str, value: &dyn Fn(usize) -> String| {
        let aggregate = parse(statistics, None).unwrap().group_by(terms.parse().unwrap());
        run(&aggregate, (0..200_000).map(value)).unwrap_err().to_string()
    };
    let long = "x".repeat(1 << 20);
    for error in [
        error_of("count", "$", &|n| n.to_string()),
        error_of("count", "$", &|n| format!(r#""{n}{long}""#)),
        error_of("max", "@id", &|_| format!(r#""{long}""#)),
    ] {
        assert!(error.contains("too many groups"), "{error}");
    }
    let list = format!("{:?}", [0; 400]);
    let error = error_of("count", "a, b", &|_| format!(r#"{{"a": {list}, "b": {list}}}"#));
    assert!(error.contains(limits::GROUPED_VALUES.what), "{error}");
}
