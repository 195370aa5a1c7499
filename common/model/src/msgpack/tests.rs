use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize, Serializer};

use super::{MAX_DEPTH, from_slice, to_vec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Pair(u8, char);

/// Every shape in serde's data model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Named,
    Units((), Unit, Pair),
    Integers(u64, i64),
    Floats(f32, f64),
    Text(String),
    Binary(Bytes),
    Time(Duration),
    List(Vec<Shape>),
    UncountedList(#[serde(serialize_with = "uncounted")] Vec<Shape>),
    Map(BTreeMap<String, Shape>),
    Fields { flag: bool, a_field_whose_name_is_too_long_for_a_fixstr: Option<Box<Shape>> },
}

fn uncounted<S: Serializer>(shapes: &[Shape], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(shapes.iter().filter(|_| true))
}

/// Both sides of every boundary between two forms of a number.
fn near_a_power_of_two(bits: u32) -> impl Strategy<Value = u64> {
    (0..bits, 0..3u64).prop_map(|(bit, offset)| (1 << bit) + offset - 1)
}

fn shapes() -> impl Strategy<Value = Shape> {
    let (number, len) = (|| near_a_power_of_two(64), || near_a_power_of_two(17));
    let leaf = prop_oneof![
        Just(Shape::Named),
        any::<(u8, char)>().prop_map(|(a, b)| Shape::Units((), Unit, Pair(a, b))),
        (number(), number()).prop_map(|(a, b)| Shape::Integers(a, (b as i64).wrapping_neg())),
        (-1e9..1e9f32, -1e99..1e99).prop_map(|(a, b)| Shape::Floats(a, b)),
        len().prop_map(|len| Shape::Text("x".repeat(len as usize))),
        len().prop_map(|len| Shape::Binary(vec![0xff; len as usize].into())),
        number().prop_map(|nanos| Shape::Time(Duration::from_nanos(nanos))),
    ];
    leaf.prop_recursive(3, 40, 20, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..20).prop_map(Shape::List),
            vec(inner.clone(), 0..20).prop_map(Shape::UncountedList),
            btree_map(".{0,3}", inner.clone(), 0..20).prop_map(Shape::Map),
            any::<bool>().prop_flat_map(move |flag| {
                proptest::option::of(inner.clone()).prop_map(move |shape| Shape::Fields {
                    flag,
                    a_field_whose_name_is_too_long_for_a_fixstr: shape.map(Box::new),
                })
            }),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn values_have_the_bytes_that_rmp_serde_gives_them(shape in shapes(), cut: prop::sample::Index) {
        let bytes = to_vec(&shape).unwrap();
        prop_assert!(bytes == rmp_serde::to_vec_named(&shape).unwrap());
        prop_assert!(from_slice::<Shape>(&bytes).unwrap() == shape);
        prop_assert!(from_slice::<IgnoredAny>(&bytes).is_ok());
        let start = &bytes[..cut.index(bytes.len())];
        prop_assert_eq!(refusal::<Shape>(start), "it ends inside a value");
        prop_assert_eq!(refusal::<IgnoredAny>(start), "it ends inside a value");
    }
}

#[track_caller]
fn refusal<T: DeserializeOwned>(bytes: &[u8]) -> String {
    from_slice::<T>(bytes).err().expect("it is refused").to_string()
}

#[test]
fn longer_forms_than_needed_are_read() {
    let integers =
        b"\xdf\0\0\0\x01\xdb\0\0\0\x08Integers\xdd\0\0\0\x02\xd3\0\0\0\0\0\0\0\x07\xcd\0\x08";
    assert_eq!(from_slice::<Shape>(integers).unwrap(), Shape::Integers(7, 8));
    assert_eq!(from_slice::<Shape>(b"\x81\xa5Named\xc0").unwrap(), Shape::Named);
    assert_eq!(from_slice::<f32>(b"\x02").unwrap(), 2.0);
}

#[test]
fn an_unknown_field_of_any_type_is_skipped() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Known {
        b: u8,
    }
    for value in [&b"\xd6\xff1234"[..], b"\xc7\x02\x0112", b"\x81\x01\x92\xc0\xa1\xff"] {
        let bytes = [b"\x82\xa1a", value, b"\xa1b\x07"].concat();
        assert_eq!(from_slice::<Known>(&bytes).unwrap(), Known { b: 7 });
    }
}

#[test]
fn a_value_of_the_wrong_form_is_refused_with_its_cause() {
    for (bytes, cause) in [
        (&b"\xa4Text"[..], "needs content"),
        (b"\xa3Odd", "unknown variant `Odd`"),
        (b"\x07", "integer `7`, expected the name"),
        (b"\x82\xa5Named\xc0\xa5Named\xc0", "a map of one entry"),
        (b"\x81\xa5Named\x01", "expected unit"),
        (b"\x81\xa4Text\xa1\xff", "expected a string"),
        (b"\x81\xa8Integers\x93\x01\x02\x03", "fewer elements"),
        (b"\x81\xa8Integers\x92\xff\x02", "expected u64"),
        (b"\x81\xa6Fields\x92\xc2\xc0", "sequence, expected struct variant"),
        (b"\x81\xa4List\xdd\xff\xff\xff\xff", "ends inside"),
    ] {
        let refusal = refusal::<Shape>(bytes);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn depth_is_limited_and_breadth_is_not() {
    // Each level is an enum and a list.
    let nested = |levels| (0..levels).fold(Shape::Named, |inner, _| Shape::List(vec![inner]));
    let wide = Shape::List(vec![nested(MAX_DEPTH / 2 - 1); 3]);
    assert_eq!(from_slice::<Shape>(&to_vec(&wide).unwrap()).unwrap(), wide);
    let deep = to_vec(&nested(MAX_DEPTH / 2 + 1)).unwrap();
    assert!(refusal::<Shape>(&deep).contains("nesting depth"));
    assert!(refusal::<IgnoredAny>(&deep).contains("nesting depth"));
}
