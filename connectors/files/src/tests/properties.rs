//! Properties that hold for any input.

use proptest::prelude::*;

use super::*;

proptest! {
    #![proptest_config(foreshore_state::conformance::seeded(256))]

    #[test]
    fn what_a_csv_library_writes_is_read_back(
        cells in prop::collection::vec(prop::array::uniform2("[a,;\t\"\r\n é{#]{0,6}"), 1..6),
        delimiter in prop::sample::select(&b",;\t"[..]),
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        writer.write_record(["a", "b", "id"]).unwrap();
        cells.iter().for_each(|[a, b]| writer.write_record([a, b, "1"]).unwrap());
        let expected = cells.iter().map(|[a, b]| serde_json::json!({"a": a, "b": b, "id": "1"}).to_string());
        prop_assert_eq!(values(writer.into_inner().unwrap(), "--id id --quotes --allow-repeats"), expected.collect::<Vec<_>>());
    }

    #[test]
    fn any_text_is_read_to_its_end_with_lines_in_order(
        start in prop::sample::select(&["id,at,n\n", "{\"id\":1,\"at\":1}\n", "[{\"id\":1,\"at\":1},"][..]),
        rest in "[\\[\\]{}\",:\r\n 01/.é\\\\#T+-]{0,60}",
    ) {
        let file = format!("{start}{rest}");
        let flags = "--id id --timestamp at --number n --optional n";
        let checked = open(&file, flags).and_then(|reader| reader.check(true));
        prop_assert!(checked.err().is_none_or(|error| error.message().starts_with("line ")));
        let source = Source::pipe(Cursor::new(file.clone()));
        let mut rows = Rows::open(&source, &options(flags), &silent()).unwrap();
        let rows = std::iter::from_fn(|| rows.next().ok()?).take(file.len());
        let lines: Vec<_> = rows.map(|row| row.origin.line).collect();
        prop_assert!(lines.len() < file.len() && lines.is_sorted());
    }
}
