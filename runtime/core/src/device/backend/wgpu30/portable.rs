//! Finds what a device can't compute in a user's WGSL, which is valid as far as naga knows.

use wgpu::Features;
use wgpu::naga::common::wgsl::TryToWgsl;
use wgpu::naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use wgpu::naga::{Expression, Handle, MathFunction, Module, Scalar, ScalarKind, Span};

/// Where the source is at fault, if that is known, and why.
pub(super) type Refusal = (Option<Span>, String);

/// The types that need a feature.
const OPTIONAL_TYPES: [(&str, Capabilities, Features); 3] = [
    ("f64", Capabilities::FLOAT64, Features::SHADER_F64),
    (
        "a 64-bit integer",
        Capabilities::SHADER_INT64,
        Features::SHADER_INT64,
    ),
    ("f16", Capabilities::SHADER_FLOAT16, Features::SHADER_F16),
];

/// Refuses a type whose feature the device was not opened with.
pub(super) fn check_types(module: &Module, features: Features) -> Result<(), Refusal> {
    for (name, capability, feature) in OPTIONAL_TYPES {
        let mut validator = Validator::new(ValidationFlags::all(), !capability);
        if !features.contains(feature)
            && let Err(error) = validator.validate(module)
        {
            let why = format!(
                "{name} needs the feature {feature}, which the device was opened without; add it \
                 to `required_features` in the builder's `descriptor`"
            );
            return Err((error.spans().last().map(|(span, _)| *span), why));
        }
    }
    Ok(())
}

/// Refuses a built-in function on a type that a shading language does not have it for. naga
/// translates such a call all the same, and a driver then gives any result.
pub(super) fn check_functions(module: &Module, info: &ModuleInfo) -> Result<(), Refusal> {
    for (handle, function) in module.functions.iter() {
        for (call, expression) in function.expressions.iter() {
            let scalar =
                |of: Handle<Expression>| info[handle][of].ty.inner_with(&module.types).scalar();
            let lack = match *expression {
                Expression::Math { fun, arg, .. } => scalar(arg).and_then(|scalar| {
                    let name = format!("`{}`", fun.to_wgsl_for_diagnostics());
                    remedy(fun, scalar).map(|remedy| (name, scalar, remedy))
                }),
                // Vulkan needs `shaderSubgroupExtendedTypes` for these, which wgpu never enables.
                Expression::SubgroupOperationResult { .. } => scalar(call)
                    .filter(|scalar| {
                        scalar.width != 4 && ![Scalar::BOOL, Scalar::F64].contains(scalar)
                    })
                    .map(|scalar| ("subgroup operation".to_owned(), scalar, "use 32 bits")),
                _ => None,
            };
            if let Some((name, scalar, remedy)) = lack {
                let scalar = scalar.to_wgsl_for_diagnostics();
                let why = format!("GPUs have no {name} of {scalar}; {remedy}");
                return Err((Some(function.expressions.get_span(call)), why));
            }
        }
    }
    Ok(())
}

/// What to write in place of `function` of `scalar`, if there is no such thing.
///
/// Only Vulkan has f64, and SPIR-V's `GLSL.std.450` has these functions of 16 and 32 bits alone.
/// Vulkan wants 32 bits for every operation on single bits. No language has an unsigned `sign`.
fn remedy(function: MathFunction, scalar: Scalar) -> Option<&'static str> {
    use MathFunction::*;
    match function {
        Sin | Cos | Tan | Asin | Acos | Atan | Atan2 | Sinh | Cosh | Tanh | Asinh | Acosh
        | Atanh | Exp | Exp2 | Log | Log2 | Pow | Radians | Degrees
            if scalar.width == 8 =>
        {
            Some("convert the argument to f32, or compute it from arithmetic in f64")
        }
        CountLeadingZeros | CountTrailingZeros | CountOneBits | ReverseBits | FirstLeadingBit
        | FirstTrailingBit | ExtractBits | InsertBits
            if scalar.width != 4 =>
        {
            Some("apply it to words of 32 bits")
        }
        // naga 30 gives the exponent the width of the float, where SPIR-V wants 32 bits.
        Frexp if scalar.width != 4 => Some("convert the argument to f32, or take its bits apart"),
        Sign if scalar.kind == ScalarKind::Uint => Some("take the `min` with 1"),
        _ => None,
    }
}
