use crate::backend::{Result, ensure};
use crate::polyfill::abi::HostFunction;
use crate::polyfill::plan::{Lifted, Plan, Step};

fn resolve(interface: &str, function: &str) -> Result<HostFunction> {
    ensure!((interface, function) == ("a:b/host", "time"), "no {function} in {interface}");
    Ok(|_, _| Ok(0))
}

/// Exports a function through an inner component, as `wit-component` does.
const COMPONENT: &str = r#"(component
    (import "a:b/host" (instance $host (export "time" (func (result s64)))))
    (alias export $host "time" (func $time))
    (core func $time (canon lower (func $time)))
    (core instance $imports (export "time" (func $time)))
    (core module $module
        (import "host" "time" (func (result i64)))
        (memory (export "memory") 1)
        (func (export "run") (result i32) i32.const 0))
    (core instance $core (instantiate $module (with "host" (instance $imports))))
    (alias core export $core "memory" (core memory $memory))
    (alias core export $core "run" (core func $run))
    (func $run (result string) (canon lift (core func $run) (memory $memory) string-encoding=utf8))
    (component $renames
        (import "given" (func $given (result string)))
        (export "run" (func $given)))
    (instance $guest (instantiate $renames (with "given" (func $run))))
    (export "a:b/guest" (instance $guest)))"#;

#[test]
fn a_component_becomes_steps_on_its_core_modules() {
    let bytes = wat::parse_str(COMPONENT).unwrap();
    let plan = Plan::read(&bytes, resolve).unwrap();
    let steps = plan.steps.iter().map(|step| match step {
        Step::Lower(..) => "lower".into(),
        Step::Gather(named) => format!("gather {named:?}"),
        Step::Instantiate { module, imports } => format!("instantiate {module} with {imports:?}"),
        Step::Select { instance, name } => format!("{name} of {instance}"),
    });
    let instantiate = r#"instantiate 0 with [("host", 1)]"#;
    let expected = ["lower", r#"gather [("time", 0)]"#, instantiate, "memory of 2", "run of 2"];
    assert_eq!(steps.collect::<Vec<String>>(), expected);
    let Lifted { function, options } = plan.exports["a:b/guest"]["run"];
    assert_eq!((function, options.memory, options.realloc), (4, Some(3), None));
    assert_eq!((plan.imports, plan.modules.len()), (vec!["a:b/host"], 1));
}

#[test]
fn what_is_not_covered_is_refused_by_name() {
    let (inner, last) = ("(component $renames", r#"(export "a:b/guest""#);
    let resource = "(type $handle (resource (rep i32))) (core func (canon resource.new $handle))";
    for (from, to, cause) in [
        ("utf8", "utf16".into(), "UTF16"),
        ("a:b/host", "wasi:clocks/wall-clock".into(), "no time in wasi:clocks/wall-clock"),
        (inner, format!("{inner} (core module)"), "composed"),
        (last, format!("(core func (canon lower (func $run))) {last}"), "composed"),
        (last, format!("{resource} {last}"), "resources"),
    ] {
        let bytes = wat::parse_str(COMPONENT.replace(from, &to)).unwrap();
        let error = Plan::read(&bytes, resolve).err().expect(cause);
        assert!(error.to_string().contains(cause), "{error}");
    }
}
