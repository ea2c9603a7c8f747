// What every kernel on lines has. The generator adds the bindings, the arithmetic, and `work`.

// As `allfold_plan::Grid` gives it.
struct Grid {
    lines: u32,
    positions: u32,
    run: u32,
    runs: u32,
    start: u32,
    line_step: u32,
    position_step: u32,
    turns: u32,
    upper_start: u32,
    upper_line_step: u32,
    upper_position_step: u32,
    carries: u32,
    first_position: vec2u,
    output_lead: u32,
    unused: u32,
}

// A statistic has the first few of these, and compilers drop the others.
struct Partial {
    v0: Value,
    v1: Value,
    v2: Value,
    v3: Value,
    v4: Value,
    v5: Value,
}

fn three(a: Value, b: Value, c: Value) -> Partial {
    return Partial(a, b, c, Value(), Value(), Value());
}

fn two(a: Value, b: Value) -> Partial {
    return three(a, b, Value());
}

fn one(a: Value) -> Partial {
    return two(a, Value());
}

var<private> grid: Grid;

// Zero, but no compiler can know it. See `fenced` in float/f32.wgsl.
var<private> opaque_zero: u32;

fn input_index(line: u32, position: u32) -> u32 {
    return grid.start + line * grid.line_step + position * grid.position_step;
}

fn upper_index(line: u32, run: u32) -> u32 {
    return grid.upper_start + line * grid.upper_line_step + run * grid.upper_position_step;
}

fn whole_position(position: u32) -> U64 {
    return u64_add(grid.first_position, U64(position, 0u));
}

// Those of a join at `level` whose subtrees end before position `end`.
fn shares_at(level: u32, end: u32) -> vec4u {
    return select(HALVES, allfold_launch.shares[level], end >= grid.positions);
}

// Neighbouring items are neighbours in memory: runs of a row, or columns.
@compute @workgroup_size(WORKGROUP_SIZE)
fn main(@builtin(global_invocation_id) invocation: vec3u, @builtin(workgroup_id) workgroup: vec3u) {
    opaque_zero = workgroup.z;
    grid = allfold_launch.grid;
    read_scalars();
    let items = grid.lines / BLOCK_LINES * grid.runs;
    let is_along = grid.position_step == 1u;
    let period = select(grid.lines / BLOCK_LINES, grid.runs, is_along);
    let first = invocation.x * grid.turns;
    // Those beyond the end read the last item again, since lavapipe's loads are slower in a branch.
    var outer = min(first, items - 1u) / period;
    var inner = min(first, items - 1u) - outer * period;
    for (var turn = 0u; turn < grid.turns; turn++) {
        work(select(inner, outer, is_along) * BLOCK_LINES, select(outer, inner, is_along), first + turn < items);
        inner += u32(first + turn + 1u < items);
        outer += u32(inner == period);
        inner = select(inner, 0u, inner == period);
    }
}
