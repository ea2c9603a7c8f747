//! Reads what a user's WGSL takes, and matches arguments to that.

use allfold_plan::DType;
use allfold_shaders::{EACH_HELPERS, Parameter, Source, each_prelude};
use wgpu::naga::{self, AddressSpace, ArraySize, Module, ScalarKind, TypeInner};

use super::portable;
use crate::device::backend::program::Shape;
use crate::{Error, Result};

/// The parameters of `each`, and the tables.
pub(super) struct Signature {
    parameters: Vec<Declared>,
    pub(super) tables: Vec<Declared>,
    result: Option<(&'static str, usize)>,
    pub(super) returns: bool,
    /// The user's source, and then the prelude.
    pub(super) source: String,
    pub(super) module: Module,
}

/// A parameter, or the element of a table.
pub(super) struct Declared {
    name: String,
    scalar: &'static str,
    lanes: usize,
    pub(super) writes: bool,
}

/// `wgsl` with the prelude, less the helpers whose names it has taken for its own use.
fn with_prelude(wgsl: &str) -> String {
    let mut wanted = Vec::from_iter(EACH_HELPERS.map(|helper| helper.0));
    wanted.retain(|name| wgsl.contains(name));
    loop {
        let source = format!("{wgsl}\n{}", each_prelude(|name| wanted.contains(&name)));
        let error = naga::front::wgsl::parse_str(&source).err();
        let is_taken = |name: &&str| {
            (error.iter()).any(|error| error.message() == format!("redefinition of `{name}`"))
        };
        match wanted.iter().position(is_taken) {
            Some(taken) => _ = wanted.remove(taken),
            None => return source,
        }
    }
}

/// Parses and validates `source`, which is `wgsl` with the prelude, for a device with `features`.
fn parse(wgsl: &str, source: &str, features: wgpu::Features) -> Result<Module> {
    let mistake = |location: Option<naga::SourceLocation>, text: String| match location {
        Some(at) => Error::invalid(format_args!("line {}: {}", at.line_number, text.trim_end())),
        None => Error::invalid(text.trim_end()),
    };
    let module = naga::front::wgsl::parse_str(source).map_err(|error| {
        // What is left open at the end of the user's source shows as a mistake in the prelude.
        let is_beyond = (error.location(source)).is_some_and(|at| at.offset as usize > wgsl.len());
        let own = is_beyond.then(|| naga::front::wgsl::parse_str(wgsl).err());
        let error = own.flatten().unwrap_or(error);
        mistake(error.location(source), error.emit_to_string(source))
    })?;
    let (flags, capabilities) = (
        naga::valid::ValidationFlags::all(),
        naga::valid::Capabilities::all(),
    );
    match naga::valid::Validator::new(flags, capabilities).validate(&module) {
        Ok(info) => portable::check_functions(&module, &info)
            .and_then(|()| portable::check_types(&module, features))
            .map(|()| module)
            .map_err(|(span, why)| mistake(span.map(|span| span.location(source)), why)),
        Err(error) => {
            // The first span is the whole function; the last is the culprit.
            let culprit = error.spans().last().map(|(span, _)| span.location(source));
            Err(mistake(culprit, error.emit_to_string(source)))
        }
    }
}

/// The scalar's name and the number of lanes, if the type is a number or a vector of them.
fn numbers(inner: &TypeInner) -> Option<(&'static str, usize)> {
    let (scalar, lanes) = match *inner {
        TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => (scalar, 1),
        TypeInner::Vector { size, scalar } => (scalar, size as usize),
        _ => return None,
    };
    let name = match (scalar.kind, scalar.width) {
        (ScalarKind::Float, 2) => "f16",
        (ScalarKind::Float, 4) => "f32",
        (ScalarKind::Float, 8) => "f64",
        (ScalarKind::Sint, 4) => "i32",
        (ScalarKind::Sint, 8) => "i64",
        (ScalarKind::Uint, 4) => "u32",
        (ScalarKind::Uint, 8) => "u64",
        _ => return None,
    };
    Some((name, lanes))
}

/// The WGSL types that can stand for one value of `dtype`.
fn spellings(dtype: DType) -> &'static [(&'static str, usize)] {
    match dtype {
        DType::F16 => &[("f32", 1), ("f16", 1)],
        DType::F8E4M3 | DType::F8E5M2 | DType::Bf16 | DType::F32 => &[("f32", 1)],
        DType::I8 | DType::I16 | DType::I32 => &[("i32", 1)],
        DType::U8 | DType::U16 | DType::U32 => &[("u32", 1)],
        DType::F64 => &[("f64", 1), ("u32", 2)],
        DType::I64 => &[("i64", 1), ("u32", 2)],
        DType::U64 => &[("u64", 1), ("u32", 2)],
    }
}

fn spell((scalar, lanes): (&str, usize)) -> String {
    match lanes {
        1 => scalar.to_owned(),
        _ => format!("vec{lanes}<{scalar}>"),
    }
}

impl Signature {
    pub(super) fn of(wgsl: &str, features: wgpu::Features) -> Result<Self> {
        let source = with_prelude(wgsl);
        let module = parse(wgsl, &source, features)?;
        let at = |span: naga::Span, why: &str| {
            Error::invalid(format_args!(
                "line {}: {why}",
                span.location(wgsl).line_number
            ))
        };
        let each = (module.functions.iter()).find(|(_, f)| f.name.as_deref() == Some("each"));
        let Some((handle, each)) = each else {
            return Err(Error::invalid(
                "the WGSL must have a plain function `each`, without `@compute`, that works on \
                 one element, such as `fn each(x: f32) -> f32 { return x * x; }`",
            ));
        };
        let span = module.functions.get_span(handle);
        let mut parameters = Vec::new();
        for argument in &each.arguments {
            let name = argument.name.clone().unwrap_or_default();
            let (ty, writes) = match module.types[argument.ty].inner {
                TypeInner::Pointer {
                    base,
                    space: AddressSpace::Function,
                } => (base, true),
                _ => (argument.ty, false),
            };
            let Some((scalar, lanes)) = numbers(&module.types[ty].inner) else {
                let why = format!(
                    "the parameter `{name}` must be a number, a vector, or a `ptr<function, _>` to one"
                );
                return Err(at(span, &why));
            };
            parameters.push(Declared {
                name,
                scalar,
                lanes,
                writes,
            });
        }
        let returns = each.result.is_some();
        let result = (each.result.as_ref()).and_then(|it| numbers(&module.types[it.ty].inner));
        let mut tables = Vec::new();
        for (handle, global) in module.global_variables.iter() {
            let table = table(&module, global);
            tables.extend(table.map_err(|why| at(module.global_variables.get_span(handle), &why))?);
        }
        tables.sort_by_key(|(binding, _)| *binding);
        if let Some((wanted, (_, table))) = (0..).zip(&tables).find(|(i, table)| table.0 != [0, *i])
        {
            return Err(Error::invalid(format_args!(
                "`{}` must be `@group(0) @binding({wanted})`: tables are numbered from 0",
                table.name
            )));
        }
        Ok(Self {
            parameters,
            tables: tables.into_iter().map(|(_, table)| table).collect(),
            returns,
            result,
            source,
            module,
        })
    }

    /// Whether the kernel writes each argument.
    pub(super) fn writes(&self) -> impl Iterator<Item = bool> {
        let all = self.parameters.iter().chain(&self.tables).enumerate();
        all.map(|(number, declared)| declared.writes || (self.returns && number == 0))
    }

    /// The parameters of a run with these arguments, if all fit, and those of the tables too.
    pub(super) fn accept(&self, shapes: &[Shape]) -> Result<Vec<Parameter>> {
        let first = self.parameters.first().filter(|first| !first.writes);
        let first = first.map(|first| (first.scalar, first.lanes));
        if self.returns && (first.is_none() || first != self.result) {
            return Err(Error::invalid(
                "the result of `each` replaces its first parameter, so the two must have one type; \
                 to write another array, take a `ptr<function, _>` to it",
            ));
        }
        self.pair(shapes, self.writes())
    }

    /// As [`accept`](Self::accept), where a reduction takes the results, which are of `dtype`.
    pub(super) fn accept_map(&self, shapes: &[Shape], dtype: DType) -> Result<Vec<Parameter>> {
        let mut all = self.parameters.iter().chain(&self.tables);
        if let Some(written) = all.find(|declared| declared.writes) {
            return Err(Error::invalid(format_args!(
                "`{}` can be written, but a map only reads, since it may run more than once for an element",
                written.name
            )));
        }
        if !matches!(dtype, DType::F32 | DType::I32 | DType::U32) {
            return Err(Error::invalid(format_args!(
                "a map gives f32, i32 or u32, not {dtype}; its values can be widened afterwards"
            )));
        }
        if self.result != Some((dtype.name(), 1)) {
            let returned = self.result.map_or("no number".to_owned(), spell);
            return Err(Error::invalid(format_args!(
                "`each` returns {returned}, but the map is to give {dtype}"
            )));
        }
        self.pair(shapes, std::iter::repeat(false))
    }

    fn pair(&self, shapes: &[Shape], writes: impl Iterator<Item = bool>) -> Result<Vec<Parameter>> {
        let all = || self.parameters.iter().chain(&self.tables);
        if shapes.len() != all().count() {
            let names: Vec<_> = all().map(|declared| &declared.name[..]).collect();
            return Err(Error::invalid(format_args!(
                "the kernel takes {} arguments ({}), but was given {}",
                names.len(),
                names.join(", "),
                shapes.len()
            )));
        }
        let mut parameters = Vec::new();
        for (number, ((declared, writes), &shape)) in all().zip(writes).zip(shapes).enumerate() {
            let accepted = match number < self.parameters.len() {
                true => declared.parameter(shape, writes).map(Some),
                false => declared.table(shape).map(|()| None),
            };
            parameters.extend(accepted.map_err(|why| {
                Error::invalid(format_args!(
                    "argument {number} (`{}`) {why}",
                    declared.name
                ))
            })?);
        }
        Ok(parameters)
    }
}

/// The table that `global` is, with its group and binding. A private variable is none.
fn table(
    module: &Module,
    global: &naga::GlobalVariable,
) -> Result<Option<([u32; 2], Declared)>, String> {
    let name = global.name.clone().unwrap_or_default();
    let element = match module.types[global.ty].inner {
        TypeInner::Array {
            base,
            size: ArraySize::Dynamic,
            ..
        } => numbers(&module.types[base].inner),
        _ => None,
    };
    match (global.space, element, &global.binding) {
        (AddressSpace::Private, ..) => Ok(None),
        (AddressSpace::Storage { access }, Some((scalar, lanes)), Some(at)) => {
            let table = Declared {
                name,
                scalar,
                lanes,
                writes: access.contains(naga::StorageAccess::STORE),
            };
            Ok(Some(([at.group, at.binding], table)))
        }
        _ => Err(format!(
            "`{name}` must be `var<private>`, or a `var<storage>` array of numbers, vectors or \
             atomics with no fixed length; pass other values as parameters of `each`"
        )),
    }
}

impl Declared {
    /// The bytes that it takes in an array, where a vector of three is padded to four.
    pub(super) fn stride(&self) -> u64 {
        let scalar_bytes = match self.scalar {
            "f16" => 2,
            "f64" | "i64" | "u64" => 8,
            _ => 4,
        };
        scalar_bytes * self.lanes.next_power_of_two() as u64
    }

    fn parameter(&self, shape: Shape, writes: bool) -> Result<Parameter, String> {
        let (source, dtype, count) = match shape {
            Shape::Elements(dtype) => (Source::Element, dtype, 1),
            _ if writes => return Err("is written, so it must be a sharded array".to_owned()),
            Shape::Values(dtype, count) => (Source::Value, dtype, count),
            Shape::Buffer { dtype, is_single } if is_single => (Source::Scalar, dtype, 1),
            Shape::Buffer { .. } => {
                return Err("is one value, so its buffers must have one element".to_owned());
            }
        };
        let checked = match count {
            1 => self.check_type(dtype, spellings(dtype)),
            2..=4 if dtype.bytes() == 4 => {
                self.check_type(dtype, &[(spellings(dtype)[0].0, count)])
            }
            _ => Err(format!("is given {count} {dtype}, which make no vector")),
        };
        const SUFFIX: &str = "in Rust, write a number with its type, as in";
        // These are the types that Rust gives to a literal with no suffix.
        let may_lack_suffix = source == Source::Value
            && matches!(dtype, DType::I32 | DType::F64)
            && count == self.lanes;
        checked.map_err(|why| match self.scalar {
            "f32" | "f64" if may_lack_suffix => format!("{why}; {SUFFIX} `2.0{}`", self.scalar),
            scalar if may_lack_suffix && scalar != "f16" => format!("{why}; {SUFFIX} `2{scalar}`"),
            _ => why,
        })?;
        Ok(Parameter {
            source,
            dtype,
            scalar: self.scalar,
            lanes: self.lanes,
            is_pointer: self.writes,
        })
    }

    fn table(&self, shape: Shape) -> Result<(), String> {
        let dtype = shape.dtype();
        match shape {
            Shape::Values(..) => Err(
                "is a table, so it must be a sharded array, or a buffer for each rank".to_owned(),
            ),
            _ if dtype.name() == self.scalar => Ok(()),
            _ if dtype == DType::F16 => self.check_type(dtype, &[("u32", 1), ("f16", 1)]),
            _ if dtype == DType::Bf16 => self.check_type(dtype, &[("u32", 1)]),
            _ if dtype.bytes() < 4 => Err(format!(
                "is a table, whose elements must have 32 or 64 bits or be f16 or bf16, but it is given {dtype}"
            )),
            _ => self.check_type(dtype, spellings(dtype)),
        }
    }

    fn check_type(&self, dtype: DType, allowed: &[(&str, usize)]) -> Result<(), String> {
        if allowed.contains(&(self.scalar, self.lanes)) {
            return Ok(());
        }
        let allowed: Vec<_> = allowed.iter().copied().map(spell).collect();
        Err(format!(
            "is declared as {}, but it is given {dtype}, which needs {}",
            spell((self.scalar, self.lanes)),
            allowed.join(" or ")
        ))
    }
}
