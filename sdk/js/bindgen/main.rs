//! Runs wasm-bindgen on the browser's module: `foreshore-bindgen PROFILE MODULE.wasm FOLDER`.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [profile, module, folder] = arguments.as_slice() else {
        return Err("usage: foreshore-bindgen PROFILE MODULE.wasm FOLDER".into());
    };
    let mut bindgen = wasm_bindgen_cli_support::Bindgen::new();
    bindgen.input_path(module).out_name("foreshore").web(true)?.typescript(false);
    // Functions' names are a third of an unoptimised module, and each tab of each test would load them.
    // An optimised one keeps them for wasm-opt, which sorts by them and then drops them.
    let keeps_names = profile != "debug";
    bindgen.demangle(keeps_names).remove_name_section(!keeps_names);
    Ok(bindgen.omit_default_module_path(false).generate(folder)?)
}
