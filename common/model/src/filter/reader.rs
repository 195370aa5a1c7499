//! Reads several fields of a value in one pass.

use smallvec::SmallVec;

use super::FieldPath;
use super::field::Field;
use super::paths::Paths;

/// A list of fields, prepared once and then read from many values.
///
/// Reading allocates only for a string that has escapes, or if the paths have over 14 steps in all.
#[doc(hidden)]
pub struct FieldReader {
    paths: Paths,
    /// For each path of the tree, its positions in the list.
    positions: Vec<SmallVec<[usize; 2]>>,
}

impl FieldReader {
    pub fn new<'f>(fields: impl IntoIterator<Item = &'f FieldPath>) -> Self {
        let mut paths = Paths::new();
        let mut positions: Vec<SmallVec<[usize; 2]>> = Vec::new();
        for (position, field) in fields.into_iter().enumerate() {
            let end = paths.add(field.paths().has_root(), field.paths().steps());
            positions.resize_with(paths.len(), SmallVec::new);
            positions[end].push(position);
        }
        positions.resize_with(paths.len(), SmallVec::new);
        Self { paths, positions }
    }

    /// Calls `visit` with the position of each field in the list, and its value or `None` if it is
    /// missing. The fields come in no particular order. Returns whether a path went through a list.
    /// If none did, each field was visited exactly once. Otherwise a field is visited for each
    /// element that has it, in order, and then once with `None` if some element lacks it.
    ///
    /// The value must be valid JSON, as every stored value of a JSON namespace is.
    #[inline]
    pub fn visit<'a>(
        &self,
        json: &'a [u8],
        mut visit: impl FnMut(usize, Option<&Field<'a>>),
    ) -> bool {
        let walked = self.paths.walk(json, |path, field| {
            for &position in &self.positions[path] {
                visit(position, field);
            }
        });
        walked == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    /// Each visit, as its position and the field.
    fn visits(fields: &[&str], json: &str) -> (Vec<String>, bool) {
        let fields = Vec::from_iter(fields.iter().map(|it| it.parse::<FieldPath>().unwrap()));
        let mut seen = Vec::new();
        let crossed = FieldReader::new(&fields)
            .visit(json.as_bytes(), |position, field| seen.push((position, format!("{field:?}"))));
        seen.sort_by_key(|(position, _)| *position);
        (seen.into_iter().map(|(position, field)| format!("{position} {field}")).collect(), crossed)
    }

    #[test]
    fn each_field_is_visited_once_whatever_lies_between() {
        let json = r#"{"n":1, "x":["}\"",{"n":9}], "sh\u006fp" : "a\\", "n":-20 ,"z":null}"#;
        let expected = [
            r#"0 Some(Text("a\\"))"#,
            "1 Some(Integer(-20))",
            "2 None",
            "3 Some(Integer(-20))",
            "4 Some(Null)",
        ];
        let expected = (expected.map(String::from).to_vec(), false);
        assert_eq!(visits(&["shop", "n", "gone", "n", "z"], json), expected);
        assert_eq!(visits(&["$.shop", "n", "n.gone", "$.n", "z"], json), expected);
    }

    #[test]
    fn a_path_through_a_list_is_visited_for_each_element() {
        let (seen, crossed) = visits(&["a.n"], r#"{"a":[{"n":2},{},{"n":1}]}"#);
        assert_eq!(seen, ["0 Some(Integer(2))", "0 Some(Integer(1))", "0 None"]);
        assert!(crossed);
    }

    fn values() -> impl Strategy<Value = Value> {
        let text = || r#"[a"\\\]\[{}:, é\n]{0,20}"#;
        let scalar = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            (-1e30..1e30_f64).prop_map(Value::from),
            text().prop_map(Value::from),
        ];
        scalar.prop_recursive(3, 20, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text(), inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_reads_what_a_full_parser_reads(a in values(), b in values(), pretty: bool) {
            let whole = serde_json::json!({"a": a, "b": b});
            let json = if pretty { format!("{whole:#}") } else { whole.to_string() };
            let fields: [FieldPath; 2] = ["a", "b"].map(|it| it.parse().unwrap());
            let mut read = [None, None];
            FieldReader::new(&fields).visit(json.as_bytes(), |position, field| {
                read[position] = field.map(|field| match field {
                    Field::Null => Value::Null,
                    Field::Bool(truth) => Value::from(*truth),
                    Field::Integer(integer) => Value::from(*integer as i64),
                    Field::Decimal(float, _) => Value::from(*float),
                    Field::Text(text) => Value::from(&**text),
                    Field::List(json) | Field::Object(json) => serde_json::from_str(json).unwrap(),
                });
            });
            prop_assert_eq!(read, [Some(a), Some(b)]);
        }
    }
}
