//! Metered modules are run by Wasmtime here, with none of its own limits.

use wasmtime::{
    Caller, Engine, Global, GlobalType, Linker, Module, Mutability, Result, Store, Val, ValType,
    ensure,
};

use crate::polyfill::metering::{FUEL_PER_TICK, METER, Metered, meter};

/// The host ends a call at this tick.
const MAX_TICKS: u32 = 5;

#[derive(Default)]
struct Reported {
    ticks: u32,
    growth: Vec<i64>,
}

fn metered(fields: &str) -> Result<Metered> {
    meter(&wat::parse_str(format!("(module {fields})")).unwrap())
}

/// Instantiates a module, and calls its `run`.
fn run(fields: &str) -> (Result<i32>, Reported) {
    let engine = Engine::default();
    let module = Module::new(&engine, metered(fields).unwrap().module).unwrap();
    let mut store = Store::new(&engine, Reported::default());
    let mut linker = Linker::<Reported>::new(&engine);
    let tick = |mut caller: Caller<'_, Reported>| -> Result<i64> {
        caller.data_mut().ticks += 1;
        ensure!(caller.data().ticks < MAX_TICKS, "stopped");
        Ok(FUEL_PER_TICK)
    };
    let grow = |mut caller: Caller<'_, Reported>, bytes: i64| caller.data_mut().growth.push(bytes);
    linker.func_wrap(METER, "tick", tick).unwrap();
    linker.func_wrap(METER, "grow", grow).unwrap();
    linker.func_wrap("host", "seven", || 7i32).unwrap();
    let globals = [("fuel", ValType::I64, Val::I64(0)), ("operand", ValType::I32, Val::I32(0))];
    for (name, ty, zero) in globals {
        let global = Global::new(&mut store, GlobalType::new(ty, Mutability::Var), zero).unwrap();
        linker.define(&store, METER, name, global).unwrap();
    }
    let result = linker.instantiate(&mut store, &module).and_then(|instance| {
        instance.get_typed_func::<(), i32>(&mut store, "run")?.call(&mut store, ())
    });
    (result, store.into_data())
}

#[test]
fn a_metered_module_computes_what_the_original_does() {
    let (result, reported) = run(r#"
        (import "host" "seven" (func $seven (result i32)))
        (memory 1)
        (table funcref (elem $seven))
        (global $sum (mut i32) (i32.const 0))
        (func $start (global.set $sum (i32.const 100)))
        (start $start)
        (func (export "run") (result i32)
            (memory.fill (i32.const 1) (i32.const 3) (i32.const 2))
            (global.get $sum)
            (loop (param i32) (result i32) (i32.add (call_indirect (result i32) (i32.const 0))))
            (i32.add (i32.load16_u (i32.const 2))))"#);
    assert_eq!((result.unwrap(), reported.ticks), (110, 1));
}

#[test]
fn every_way_of_running_long_meets_a_tick() {
    let fill = "(memory.fill (i32.const 0) (i32.const 0) (i32.const 1000000))";
    for body in [
        "(loop (br 0))",
        "(return_call $spin (i32.const 0))",
        // 2^40 calls, and no loop.
        "(if (i32.lt_u (local.get 0) (i32.const 40)) (then
            (call $spin (i32.add (local.get 0) (i32.const 1)))
            (call $spin (i32.add (local.get 0) (i32.const 1)))))",
        fill.repeat(100).as_str(),
    ] {
        let (result, reported) = run(&format!(
            r#"(memory 16) (func $spin (param i32) {body})
            (func (export "run") (result i32) (call $spin (i32.const 0)) (i32.const 0))"#
        ));
        assert!(result.is_err() && reported.ticks == MAX_TICKS, "{body}");
    }
    assert_eq!(run("(func $spin (loop (br 0))) (start $spin)").1.ticks, MAX_TICKS);
}

#[test]
fn every_memory_and_table_is_counted() {
    let fields = r#"(memory 1) (memory $second 2) (table 3 funcref)
        (func (export "run") (result i32)
            (drop (memory.grow $second (i32.const 4)))
            (drop (table.grow (ref.null func) (i32.const 5)))
            (i32.add (memory.size $second) (table.size)))"#;
    assert_eq!(metered(fields).unwrap().initial_bytes, 3 * 65536 + 3 * 8);
    let (result, reported) = run(fields);
    assert_eq!((result.unwrap(), reported.growth), (6 + 8, vec![4 * 65536, 5 * 8]));
}

#[test]
fn what_would_escape_the_meter_is_refused() {
    for (fields, cause) in [
        (r#"(import "foreshore:meter" "fuel" (global (mut i64)))"#, "reserved"),
        ("(func (block (try_table (catch_all 0))))", "exceptions"),
        ("(type (array i8))", "garbage-collected"),
        ("(memory 1 1 shared)", "shared memory"),
    ] {
        let error = metered(fields).err().expect(cause);
        assert!(error.to_string().contains(cause), "{error}");
    }
}
