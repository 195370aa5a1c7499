//! Rewrites a core module so that the host can bound its time and memory.
//!
//! Nothing can interrupt a worker, so the code interrupts itself. It spends *fuel* at the start of
//! each function, in each turn of a loop, and for the length of each copy or fill. When that runs out it
//! calls the host's `tick`, which looks at the clock, and either gives more or ends the call. Fuel only
//! sets how often the clock is read: the limit is on time, as it is natively. Likewise, the code calls
//! the host's `grow` before a memory or table grows.
//!
//! These imports come before the module's own, whose indexes all move up. So no index in the original,
//! valid or not, can name them.

use wasm_encoder::reencode::{self, Reencode, utils};
use wasm_encoder::{
    BlockType, CodeSection, EntityType, GlobalType, ImportSection, InstructionSink, MemorySection,
    Module, SectionId, TableSection, TypeSection, ValType,
};
use wasmparser::{FunctionBody, Operator, Parser};

use crate::backend::{Error, Result};

/// The module name under which a metered module imports:
/// - `tick: () -> i64`, which returns the new fuel;
/// - `grow: (i64) -> ()`, which takes a number of bytes;
/// - `fuel`, a mutable `i64`, and `operand`, a mutable `i32` that holds a value for a moment.
pub(crate) const METER: &str = "foreshore:meter";

/// What `tick` gives. It lasts a tight loop well under a millisecond.
pub(crate) const FUEL_PER_TICK: i64 = 200_000;

// Each function has the type of the same index.
const TICK: u32 = 0;
const GROW: u32 = 1;
const FUEL: u32 = 0;
const OPERAND: u32 = 1;
/// How many types, functions and globals are added, of each.
const ADDED: u32 = 2;

/// Code can run through the whole of its function between two checks, so a long one pays more for each.
const CODE_BYTES_PER_FUEL: u64 = 512;
const COPIED_PER_FUEL: i64 = 64;

const PAGE_BYTES: u64 = 64 << 10;
/// As a 64-bit node counts it.
const TABLE_ENTRY_BYTES: u64 = 8;

pub(crate) struct Metered {
    pub module: Vec<u8>,
    /// The size of the memories and tables that an instance starts with.
    pub initial_bytes: u64,
}

pub(crate) fn meter(original: &[u8]) -> Result<Metered> {
    let (mut module, mut meter) = (Module::new(), Meter { initial_bytes: 0 });
    match meter.parse_core_module(&mut module, Parser::new(0), original) {
        Ok(()) => Ok(Metered { module: module.finish(), initial_bytes: meter.initial_bytes }),
        Err(reencode::Error::ParseError(cause)) => Err(cause.into()),
        Err(other) => Err(Error::msg(other.to_string())),
    }
}

struct Meter {
    initial_bytes: u64,
}

type Reencoded<T = ()> = Result<T, reencode::Error<&'static str>>;

fn refuse<T>(why: &'static str) -> Reencoded<T> {
    Err(reencode::Error::UserError(why))
}

impl Meter {
    fn starts_with(&mut self, count: u64, each: u64) {
        self.initial_bytes = self.initial_bytes.saturating_add(count.saturating_mul(each));
    }
}

impl Reencode for Meter {
    type Error = &'static str;

    fn type_index(&mut self, index: u32) -> Reencoded<u32> {
        Ok(index.saturating_add(ADDED))
    }

    fn function_index(&mut self, index: u32) -> Reencoded<u32> {
        Ok(index.saturating_add(ADDED))
    }

    fn global_index(&mut self, index: u32) -> Reencoded<u32> {
        Ok(index.saturating_add(ADDED))
    }

    fn parse_type_section(
        &mut self,
        types: &mut TypeSection,
        section: wasmparser::TypeSectionReader,
    ) -> Reencoded {
        *types = meter_types();
        for ty in section.clone().into_iter_err_on_gc_types() {
            // The host would not hear of such allocations.
            ty.or(refuse("it uses garbage-collected types"))?;
        }
        utils::parse_type_section(self, types, section)
    }

    fn parse_import_section(
        &mut self,
        imports: &mut ImportSection,
        section: wasmparser::ImportSectionReader,
    ) -> Reencoded {
        *imports = meter_imports();
        for import in section.clone().into_imports() {
            if import?.module == METER {
                return refuse("it imports from a module whose name is reserved");
            }
        }
        utils::parse_import_section(self, imports, section)
    }

    /// Adds those two sections to a module that has none.
    fn intersperse_section_hook(
        &mut self,
        module: &mut Module,
        after: Option<SectionId>,
        before: Option<SectionId>,
    ) -> Reencoded {
        let is_skipped = |id| after < Some(id) && before.is_none_or(|next| next > id);
        if is_skipped(SectionId::Type) {
            module.section(&meter_types());
        }
        if is_skipped(SectionId::Import) {
            module.section(&meter_imports());
        }
        Ok(())
    }

    fn parse_table(&mut self, tables: &mut TableSection, table: wasmparser::Table) -> Reencoded {
        self.starts_with(table.ty.initial, TABLE_ENTRY_BYTES);
        utils::parse_table(self, tables, table)
    }

    fn parse_memory_section(
        &mut self,
        memories: &mut MemorySection,
        section: wasmparser::MemorySectionReader,
    ) -> Reencoded {
        for memory in section.clone() {
            let memory = memory?;
            if memory.shared {
                // It could wait on one for ever, and spend no fuel.
                return refuse("it uses shared memory");
            }
            self.starts_with(memory.initial, PAGE_BYTES);
        }
        utils::parse_memory_section(self, memories, section)
    }

    /// A browser needs none of them, and their indexes would be out of date.
    fn parse_custom_section(
        &mut self,
        _: &mut Module,
        _: wasmparser::CustomSectionReader,
    ) -> Reencoded {
        Ok(())
    }

    fn parse_function_body(&mut self, code: &mut CodeSection, body: FunctionBody) -> Reencoded {
        let mut length = body.as_bytes().len() as u64;
        // Each is zeroed on entry.
        for locals in body.get_locals_reader()? {
            length += u64::from(locals?.0);
        }
        let cost = 1 + (length / CODE_BYTES_PER_FUEL) as i64;
        let mut function = self.new_function_with_parsed_locals(&body)?;
        spend(function.instructions().global_get(FUEL).i64_const(cost));
        for operator in body.get_operators_reader()? {
            let (operator, code) = (operator?, &mut function.instructions());
            match operator {
                Operator::MemoryGrow { .. } => announce_growth(code, PAGE_BYTES),
                Operator::TableGrow { .. } => announce_growth(code, TABLE_ENTRY_BYTES),
                Operator::MemoryCopy { .. }
                | Operator::MemoryFill { .. }
                | Operator::MemoryInit { .. }
                | Operator::TableCopy { .. }
                | Operator::TableFill { .. }
                | Operator::TableInit { .. } => spend_on_length(code),
                // The host ends a call by throwing.
                Operator::Try { .. } | Operator::TryTable { .. } => {
                    return refuse("it catches exceptions");
                }
                _ => {}
            }
            let is_loop = matches!(operator, Operator::Loop { .. });
            function.instruction(&self.instruction(operator)?);
            if is_loop {
                spend(function.instructions().global_get(FUEL).i64_const(cost));
            }
        }
        code.function(&function);
        Ok(())
    }
}

fn meter_types() -> TypeSection {
    let mut types = TypeSection::new();
    types.ty().function([], [ValType::I64]);
    types.ty().function([ValType::I64], []);
    types
}

fn meter_imports() -> ImportSection {
    let global = |val_type| GlobalType { val_type, mutable: true, shared: false };
    let mut imports = ImportSection::new();
    imports.import(METER, "tick", EntityType::Function(TICK));
    imports.import(METER, "grow", EntityType::Function(GROW));
    imports.import(METER, "fuel", global(ValType::I64));
    imports.import(METER, "operand", global(ValType::I32));
    imports
}

/// Pops a cost and the fuel, and stores what is left.
fn spend(code: &mut InstructionSink) {
    code.i64_sub().global_set(FUEL).global_get(FUEL).i64_const(0).i64_lt_s();
    code.if_(BlockType::Empty).call(TICK).global_set(FUEL).end();
}

/// Pays for the length that is on top of the stack, and leaves it there.
fn spend_on_length(code: &mut InstructionSink) {
    code.global_set(OPERAND).global_get(OPERAND).global_get(FUEL);
    spend(code.global_get(OPERAND).i64_extend_i32_u().i64_const(COPIED_PER_FUEL).i64_div_u());
}

/// Tells the host of the count that is on top of the stack, and leaves it there.
fn announce_growth(code: &mut InstructionSink, bytes_each: u64) {
    code.global_set(OPERAND).global_get(OPERAND).global_get(OPERAND);
    code.i64_extend_i32_u().i64_const(bytes_each as i64).i64_mul().call(GROW);
}
