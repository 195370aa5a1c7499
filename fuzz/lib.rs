//! Turns checks of `tests/parsers` into a libFuzzer target.

use std::path::PathBuf;
use std::{env, fs};

use foreshore_parsers::Parser;

/// Writes the parsers' seeds into the folder `FORESHORE_FUZZ_CORPUS`, if that is set.
pub fn seed_corpus(parsers: &[Parser]) {
    let Some(corpus) = env::var_os("FORESHORE_FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (number, seed) in parsers.iter().flat_map(|parser| (parser.seeds)()).enumerate() {
        let path = corpus.join(format!("seed-{number}"));
        fs::write(&path, seed).unwrap_or_else(|cause| panic!("{}: {cause}", path.display()));
    }
}

/// Every input goes to each of the parsers.
#[macro_export]
macro_rules! fuzz {
    ($($parser:ident),+) => {
        const PARSERS: &[foreshore_parsers::Parser] = &[$(foreshore_parsers::$parser),+];

        libfuzzer_sys::fuzz_target!(init: $crate::seed_corpus(PARSERS), |input: &[u8]| {
            for parser in PARSERS {
                (parser.check)(input);
            }
        });
    };
}
