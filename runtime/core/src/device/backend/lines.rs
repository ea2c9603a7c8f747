//! The launch of a kernel on lines, as every backend takes it.

use allfold_plan::{Grid, LineKernel};
use smallvec::SmallVec;

use super::Traits;
use super::program::{Binding, Constants, Launch, Program};

/// The most values that an invocation takes on a software driver, where starting one costs as much as
/// hundreds of loads. Exact arithmetic takes up to six turns of a loop for each, and lavapipe ends an
/// invocation's loops after 65,535.
const SOFTWARE_VALUES: u32 = 8192;

/// It still leaves the driver's threads this many invocations to share.
const SOFTWARE_INVOCATIONS: u32 = 2048;

/// The arguments of a user's function for one piece of a shard, or the one array that a kernel reads.
#[derive(Clone, Default)]
pub(crate) struct Inputs<'a> {
    pub(crate) bindings: SmallVec<[Binding<'a>; 3]>,
    /// As [`Script::link`](super::program::Script::link) describes them.
    pub(crate) constants: Constants,
}

/// All that a kernel on lines is given.
pub(crate) struct Sweep<'a, 'i> {
    pub(crate) kernel: LineKernel,
    pub(crate) grid: Grid,
    /// It has no use for these if it reads partial results.
    pub(crate) inputs: &'i Inputs<'a>,
    pub(crate) scratch: Binding<'a>,
    pub(crate) output: Option<Binding<'a>>,
}

impl<'a> Sweep<'a, '_> {
    pub(crate) fn launch(mut self, program: Program, traits: &Traits) -> Launch<'a> {
        let items = self.grid.items(&self.kernel);
        let turns = match self.kernel.block.filter(|_| traits.on_host_cores) {
            Some(block) => {
                (items / SOFTWARE_INVOCATIONS).min(SOFTWARE_VALUES / (block.lines * block.run))
            }
            None => 1,
        };
        self.grid.turns = turns.max(u64::from(items).div_ceil(traits.max_invocations) as u32);
        let mut constants = Constants::from_slice(&self.grid.slots(self.kernel.fold.value));
        let mut bindings = SmallVec::new();
        match self.kernel.input {
            Some(_) => {
                bindings.clone_from(&self.inputs.bindings);
                constants.extend_from_slice(&self.inputs.constants);
            }
            None => constants.extend([[0; 4]; 2]),
        }
        bindings.push(self.scratch);
        bindings.extend(self.output.filter(|_| self.kernel.output.is_some()));
        Launch {
            program,
            bindings,
            constants,
            items: items.div_ceil(self.grid.turns),
        }
    }
}
