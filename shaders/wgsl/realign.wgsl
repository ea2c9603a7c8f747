// Copies bytes between any two alignments, one destination word for each invocation.

struct Phases {
    source: u32,
    destination: u32,
    // How many bytes of the last word lie before the end of the range; 0 stands for all four.
    tail: u32,
    unused: u32,
}

@group(0) @binding(0) var<storage, read_write> destination: array<u32>;
// Word 0 and two words past the end are slack, so that no read needs a guard.
@group(0) @binding(1) var<storage, read> source: array<u32>;
@group(0) @binding(2) var<uniform> phases: Phases;

const ALL_BYTES = 0xffffffffu;

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) invocation: vec3u) {
    let word = invocation.x;
    let words = arrayLength(&destination);
    if word >= words {
        return;
    }

    let lead_bytes = 4u + phases.source - phases.destination;
    let first = word + lead_bytes / 4u;
    let shift = 8u * (lead_bytes % 4u);
    // Two shifts, because one of 32 bits would shift by nothing.
    var value = (source[first] >> shift) | ((source[first + 1u] << 1u) << (31u - shift));

    let keep_head = select(0u, ~(ALL_BYTES << (8u * phases.destination)), word == 0u);
    let has_tail = word == words - 1u && phases.tail != 0u;
    let keep = keep_head | select(0u, ALL_BYTES << (8u * phases.tail), has_tail);
    if keep != 0u {
        value = (value & ~keep) | (destination[word] & keep);
    }
    destination[word] = value;
}
