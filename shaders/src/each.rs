//! The entry point that calls a user's function `each` once for every element.
//!
//! It is appended to the user's source, so that an error's line is the user's own. Every name
//! that it declares, but for `global_index`, starts with `allfold_`.

use allfold_plan::DType;

use crate::arithmetic::wgsl;
use crate::tree::LAUNCH_WORKGROUP_SIZE;

/// What a user's source may refer to.
pub const EACH_PRELUDE: &str = "
var<private> allfold_index: vec2<u32>;
fn global_index() -> vec2<u32> { return allfold_index; }
";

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

    fn wgsl_type(&self) -> String {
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

    /// The parameter's value, given an expression with the element's bits at the bottom.
    fn unpacked(&self, bits: &str) -> String {
        let spare = 32 - 8 * self.dtype.bytes();
        let value = match self.dtype {
            DType::F16 => format!("bitcast<f32>(allfold_f16_widen({bits}))"),
            DType::Bf16 => format!("bitcast<f32>({bits} << 16u)"),
            DType::I8 | DType::I16 => format!("bitcast<i32>({bits} << {spare}u) >> {spare}u"),
            _ => format!("({bits} << {spare}u) >> {spare}u"),
        };
        format!("{}({value})", self.scalar)
    }

    /// The element's bits at the bottom of a word, and anything above them.
    fn packed(&self, value: &str) -> String {
        match self.dtype {
            DType::F16 | DType::Bf16 => {
                format!("allfold_{}_narrow(bitcast<u32>(f32({value})))", self.dtype)
            }
            _ => format!("bitcast<u32>({value})"),
        }
    }
}

/// The text to append to a user's source and [`EACH_PRELUDE`]. With `returns`, the function's
/// result replaces the first parameter's element.
///
/// The parameters that are not values have read-write bindings from `first_binding` on, and a
/// uniform of 16-byte slots follows them. Its first slot is the 64-bit global index of the first
/// element, and the count. Then each parameter has one: its value, or its first element's index
/// in its binding.
pub fn each_source(parameters: &[Parameter], returns: bool, first_binding: usize) -> String {
    let [mut globals, mut slots, mut loads, mut stores] = [const { String::new() }; 4];
    let (mut arguments, mut binding) = (Vec::new(), first_binding);
    for (number, parameter) in parameters.iter().enumerate() {
        let value = format!("allfold_value{number}");
        let writes = parameter.is_pointer || (returns && number == 0);
        slots += &format!("    slot{number}: {},\n", parameter.uniform_type());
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
    let converts = |p: &Parameter| matches!(p.dtype, DType::F16 | DType::Bf16);
    if parameters.iter().any(converts) {
        globals += wgsl!("each_halves")[0];
    }
    let result = if returns { "allfold_value0 = " } else { "" };
    format!(
        "struct allfold_Launch {{\n    first: vec2<u32>,\n    count: u32,\n    unused: u32,\n{slots}}}\n\
         @group(0) @binding({binding}) var<uniform> allfold_launch: allfold_Launch;\n\
         {globals}\n\
         @compute @workgroup_size({LAUNCH_WORKGROUP_SIZE})\n\
         fn {EACH_ENTRY_POINT}(@builtin(global_invocation_id) invocation: vec3<u32>) {{\n    \
             if invocation.x >= allfold_launch.count {{ return; }}\n    \
             let low = allfold_launch.first.x + invocation.x;\n    \
             allfold_index = vec2(low, allfold_launch.first.y + u32(low < invocation.x));\n\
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
            let given = match parameter.is_packed() {
                true => parameter.unpacked(&format!("{slot}.x")),
                false => format!("{slot}.{}", &"xyzw"[..parameter.lanes]),
            };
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
