// The sums behind an average, with no upper limit to their exponents. The generator defines
// `SCALE`, and f32_avg.wgsl or f64_avg.wgsl the `float_` functions and `FLOAT_` constants.

// Where `is_scaled` is set, a value is `bits` times 2^`SCALE`. It is set only for a value that is
// too large for a float or is not finite.
struct Unbounded {
    bits: vec4u,
    is_scaled: vec4<bool>,
}

// What scaling adds to the word that has the exponent.
const SCALE_STEP = FLOAT_EXPONENT_ONE * SCALE;

fn all_finite(x: vec4u) -> bool {
    return all(float_exponent(x) != FLOAT_SPECIAL);
}

// What would not stay normal becomes zero: it is far below the last place of the other operand.
fn scaled_down(x: vec4u) -> vec4u {
    let exponent = float_exponent(x);
    return select(select(x - SCALE_STEP, vec4(0u), exponent <= vec4(SCALE)), x, exponent == FLOAT_SPECIAL);
}

// The nearest floats. No scaled value is subnormal.
fn unbounded_round(x: Unbounded) -> vec4u {
    let exponent = float_exponent(x.bits);
    let infinity = (x.bits & FLOAT_SIGN) | (FLOAT_EXPONENT_ONE * FLOAT_SPECIAL);
    let raised = select(x.bits + SCALE_STEP, infinity, exponent + SCALE >= FLOAT_SPECIAL);
    return select(x.bits, raised, x.is_scaled & (exponent != vec4(0u)) & (exponent != FLOAT_SPECIAL));
}

fn unbounded_element(x: vec4u) -> Unbounded {
    return Unbounded(x, vec4(false));
}

// From the two planes of partial results.
fn unbounded_partial(rounded: vec4u, scaled: vec4u) -> Unbounded {
    let is_scaled = float_exponent(rounded) == FLOAT_SPECIAL;
    return Unbounded(select(rounded, scaled, is_scaled), is_scaled);
}

// Each sum is scaled by itself, and only if an operand is in the top binade or beyond. So a tiny
// value keeps all its bits beside huge ones that cancel.
fn unbounded_add(a: Unbounded, b: Unbounded) -> Unbounded {
    let is_top = max(float_exponent(a.bits), float_exponent(b.bits)) >= FLOAT_SPECIAL - 1u;
    let is_huge = a.is_scaled | b.is_scaled | is_top;
    let sum = float_add(
        select(a.bits, scaled_down(a.bits), is_huge & !a.is_scaled),
        select(b.bits, scaled_down(b.bits), is_huge & !b.is_scaled),
    );
    let exponent = float_exponent(sum);
    let fits = exponent + SCALE < FLOAT_SPECIAL;
    return Unbounded(select(sum, sum + SCALE_STEP, is_huge & fits & (exponent != vec4(0u))), is_huge & !fits);
}

// The nearest floats to the quotients by `RANKS`.
fn unbounded_divide(x: Unbounded) -> vec4u {
    return unbounded_round(Unbounded(float_divide(x.bits), x.is_scaled));
}
