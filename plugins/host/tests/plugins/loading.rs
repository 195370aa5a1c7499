//! What cannot run is refused when it is compiled, not at its first call.

use std::time::Duration;

use foreshore_host::{Cache, Limits, Sandbox};
use foreshore_model::{ErrorKind, limits};
use serde_json::Value as Json;

use crate::fixture::{SANDBOX, Table, assert_blamed, built};

#[track_caller]
fn assert_refused(sandbox: &Sandbox, bytes: &[u8], cause: &str) {
    let error = sandbox.compile(bytes).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
    assert!(error.message().contains(cause), "{error}");
}

fn wat(text: &str) -> Vec<u8> {
    wat::parse_str(text).unwrap()
}

/// A plugin made without the SDK. Its one function has a one-letter `name` and returns `oops`;
/// `extra` goes into its core module.
fn handmade(name: char, extra: &str) -> Vec<u8> {
    wat(&handmade_text(name, extra))
}

fn handmade_text(name: char, extra: &str) -> String {
    format!(
        r#"(component
            (core module $module
                (memory (export "memory") 1)
                (data (i32.const 0) "\08\00\00\00\01\00\00\00" "\20\00\00\00\01\00\00\00")
                (data (i32.const 16) "\00\00\00\00" "\21\00\00\00\04\00\00\00")
                (data (i32.const 32) "{name}oops")
                (func (export "realloc") (param i32 i32 i32 i32) (result i32) i32.const 64)
                (func (export "names") (result i32) i32.const 0)
                (func (export "call") (param i32 i32 i32 i32) (result i32) i32.const 16)
                (func (export "check") (result i32) i32.const 16)
                {extra})
            (core instance $core (instantiate $module))
            (alias core export $core "memory" (core memory $memory))
            (alias core export $core "realloc" (core func $realloc))
            (func $names (result (list string))
                (canon lift (core func $core "names") (memory $memory)))
            (func $call (param "name" string) (param "argument" string)
                (result (result string (error string)))
                (canon lift (core func $core "call") (memory $memory) (realloc $realloc)))
            (func $check (result (result (error string)))
                (canon lift (core func $core "check") (memory $memory)))
            (instance $functions (export "names" (func $names)) (export "call" (func $call))
                (export "check-config" (func $check)))
            (export "foreshore:plugin/functions@0.1.0" (instance $functions)))"#
    )
}

#[test]
fn a_truncated_file_is_refused() {
    let whole = built("counter");
    for len in [0, 3, 6, 100, whole.len() / 2, whole.len() - 1] {
        assert_refused(&SANDBOX, &whole[..len], "truncated");
    }
}

#[test]
fn a_file_of_another_kind_is_named_for_what_it_is() {
    assert_refused(&SANDBOX, b"[package]", "not WebAssembly");
    assert_refused(&SANDBOX, &wat("(module)"), "a core WebAssembly module, not a component");
    assert_refused(&SANDBOX, &vec![0; limits::PLUGIN.max + 1], "over the limit");
}

#[test]
fn an_import_that_the_host_lacks_is_named() {
    for (interface, function, named) in [
        ("wasi:random/random@0.2.0", "get-random-u64", "wasi:random/random@0.2.0"),
        ("foreshore:plugin/runtime@0.1.0", "reboot", "reboot"),
    ] {
        let import = format!(r#"(import "{interface}" (instance (export "{function}" (func))))"#);
        assert_refused(&SANDBOX, &wat(&format!("(component {import})")), named);
    }
}

#[test]
fn missing_exports_are_named() {
    let exporting =
        |name| wat(&format!(r#"(component (instance $i) (export "{name}" (instance $i)))"#));
    let wanted = "policy@0.1.x, foreshore:plugin/metric@0.1.x, and exports nothing";
    assert_refused(&SANDBOX, &wat("(component)"), wanted);
    let later = "functions@0.9.0, and this node has only 0.1.x and 0.2.x; upgrade the node";
    assert_refused(&SANDBOX, &exporting("foreshore:plugin/functions@0.9.0"), later);
    assert_refused(&SANDBOX, &exporting("foreshore:plugin/functions@0.1.0"), "`names`");
}

#[test]
fn a_function_of_either_version_runs_with_that_versions_imports() {
    for version in ["0.1.0", "0.2.0"] {
        let imports = r#"(component
            (import "foreshore:plugin/runtime@0.1.0"
                (instance (export "abort" (func (param "message" string)))))
            (import "foreshore:plugin/transaction@0.1.0"
                (instance (export "caller" (func (result string)))))"#;
        let text = handmade_text('f', "").replacen("(component", imports, 1);
        let text = text.replace("0.1.0", version).replace("oops", "true");
        let plugin = SANDBOX.compile(&wat(&text)).unwrap();
        assert_eq!(Table::default().call(&plugin, "f", Json::Null), Ok(Json::Bool(true)));
    }
}

/// Edges run functions and metrics, and some edges have only version 0.1.
#[test]
fn the_sdk_uses_the_newer_version_only_for_a_plugin_that_needs_it() {
    let engine = wasmtime::Engine::default();
    let uses_it = |name| {
        let component = wasmtime::component::Component::new(&engine, built(name)).unwrap();
        let of = component.component_type();
        let names = Vec::from_iter(of.imports(&engine).chain(of.exports(&engine)).map(|it| it.0));
        names.iter().any(|name| name.contains("@0.2."))
    };
    let plugins = ["counter", "keep-latest", "haversine", "probe"];
    assert_eq!(plugins.map(uses_it), [false, false, false, true]);
}

#[test]
fn a_plugin_may_not_import_the_other_kinds_interface() {
    let plugin = wat::parse_str(handmade_text('f', "").replacen(
        "(component",
        r#"(component (import "foreshore:plugin/compaction@0.1.0"
            (instance (export "tolerate-puts" (func))))"#,
        1,
    ));
    assert_refused(&SANDBOX, &plugin.unwrap(), "which a function plugin cannot use");
}

#[test]
fn cached_code_is_used_only_whole_and_under_its_own_name() {
    let dir = tempfile::tempdir().unwrap();
    let (cache, path) = (Cache::new(dir.path().into()), |hash| dir.path().join(hash));
    cache.store("a", &SANDBOX.compile(&handmade('f', "")).unwrap());
    let restarted = Sandbox::new(Limits::default()).unwrap();
    assert_eq!(cache.load(&restarted, "a").unwrap().functions(), ["f"]);

    let whole = std::fs::read(path("a")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (hash, file) in [("b", &whole[..]), ("a", &flipped), ("a", &whole[..100]), ("a", &[])] {
        std::fs::write(path(hash), file).unwrap();
        assert!(cache.load(&restarted, hash).is_none());
    }
    cache.retain(|hash| hash == "b");
    assert_eq!(["a", "b"].map(|hash| path(hash).exists()), [false, true]);
}

#[test]
fn a_function_that_no_one_could_call_is_refused() {
    assert_refused(&SANDBOX, &handmade('/', ""), "not a function name");
}

#[test]
fn a_plugin_is_held_to_the_limits_while_it_loads() {
    let limits = Limits { time: Duration::from_millis(20), ..Limits::default() };
    let spins = handmade('f', "(func $spin (loop (br 0))) (start $spin)");
    assert_refused(&Sandbox::new(limits).unwrap(), &spins, "time limit");
    // Each of these memories would fit alone.
    assert_refused(&SANDBOX, &handmade('f', "(memory 600) (memory 600)"), "bytes of memory");
    assert_refused(&SANDBOX, &handmade('f', "(table 9000000 funcref)"), "bytes of memory");
}

#[test]
fn a_result_must_be_json() {
    let plugin = SANDBOX.compile(&handmade('f', "")).unwrap();
    assert_blamed(Table::default().call(&plugin, "f", Json::Null), "not JSON");
}
