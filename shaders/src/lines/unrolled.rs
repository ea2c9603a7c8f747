//! The WGSL function `work` for one block. It has no loop and stores last, so that all its loads can
//! be in flight at once.

use std::ops::Range;

use allfold_plan::{Block, Job, TreeKernel, tree_split};

use super::arithmetic::partial;
use super::memory::Memory;
use crate::Parameter;

/// An element's place in a block: its line and its position.
type Place = (u32, u32);

pub(super) fn work(memory: &Memory<'_>, block: Block) -> String {
    let mut writer = Writer {
        memory,
        block,
        text: String::new(),
    };
    writer.load();
    let stores = match memory.kernel.job {
        Job::Fold => writer.fold(),
        _ => writer.scan(),
    };
    let slots =
        (0..memory.kernel.fold.slots()).map(|at| format!("select(a.v{at}, b.v{at}, takes_b)"));
    format!(
        "fn either(a: Partial, b: Partial, takes_b: bool) -> Partial {{ return {}; }}\n\
         fn work(line: u32, run: u32, is_live: bool) {{\n    \
         forget_doubts();\n    \
         let first = run * grid.run;\n    \
         let count = grid.positions - first;\n    \
         let at = input_index(line, first);\n\
         {}    if is_live && !is_doubtful() {{\n{stores}    }}\n    \
         if is_live && is_doubtful() {{\n        \
         for (var own = 0u; own < BLOCK_LINES; own++) {{ work_exactly(line + own, run); }}\n    }}\n}}\n",
        partial(slots),
        writer.text,
    )
}

struct Writer<'a> {
    memory: &'a Memory<'a>,
    block: Block,
    text: String,
}

/// The name of the partial result of some positions of a line.
fn subtree(line: u32, positions: &Range<u32>) -> String {
    format!("x{line}_{}_{}", positions.start, positions.end)
}

impl Writer<'_> {
    fn define(&mut self, name: &str, value: &str) {
        self.text += &format!("    let {name} = {value};\n");
    }

    /// All places, as *strips* of neighbours in memory, each with the offset of its first.
    fn strips(&self) -> Vec<(String, Vec<Place>)> {
        let Block {
            lines,
            run,
            line_step,
            ..
        } = self.block;
        let of_position = move |position| (0..lines).map(move |line| (line, position));
        let Some(position_step) = self.block.position_step else {
            let strip = |at| {
                (
                    format!("{at}u * grid.position_step"),
                    of_position(at).collect(),
                )
            };
            return (0..run).map(strip).collect();
        };
        let mut places = Vec::from_iter((0..run).flat_map(of_position));
        places.sort_by_key(|(line, position)| line * line_step + position * position_step);
        vec![("0u".to_owned(), places)]
    }

    /// Defines the subtree of each single position.
    fn load(&mut self) {
        let (memory, loads_vectors) = (self.memory, self.block.loads_vectors);
        for (strip, (offset, places)) in self.strips().into_iter().enumerate() {
            self.define(&format!("at{strip}"), &format!("at + {offset}"));
            for (number, array) in memory.arrays().filter(|_| loads_vectors) {
                let count = (TreeKernel::VECTOR_BYTES / array.dtype.bytes()) as usize;
                let start = format!("start{number}_{strip}");
                self.define(
                    &start,
                    &format!("(allfold_launch.slot{number}.x + at{strip}) / {count}u"),
                );
                for vector in 0..places.len() / count {
                    let load = format!("loaded(array{number}[{start} + {vector}u])");
                    self.define(&format!("v{number}_{strip}_{vector}"), &load);
                }
            }
            for (index, (line, position)) in places.into_iter().enumerate() {
                let at = format!("at{strip} + {index}u");
                let bits = |number, array: &Parameter| {
                    let bytes = array.dtype.bytes() as usize;
                    let (vector, word) = (index * bytes / 16, index * bytes % 16 / 4);
                    let words = &"xyzw"[word..][..bytes.div_ceil(4)];
                    match (loads_vectors, index * bytes % 4) {
                        (false, _) => format!("bits{number}({at})"),
                        (_, 0) => format!("v{number}_{strip}_{vector}.{words}"),
                        (_, byte) => format!("v{number}_{strip}_{vector}.{words} >> {}u", 8 * byte),
                    }
                };
                let partial = match memory.kernel.input {
                    None => format!("input_partial({at}, 0u)"),
                    Some(_) => {
                        let value = memory.value_at(&at, bits);
                        format!("quick_leaf({value}, whole_position(first + {position}u))")
                    }
                };
                let name = subtree(line, &(position..position + 1));
                // What lies beyond a line's end could be anything, and must not cause doubts.
                match self.block.is_ragged && position > 0 {
                    true => self.define(
                        &name,
                        &format!("either(Partial(), {partial}, {position}u < count)"),
                    ),
                    false => self.define(&name, &partial),
                }
                self.text += &format!("    quick_watch_partial({name});\n");
            }
        }
    }

    /// Defines the subtree of `positions`, and all below it.
    fn join(&mut self, line: u32, positions: Range<u32>) {
        if positions.len() == 1 {
            return;
        }
        let split = tree_split(positions.len()) as u32;
        let (middle, end) = (positions.start + split, positions.end);
        let halves = [positions.start..middle, middle..end];
        let [left, right] = halves.each_ref().map(|half| subtree(line, half));
        halves.into_iter().for_each(|half| self.join(line, half));
        let shares = match self.block.is_ragged || end == self.block.run {
            true => format!("shares_at({}u, first + {end}u)", split.ilog2()),
            false => "HALVES".to_owned(),
        };
        let mut joined = format!("quick_join({left}, {right}, {shares})");
        if self.block.is_ragged {
            joined = format!("either({left}, {joined}, {middle}u < count)");
        }
        self.define(&subtree(line, &positions), &joined);
    }

    /// The statements that store each line's fold.
    fn fold(&mut self) -> String {
        let (lines, whole) = (self.block.lines, 0..self.block.run);
        let store = |line| {
            self.join(line, whole.clone());
            let total = subtree(line, &whole);
            format!("        write_result(upper_index(line + {line}u, run), {total});\n")
        };
        (0..lines).map(store).collect()
    }

    /// The statements that store each position's prefix sum.
    fn scan(&mut self) -> String {
        let Block { lines, run, .. } = self.block;
        let prefix = |line: u32, end: u32| format!("before{line}_{end}");
        for line in 0..lines {
            self.join(line, 0..run);
            self.define(
                &prefix(line, 0),
                &format!("carry_before(line + {line}u, run)"),
            );
            self.text += &format!("    quick_watch_partial(one({}));\n", prefix(line, 0));
            for end in 1..=run {
                let start = end & (end - 1);
                let last = subtree(line, &(start..end));
                let mut sum = format!("quick_add({}, {last}.v0)", prefix(line, start));
                if end == run {
                    sum = format!("carry_after(line + {line}u, run, {sum})");
                }
                self.define(&prefix(line, end), &sum);
            }
        }
        let shift = u32::from(self.memory.kernel.job == Job::Scan);
        let count = match self.block.stores_vectors {
            true => (TreeKernel::VECTOR_BYTES / self.memory.kernel.fold.value.bytes()) as usize,
            false => 1,
        };
        let mut stores = String::new();
        for (strip, (_, places)) in self.strips().into_iter().enumerate() {
            for (index, places) in places.chunks(count).enumerate() {
                let sums = places
                    .iter()
                    .map(|&(line, position)| prefix(line, position + shift));
                let store = match count {
                    1 => format!(
                        "write_result(at{strip} + {index}u, one({}));",
                        String::from_iter(sums)
                    ),
                    _ => format!(
                        "output[(grid.output_lead + at{strip}) / {count}u + {index}u] = stored(vec4u({}));",
                        Vec::from_iter(sums.map(|sum| format!("finished({sum})"))).join(", ")
                    ),
                };
                stores += &match self.block.is_ragged {
                    true => format!("        if {}u < count {{ {store} }}\n", places[0].1),
                    false => format!("        {store}\n"),
                };
            }
        }
        stores
    }
}
