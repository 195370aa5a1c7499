//! Reads a component into the steps that instantiate it with core modules alone.
//!
//! A component holds core modules and says how to connect them. It *lowers* each function that it
//! imports into a core function for its modules to call, and *lifts* core functions into those that
//! it exports. All but the modules, their instances and the lowered functions is renaming, which is
//! resolved here, once.
//!
//! This covers what `wit-component` writes, on which the Rust, Python and JavaScript tools are built.
//! Resources, strings in UTF-16 and components composed of others are refused.

use std::collections::BTreeMap;
use std::rc::Rc;

use wasmparser::{
    CanonicalFunction, CanonicalOption, ComponentAlias, ComponentExternalKind as Kind,
    ComponentInstance, ComponentOuterAliasKind, ExternalKind as CoreKind, Instance, Parser,
    Payload,
};

use super::abi::HostFunction;
use crate::backend::{Error, Result, bail, ensure};

/// The number of a step, which stands for the value that the step makes.
pub(crate) type Slot = usize;

pub(crate) enum Step {
    /// Makes the exports of a new instance of a module.
    Instantiate { module: usize, imports: Vec<(String, Slot)> },
    /// Gathers values under names, as if an instance exported them.
    Gather(Vec<(String, Slot)>),
    /// Takes one export of an instance.
    Select { instance: Slot, name: String },
    /// Makes a core function that calls the host.
    Lower(HostFunction, Options),
}

/// Where a lifted or lowered function keeps its values.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub memory: Option<Slot>,
    pub realloc: Option<Slot>,
    pub post_return: Option<Slot>,
}

#[derive(Clone, Copy)]
pub(crate) struct Lifted {
    pub function: Slot,
    pub options: Options,
}

/// Finds a function of the host, by the name of its interface and its own.
pub(crate) type Resolve = fn(&str, &str) -> Result<HostFunction>;

#[derive(Default)]
pub(crate) struct Plan<'a> {
    pub modules: Vec<&'a [u8]>,
    pub steps: Vec<Step>,
    pub imports: Vec<&'a str>,
    /// The functions of each exported interface.
    pub exports: BTreeMap<&'a str, BTreeMap<String, Lifted>>,
}

impl<'a> Plan<'a> {
    pub fn read(component: &'a [u8], resolve: Resolve) -> Result<Self> {
        let mut plan = Self::default();
        for (interface, item) in Scope::new(&mut plan, resolve, None).read(component)? {
            let Item::Instance(items) = item else { continue };
            let functions = items.iter().filter_map(|(name, item)| match item {
                Item::Lifted(lifted) => Some((name.to_string(), *lifted)),
                _ => None,
            });
            plan.exports.insert(interface, functions.collect());
        }
        Ok(plan)
    }
}

/// Anything that a component can import, export or name.
#[derive(Clone)]
enum Item<'a> {
    Module(usize),
    Component(&'a [u8]),
    HostInterface(&'a str),
    HostFunction(&'a str, &'a str),
    Instance(Rc<Items<'a>>),
    Lifted(Lifted),
    Type,
}

type Items<'a> = BTreeMap<&'a str, Item<'a>>;

/// What one component has defined so far. It refers to each thing by its number among those of its kind.
struct Scope<'a, 'p> {
    plan: &'p mut Plan<'a>,
    resolve: Resolve,
    /// What an inner component was instantiated with. The outer one imports from the host.
    arguments: Option<Items<'a>>,
    /// By [`Kind`].
    items: BTreeMap<u8, Vec<Item<'a>>>,
    /// By [`CoreKind`].
    core_items: BTreeMap<u8, Vec<Slot>>,
    core_instances: Vec<Slot>,
    exports: Items<'a>,
}

const COMPOSED: &str = "it is composed of several components";

impl<'a, 'p> Scope<'a, 'p> {
    fn new(plan: &'p mut Plan<'a>, resolve: Resolve, arguments: Option<Items<'a>>) -> Self {
        let (items, core_items, core_instances, exports) = Default::default();
        Self { plan, resolve, arguments, items, core_items, core_instances, exports }
    }

    /// Returns the component's exports.
    fn read(mut self, component: &'a [u8]) -> Result<Items<'a>> {
        // The parser also goes into each inner module and component.
        let mut depth = 0;
        for payload in Parser::new(0).parse_all(component) {
            let payload = payload?;
            let is_own = depth == 1;
            match payload {
                Payload::Version { .. } => depth += 1,
                Payload::End(_) => depth -= 1,
                section if is_own => self.read_section(section, component)?,
                _ => {}
            }
        }
        Ok(self.exports)
    }

    fn read_section(&mut self, section: Payload<'a>, component: &'a [u8]) -> Result<()> {
        // An inner component may only rename, so the work stays in proportion to the file.
        let is_outer = self.arguments.is_none();
        let inner = |range| {
            ensure!(is_outer, "{COMPOSED}");
            component.get(range).ok_or_else(|| Error::msg("it is truncated"))
        };
        match section {
            Payload::ModuleSection { unchecked_range, .. } => {
                self.define(Kind::Module, Item::Module(self.plan.modules.len()));
                self.plan.modules.push(inner(unchecked_range)?);
            }
            Payload::ComponentSection { unchecked_range, .. } => {
                self.define(Kind::Component, Item::Component(inner(unchecked_range)?));
            }
            Payload::ComponentImportSection(imports) => {
                for import in imports {
                    let import = import?;
                    self.import(import.name.name, import.ty.kind())?;
                }
            }
            Payload::ComponentExportSection(exports) => {
                for export in exports {
                    let export = export?;
                    let item = self.item(export.kind, export.index)?;
                    self.exports.insert(export.name.name, item.clone());
                    self.define(export.kind, item);
                }
            }
            Payload::InstanceSection(all) => {
                all.into_iter().try_for_each(|it| self.core_instance(it?))?;
            }
            Payload::ComponentInstanceSection(all) => {
                all.into_iter().try_for_each(|it| self.instance(it?))?;
            }
            Payload::ComponentAliasSection(all) => {
                all.into_iter().try_for_each(|it| self.alias(it?))?;
            }
            Payload::ComponentCanonicalSection(all) => {
                all.into_iter().try_for_each(|it| self.function(it?))?;
            }
            Payload::CoreTypeSection(_)
            | Payload::ComponentTypeSection(_)
            | Payload::CustomSection(_) => {}
            _ => bail!("it has a section of an unknown kind"),
        }
        Ok(())
    }

    fn import(&mut self, name: &'a str, kind: Kind) -> Result<()> {
        let item = match (&self.arguments, kind) {
            (_, Kind::Type) => Item::Type,
            (Some(_), Kind::Module | Kind::Component) => bail!("{COMPOSED}"),
            (Some(arguments), _) => defined(arguments.get(name))?,
            (None, Kind::Instance) => {
                self.plan.imports.push(name);
                Item::HostInterface(name)
            }
            (None, _) => bail!("it imports {name}, which is no interface"),
        };
        self.define(kind, item);
        Ok(())
    }

    fn core_instance(&mut self, instance: Instance<'a>) -> Result<()> {
        let mut named = Vec::new();
        let step = match instance {
            Instance::Instantiate { module_index, args } => {
                let Item::Module(module) = self.item(Kind::Module, module_index)? else {
                    bail!("{COMPOSED}");
                };
                for it in args {
                    let instance = defined(self.core_instances.get(it.index as usize))?;
                    named.push((it.name.into(), instance));
                }
                Step::Instantiate { module, imports: named }
            }
            Instance::FromExports(exports) => {
                for it in exports {
                    named.push((it.name.into(), self.core_item(it.kind, it.index)?));
                }
                Step::Gather(named)
            }
        };
        self.core_instances.push(self.plan.steps.len());
        self.plan.steps.push(step);
        Ok(())
    }

    fn instance(&mut self, instance: ComponentInstance<'a>) -> Result<()> {
        let mut items = Items::new();
        match instance {
            ComponentInstance::Instantiate { component_index, args } => {
                let component = self.item(Kind::Component, component_index)?;
                let (Item::Component(component), None) = (component, &self.arguments) else {
                    bail!("{COMPOSED}");
                };
                for it in args {
                    items.insert(it.name, self.item(it.kind, it.index)?);
                }
                items = Scope::new(self.plan, self.resolve, Some(items)).read(component)?;
            }
            ComponentInstance::FromExports(exports) => {
                for it in exports {
                    items.insert(it.name.name, self.item(it.kind, it.index)?);
                }
            }
        }
        self.define(Kind::Instance, Item::Instance(items.into()));
        Ok(())
    }

    fn alias(&mut self, alias: ComponentAlias<'a>) -> Result<()> {
        use ComponentOuterAliasKind::{CoreType, Type};
        match alias {
            ComponentAlias::InstanceExport { kind: Kind::Type, .. }
            | ComponentAlias::Outer { kind: CoreType | Type, .. } => {}
            ComponentAlias::Outer { .. } => bail!("{COMPOSED}"),
            ComponentAlias::InstanceExport { kind, instance_index, name } => {
                let item = match self.item(Kind::Instance, instance_index)? {
                    Item::HostInterface(interface) => Item::HostFunction(interface, name),
                    Item::Instance(items) => defined(items.get(name))?,
                    _ => bail!("{COMPOSED}"),
                };
                self.define(kind, item);
            }
            ComponentAlias::CoreInstanceExport { kind, instance_index, name } => {
                let instance = defined(self.core_instances.get(instance_index as usize))?;
                self.define_core(kind, Step::Select { instance, name: name.into() });
            }
        }
        Ok(())
    }

    fn function(&mut self, function: CanonicalFunction) -> Result<()> {
        match function {
            CanonicalFunction::Lift { core_func_index, options, .. } => {
                let function = self.core_item(CoreKind::Func, core_func_index)?;
                let options = self.options(&options)?;
                self.define(Kind::Func, Item::Lifted(Lifted { function, options }));
            }
            CanonicalFunction::Lower { func_index, options } => {
                let Item::HostFunction(interface, name) = self.item(Kind::Func, func_index)? else {
                    bail!("{COMPOSED}");
                };
                let step = Step::Lower((self.resolve)(interface, name)?, self.options(&options)?);
                self.define_core(CoreKind::Func, step);
            }
            _ => bail!("it uses resources, or another built-in of the component model"),
        }
        Ok(())
    }

    fn options(&self, given: &[CanonicalOption]) -> Result<Options> {
        let (mut options, function) = (Options::default(), |at| self.core_item(CoreKind::Func, at));
        for option in given {
            match *option {
                CanonicalOption::UTF8 => {}
                CanonicalOption::Memory(at) => {
                    options.memory = Some(self.core_item(CoreKind::Memory, at)?);
                }
                CanonicalOption::Realloc(at) => options.realloc = Some(function(at)?),
                CanonicalOption::PostReturn(at) => options.post_return = Some(function(at)?),
                other => bail!("it passes values with the option {other:?}"),
            }
        }
        Ok(options)
    }

    fn define(&mut self, kind: Kind, item: Item<'a>) {
        self.items.entry(kind as u8).or_default().push(item);
    }

    fn item(&self, kind: Kind, index: u32) -> Result<Item<'a>> {
        match kind {
            Kind::Type => Ok(Item::Type),
            _ => defined(self.items.get(&(kind as u8)).and_then(|all| all.get(index as usize))),
        }
    }

    fn define_core(&mut self, kind: CoreKind, step: Step) {
        self.core_items.entry(kind as u8).or_default().push(self.plan.steps.len());
        self.plan.steps.push(step);
    }

    fn core_item(&self, kind: CoreKind, index: u32) -> Result<Slot> {
        defined(self.core_items.get(&(kind as u8)).and_then(|all| all.get(index as usize)))
    }
}

fn defined<T: Clone>(found: Option<&T>) -> Result<T> {
    found.cloned().ok_or_else(|| Error::msg("it refers to something that it has not defined"))
}
