use std::rc::Rc;

use foreshore_model::{Format, Mode, Namespace, Op};

use super::*;
use crate::{Notify, Options, Reader, Source};

fn npy(kind: &str, by_column: bool, shape: &str, data: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let order = if by_column { "True" } else { "False" };
    let header = format!("{{'descr': '{kind}', 'fortran_order': {order}, 'shape': {shape}, }}  \n");
    let len = (header.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\0", &len[..], header.as_bytes(), &Vec::from_iter(data)].concat()
}

fn fvecs(vectors: &[&[f32]]) -> Vec<u8> {
    let one = |vector: &&[f32]| {
        let components = vector.iter().flat_map(|component| component.to_le_bytes());
        Vec::from_iter((vector.len() as u32).to_le_bytes().into_iter().chain(components))
    };
    vectors.iter().flat_map(one).collect()
}

/// Each row's vector, or why it has none.
fn import(rows: &str, file: &[u8]) -> Result<Vec<Result<Vec<f32>>>> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    let options =
        Options { id: vec!["id".into()], vectors: Some(saved.path().into()), ..Options::default() };
    let namespace = Namespace::new("ns", Mode::Serial, Format::Json, 0);
    let rows = Source::pipe(io::Cursor::new(format!("id\n{rows}")));
    let mut reader = Reader::open(rows, &namespace, &options, &(Rc::new(drop) as Notify))?;
    let vector = |op| match op {
        Op::Put(put) => put.vector.unwrap().components().collect(),
        other => panic!("{other:?}"),
    };
    std::iter::from_fn(|| reader.next_op().transpose()).map(|row| Ok(row?.1.map(vector))).collect()
}

#[track_caller]
fn assert_refused(rows: &str, file: &[u8], words: &str) {
    let error = import(rows, file).unwrap_err();
    assert!(error.message().contains(words), "{error}");
}

#[test]
fn every_form_of_file_gives_the_same_vectors() {
    let (by_row, by_column) =
        ([1.0f32, -2.0, 0.0, 3.0, 100.0, -7.0], [1.0f32, 3.0, -2.0, 100.0, 0.0, -7.0]);
    let halves = [0x3c00u16, 0xc000, 0, 0x4200, 0x5640, 0xc700];
    let file = |kind, data: &[u8]| npy(kind, false, "(2, 3)", data.to_vec());
    for file in [
        file("<f4", by_row.map(f32::to_le_bytes).as_flattened()),
        file(">f4", by_row.map(f32::to_be_bytes).as_flattened()),
        file("<f8", by_row.map(|it| f64::from(it).to_le_bytes()).as_flattened()),
        file(">f8", by_row.map(|it| f64::from(it).to_be_bytes()).as_flattened()),
        file("<f2", halves.map(u16::to_le_bytes).as_flattened()),
        file(">f2", halves.map(u16::to_be_bytes).as_flattened()),
        file("|i1", &by_row.map(|it| (it as i8).cast_unsigned())),
        file("<i8", by_row.map(|it| (it as i64).to_le_bytes()).as_flattened()),
        npy("<f4", true, "(2, 3)", by_column.into_iter().flat_map(f32::to_le_bytes)),
        fvecs(&[&by_row[..3], &by_row[3..]]),
    ] {
        let expected = [&by_row[..3], &by_row[3..]].map(|vector| Ok(vector.to_vec()));
        assert_eq!(import("a\n\nb\n", &file).unwrap(), expected, "{file:?}");
    }
}

#[test]
fn the_extremes_of_small_numbers_keep_their_values() {
    let halves = [1u16, 0x7bff].into_iter().flat_map(u16::to_le_bytes);
    let extremes = vec![2f32.powi(-24), 65_504.0];
    assert_eq!(import("a", &npy("<f2", false, "(1, 2)", halves)).unwrap(), [Ok(extremes)]);
    assert_eq!(import("a", &npy("|u1", false, "(1, 1)", [255])).unwrap(), [Ok(vec![255.0])]);
}

#[test]
fn columns_are_turned_into_rows_across_blocks() {
    let (rows, dimensions) = (BLOCK_BYTES / (8 * 1_024) + 3, 1_024);
    let component = |row: usize, column: usize| (row * dimensions + column) as f64;
    let column = |column| (0..rows).flat_map(move |row| component(row, column).to_le_bytes());
    let file =
        npy("<f8", true, &format!("({rows}, {dimensions})"), (0..dimensions).flat_map(column));

    let read = import(&"a\n".repeat(rows), &file).unwrap().into_iter().flat_map(Result::unwrap);
    assert!(read.eq((0..rows * dimensions).map(|n| n as f32)));
}

#[test]
fn a_bad_row_or_vector_costs_only_itself() {
    let file = fvecs(&[&[1.0], &[2.0], &[f32::NAN], &[4.0]]);
    let [a, unnamed, nan, d] = &import("a\nb,c\nc\nd\n", &file).unwrap()[..] else { panic!() };
    assert_eq!([a, d], [&Ok(vec![1.0]), &Ok(vec![4.0])]);
    assert!(unnamed.is_err());
    let why = nan.as_ref().unwrap_err().message();
    assert!(why.starts_with("item \"c\": vector 3 of /") && why.contains("NaN"), "{why}");
}

#[test]
fn counts_that_differ_are_both_named() {
    assert_refused("a\nb\nc\n", &fvecs(&[&[1.0], &[2.0]]), "the file has 3 rows");
    assert_refused("a\n", &fvecs(&[&[1.0], &[2.0]]), "has 2 vectors");
    assert_refused("a\nsum,1\n", &fvecs(&[&[1.0]]), "Line 3 counts too");
    let many = "a\n".repeat(10_005);
    for vectors in [10_002, 10_007] {
        let file = fvecs(&vec![&[1.0][..]; vectors]);
        assert_refused(&many, &file, "the file has 10005 rows");
        assert_refused(&many, &file, &format!("has {vectors} vectors"));
    }
}

#[test]
fn a_file_that_is_not_rows_of_numbers_says_what_to_do() {
    let whole = fvecs(&[&[1.0, 2.0], &[3.0, 4.0]]);
    for (file, words) in [
        (npy("<f4", false, "(2,)", [0; 8]), "shape is (2,)"),
        (npy("<f4", false, "(2, 1, 1)", [0; 8]), "reshape"),
        (npy("|O", false, "(2,)", []), "np.stack"),
        (npy("<f4", false, "(2, 0)", []), "no components"),
        (npy("<f4", false, "(2, 20000)", []), "limit of 16384"),
        (npy("<f4", false, "(2, 2)", [0; 15]), "cut short"),
        (npy("<f4", false, "(18446744073709551615, 2)", [0; 8]), "cut short"),
        (npy("<f4", false, "(two, 2)", []), "header is damaged"),
        (whole[..whole.len() - 1].into(), "cut short"),
        (fvecs(&[&[1.0, 2.0], &[3.0], &[]]), "1 dimensions, and the first 2"),
        (b"PK\x03\x04".into(), "np.save"),
        (b"0.5,0.25\n".into(), "--vector COL"),
        (Vec::new(), "empty"),
    ] {
        assert_refused("a\nb\n", &file, words);
    }
}

#[test]
fn a_list_in_a_cell_may_be_written_by_any_usual_tool() {
    for text in ["[1.0, -0.5]", " [ 1.  -0.5\n] ", "[1.000e+00 -5.000e-01]", "(1, -.5)", "{1,-0.5}"]
    {
        assert_eq!(list(text), Some(Ok(vec![1.0, -0.5])), "{text}");
    }
    assert!(list("[1. 2. ... 9.]").unwrap().unwrap_err().contains("shortened"));
    for text in ["[1,,2]", "[[1, 2]]", "[0,5 0,25]"] {
        assert!(list(text).unwrap().is_err(), "{text}");
    }
    assert_eq!([list("1.5"), list("(1.5)")], [None, None]);
}
