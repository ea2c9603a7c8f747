//! The entry point that calls a user's function `each` once for every element.
//!
//! It is appended to the user's source, so that an error's line is the user's own. Every name
//! that it declares, but for the helpers, starts with `allfold_`.

use allfold_plan::DType;

use crate::arithmetic::wgsl;
use crate::tree::LAUNCH_WORKGROUP_SIZE;

/// The functions that a user's source may call, each with its name. One that the source declares
/// itself is left out.
pub const EACH_HELPERS: [(&str, &str); 8] = [
    ("global_index", "() -> vec2<u32> { return allfold_index; }"),
    ("local_index", "() -> u32 { return allfold_local; }"),
    (
        "local_row",
        "() -> u32 { return allfold_local / allfold_rows.z; }",
    ),
    (
        "global_row",
        "() -> vec2<u32> {
            let low = allfold_rows.x + allfold_local / allfold_rows.z;
            return vec2(low, allfold_rows.y + u32(low < allfold_rows.x));
        }",
    ),
    (
        "column",
        "() -> u32 { return allfold_local % allfold_rows.z; }",
    ),
    ("row_length", "() -> u32 { return allfold_rows.z; }"),
    (
        "f16_at",
        "(word: u32, index: u32) -> f32 {
            return bitcast<f32>(allfold_f16_widen(word >> (index % 2u * 16u)));
        }",
    ),
    (
        "bf16_at",
        "(word: u32, index: u32) -> f32 {
            return bitcast<f32>((word >> (index % 2u * 16u)) << 16u);
        }",
    ),
];

/// What follows a user's source: those of [`EACH_HELPERS`] that are `wanted`, and all that they need.
pub fn each_prelude(wanted: impl Fn(&str) -> bool) -> String {
    let helpers = EACH_HELPERS.iter().filter(|(name, _)| wanted(name));
    let helpers: String = helpers
        .map(|(name, rest)| format!("fn {name}{rest}\n"))
        .collect();
    format!(
        "var<private> allfold_index: vec2<u32>;\n\
         var<private> allfold_local: u32;\n\
         var<private> allfold_rows: vec4<u32>;\n\
         {helpers}{SMALL_FLOATS}"
    )
}

pub(crate) const SMALL_FLOATS: &str = wgsl!("each_small_floats")[0];

/// Gives the prelude the place of the element at an index within the launch.
pub(crate) const LOCATE: &str = "
fn allfold_locate(at: u32) {
    let low = allfold_launch.first.x + at;
    allfold_index = vec2(low, allfold_launch.first.y + u32(low < at));
    allfold_local = allfold_launch.local + at;
    allfold_rows = allfold_launch.rows;
}
";

/// The members of the uniform that say where the launch is, and that have the `parameters`.
pub(crate) fn uniform_members(parameters: &[Parameter]) -> String {
    let slot = |(number, parameter): (_, &Parameter)| {
        format!("    slot{number}: {},\n", parameter.uniform_type())
    };
    let slots: String = parameters.iter().enumerate().map(slot).collect();
    format!(
        "    first: vec2<u32>,\n    count: u32,\n    local: u32,\n    rows: vec4<u32>,\n{slots}"
    )
}

/// The bits of an f32, an i32 or a u32, given an expression with those of an element at the bottom.
pub(crate) fn widened_bits(dtype: DType, bits: &str) -> String {
    let spare = 32 - 8 * dtype.bytes();
    match dtype {
        _ if spare == 0 => bits.to_owned(),
        DType::Bf16 => format!("({bits} << 16u)"),
        _ if dtype.is_float() => format!("allfold_{dtype}_widen({bits})"),
        DType::I8 | DType::I16 => {
            format!("bitcast<u32>(bitcast<i32>({bits} << {spare}u) >> {spare}u)")
        }
        _ => format!("(({bits} << {spare}u) >> {spare}u)"),
    }
}

/// The entry point in [`each_source`].
pub const EACH_ENTRY_POINT: &str = "allfold_main";

/// Where a parameter's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The invocation's own element of a binding.
    Element,
    /// The one element of a binding.
    Scalar,
    /// The uniform.
    Value,
}

/// One parameter of `each`, with its argument.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Where the argument is.
    pub source: Source,
    /// The argument's type in memory.
    pub dtype: DType,
    /// The parameter's scalar type, in WGSL.
    pub scalar: &'static str,
    /// How many of those it has.
    pub lanes: usize,
    /// Whether it is a pointer.
    pub is_pointer: bool,
}

impl Parameter {
    /// Whether the argument shares its word with others.
    fn is_packed(&self) -> bool {
        self.dtype.bytes() < 4
    }

    pub(crate) fn wgsl_type(&self) -> String {
        match self.lanes {
            1 => self.scalar.to_owned(),
            lanes => format!("vec{lanes}<{}>", self.scalar),
        }
    }

    /// The type of its 16 bytes in the uniform. GLSL would not honour `@align`.
    fn uniform_type(&self) -> String {
        match self.scalar {
            _ if self.source != Source::Value || self.is_packed() => "vec4<u32>".to_owned(),
            wide @ ("f64" | "i64" | "u64") => format!("vec2<{wide}>"),
            scalar => format!("vec4<{scalar}>"),
        }
    }

    /// The parameter's value, given an expression with the bits of an element of up to 32 at the bottom.
    pub(crate) fn unpacked(&self, bits: &str) -> String {
        let kind = match (self.dtype.is_float(), self.dtype.is_signed_integer()) {
            (true, _) => "f32",
            (_, true) => "i32",
            _ => "u32",
        };
        format!(
            "{}(bitcast<{kind}>({}))",
            self.scalar,
            widened_bits(self.dtype, bits)
        )
    }

    /// The value of parameter `number`, which is in the uniform.
    pub(crate) fn given(&self, number: usize) -> String {
        match self.is_packed() {
            true => self.unpacked(&format!("allfold_launch.slot{number}.x")),
            false => format!("allfold_launch.slot{number}.{}", &"xyzw"[..self.lanes]),
        }
    }

    /// The element's bits at the bottom of a word, and anything above them.
    fn packed(&self, value: &str) -> String {
        match self.dtype.is_float() {
            true => format!("allfold_{}_narrow(bitcast<u32>(f32({value})))", self.dtype),
            false => format!("bitcast<u32>({value})"),
        }
    }
}

/// The text to append to a user's source and [`each_prelude`]. With `returns`, the function's
/// result replaces the first parameter's element.
///
/// The parameters that are not values have read-write bindings from `first_binding` on, and a
/// uniform of 16-byte slots follows them. The first has the 64-bit global index of the first
/// element, the count, and that element's index in its shard. The second has the 64-bit number of
/// the shard's first row, and the length of a row. Then each parameter has one: its value, or its
/// first element's index in its binding.
pub fn each_source(parameters: &[Parameter], returns: bool, first_binding: usize) -> String {
    let [mut globals, mut loads, mut stores] = [const { String::new() }; 3];
    let (mut arguments, mut binding) = (Vec::new(), first_binding);
    for (number, parameter) in parameters.iter().enumerate() {
        let value = format!("allfold_value{number}");
        let writes = parameter.is_pointer || (returns && number == 0);
        if parameter.source != Source::Value {
            let stored = match parameter.is_packed() {
                true if writes => "atomic<u32>".to_owned(),
                true => "u32".to_owned(),
                false => parameter.wgsl_type(),
            };
            globals += &format!(
                "@group(0) @binding({binding}) \
                 var<storage, read_write> allfold_array{number}: array<{stored}>;\n"
            );
            binding += 1;
        }
        let (load, store) = access(parameter, number, writes);
        loads += &load;
        if writes {
            stores += &store;
        }
        arguments.push(format!(
            "{}{value}",
            ["", "&"][usize::from(parameter.is_pointer)]
        ));
    }
    let members = uniform_members(parameters);
    let result = if returns { "allfold_value0 = " } else { "" };
    format!(
        "struct allfold_Launch {{\n{members}}}\n\
         @group(0) @binding({binding}) var<uniform> allfold_launch: allfold_Launch;\n\
         {globals}{LOCATE}\n\
         @compute @workgroup_size({LAUNCH_WORKGROUP_SIZE})\n\
         fn {EACH_ENTRY_POINT}(@builtin(global_invocation_id) invocation: vec3<u32>) {{\n    \
             if invocation.x >= allfold_launch.count {{ return; }}\n    \
             allfold_locate(invocation.x);\n\
             {loads}    {result}each({});\n{stores}}}\n",
        arguments.join(", "),
    )
}

/// The statements that load parameter `number` into its variable, and those that store it.
fn access(parameter: &Parameter, number: usize, writes: bool) -> (String, String) {
    let (array, slot) = (
        format!("allfold_array{number}"),
        format!("allfold_launch.slot{number}"),
    );
    let value = format!("allfold_value{number}");
    let index = match parameter.source {
        Source::Element => format!("({slot}.x + invocation.x)"),
        Source::Scalar => format!("{slot}.x"),
        Source::Value => {
            let given = parameter.given(number);
            return (format!("    let {value} = {given};\n"), String::new());
        }
    };
    if !parameter.is_packed() {
        return (
            format!("    var {value} = {array}[{index}];\n"),
            format!("    {array}[{index}] = {value};\n"),
        );
    }
    let bits = 8 * parameter.dtype.bytes();
    let word = format!("{array}[{index} / {}u]", 32 / bits);
    let shift = format!("({index} % {}u * {bits}u)", 32 / bits);
    let (old, mask) = (format!("allfold_bits{number}"), (1u32 << bits) - 1);
    let loaded = match writes {
        true => format!("atomicLoad(&{word})"),
        false => word.clone(),
    };
    // Inverting only its own bits lets an invocation share a word with others, at any alignment.
    (
        format!(
            "    let {old} = {loaded} >> {shift};\n    var {value} = {};\n",
            parameter.unpacked(&old)
        ),
        format!(
            "    atomicXor(&{word}, (({old} ^ {}) & {mask}u) << {shift});\n",
            parameter.packed(&value)
        ),
    )
}
