//! The `.npy` or `.fvecs` file of an import's `--vectors`, beside a table of three rows.

use foreshore_files::Options;
use foreshore_model::{Format, Op};
use tempfile::NamedTempFile;

use crate::Parser;
use crate::import_rows::import;

pub const IMPORT_VECTORS: Parser = Parser { seeds, check };

const TABLE: &[u8] = b"id\na\nb\nc\n";

fn seeds() -> Vec<Vec<u8>> {
    let numbers = || (0..24u8).map(|number| f32::from(number) - 7.5);
    let singles = Vec::from_iter(numbers().flat_map(f32::to_le_bytes));
    let doubles = Vec::from_iter(numbers().map(f64::from).flat_map(f64::to_be_bytes));
    vec![
        npy("<f4", "False", 8, &singles),
        npy(">f8", "True", 8, &doubles),
        npy("<f2", "False", 16, &singles),
        npy("|i1", "True", 32, &singles),
        fvecs(singles.chunks(32)),
    ]
}

fn npy(kind: &str, by_column: &str, dim: usize, data: &[u8]) -> Vec<u8> {
    let header =
        format!("{{'descr': '{kind}', 'fortran_order': {by_column}, 'shape': (3, {dim}), }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn fvecs<'a>(vectors: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    vectors.flat_map(|it| [&(it.len() as u32 / 4).to_le_bytes(), it].concat()).collect()
}

fn check(file: &[u8]) -> bool {
    let vectors = read(file);
    let components: usize = vectors.iter().map(|packed| packed.len() / 4).sum();
    assert!(components <= file.len(), "there are more components than bytes");
    assert!(vectors.windows(2).all(|pair| pair[0].len() == pair[1].len()));
    if vectors.len() == 3 {
        assert_eq!(read(&fvecs(vectors.iter().map(Vec::as_slice))), vectors);
    }
    !vectors.is_empty()
}

/// The packed vectors of the good rows.
fn read(file: &[u8]) -> Vec<Vec<u8>> {
    let saved = NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    let options =
        Options { id: vec!["id".into()], vectors: Some(saved.path().into()), ..Options::default() };
    let vector = |op| match op {
        Op::Put(put) => put.vector.expect("every row takes a vector").packed().to_vec(),
        other => panic!("{other:?} is no put"),
    };
    import(TABLE, &options, Format::Json).into_iter().map(vector).collect()
}
