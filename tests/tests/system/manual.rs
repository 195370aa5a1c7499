//! The pages that rest their claims on tests.

use std::fs;
use std::path::{Path, PathBuf};

/// Every Rust file under `dir`, but for what a build has made.
fn sources(dir: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if entry.file_type().unwrap().is_dir() {
            if !name.starts_with('.') && !["target", "node_modules"].contains(&&*name) {
                found.extend(sources(&path));
            }
        } else if name.ends_with(".rs") {
            found.push((path.clone(), fs::read_to_string(path).unwrap()));
        }
    }
    found
}

/// What stands in backticks as `module::test_name` or `test_name`, with at least four words.
fn named_tests(page: &str) -> Vec<&str> {
    let is_path =
        |text: &&str| text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_' | ':'));
    let is_sentence = |text: &&str| text.rsplit("::").next().unwrap().matches('_').count() >= 3;
    page.split('`').filter(is_path).filter(is_sentence).collect()
}

fn has_test(file: &Path, source: &str, test: &str) -> bool {
    let mut modules: Vec<_> = test.split("::").collect();
    let head = format!("fn {}(", modules.pop().unwrap());
    let is_a_test = source.split_once(&head).is_some_and(|(before, _)| {
        let attributes = before.rsplit("\n\n").next().unwrap();
        attributes.contains("#[test]") || attributes.contains("#[tokio::test")
    });
    let is_around = |module: &&str| {
        file.with_extension("").iter().any(|part| part == *module)
            || source.contains(&format!("mod {module} {{"))
    };
    is_a_test && modules.iter().all(is_around)
}

#[test]
fn every_test_that_the_manual_names_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let sources = sources(root);
    for name in ["reference/failures.md", "guarantees.md"] {
        let page = fs::read_to_string(root.join("docs").join(name)).unwrap();
        let mut tests = named_tests(&page);
        assert!(!tests.is_empty(), "{name} names no test");
        tests.retain(|test| !sources.iter().any(|(file, source)| has_test(file, source, test)));
        assert!(tests.is_empty(), "{name} names tests that do not exist: {tests:?}");
    }
}
