//! The kernels of sharded arrays, as every backend offers them.

use std::any::Any;
use std::sync::Arc;

use allfold_plan::{Aggregate, DType, LineKernel, TreeKernel};
use smallvec::SmallVec;

use super::{Span, Traits};
use crate::Result;

/// A kernel that is ready to launch on the device that compiled it.
pub(crate) type Program = Arc<dyn Any + Send + Sync>;

/// A range that a kernel binds. It starts at a multiple of [`allfold_plan::BIND_ALIGNMENT`], is a
/// whole number of words, and is one that [`super::DeviceMemory::can_bind`].
#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    pub(crate) start: Span<'a>,
    pub(crate) bytes: u64,
}

/// The 16-byte slots of a launch's uniform.
pub(crate) type Constants = SmallVec<[[u32; 4]; 4]>;

/// One run of a program, on the user's memory and on scratch.
pub(crate) struct Launch<'a> {
    pub(crate) program: Program,
    pub(crate) bindings: SmallVec<[Binding<'a>; 3]>,
    pub(crate) constants: Constants,
    /// Its tiles, at most [`max_tiles`], or a script's invocations.
    pub(crate) items: u32,
}

/// The most tiles of one launch.
pub(crate) fn max_tiles(traits: &Traits) -> u64 {
    traits.max_invocations / TreeKernel::TILE_INVOCATIONS
}

/// The tiles that a tree kernel folds.
pub(crate) struct Tiles<'a> {
    /// Each input, and where the first tile starts in it.
    pub(crate) inputs: SmallVec<[(Binding<'a>, u64); 2]>,
    pub(crate) count: u64,
    /// The index that the first tile's first element is to have.
    pub(crate) first_index: u64,
    /// The output, and how many partial results in it come before the first tile's.
    pub(crate) output: (Binding<'a>, u64),
}

impl<'a> Tiles<'a> {
    /// The launch of a program from [`super::Device::prepare_tree`].
    pub(crate) fn launch(&self, program: Program, aggregate: Aggregate) -> Launch<'a> {
        let (order, starts) = (aggregate.key_order(), [0, self.inputs.len() - 1]);
        let [x_start, y_start] = starts.map(|input| self.inputs[input].1);
        let [flip, negative_flip, infinity] =
            [order.flip, order.negative_flip, order.infinity].map(|mask| mask >> 32);
        let constants = [
            [x_start, y_start, self.count, self.output.1],
            [flip, negative_flip, infinity, self.first_index],
        ];
        let bindings = [&self.output].into_iter().chain(&self.inputs);
        Launch {
            program,
            bindings: bindings.map(|&(binding, _)| binding).collect(),
            constants: (constants.iter().map(|slot| slot.map(|word| word as u32))).collect(),
            items: self.count as u32,
        }
    }
}

/// A tree kernel, and the aggregate that it serves.
pub(crate) type TreeUse = (TreeKernel, Aggregate);

/// The shape of one argument of a user's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Shape {
    /// A sharded array.
    Elements(DType),
    /// A buffer on each rank.
    Buffer { dtype: DType, is_single: bool },
    /// So many values from the host.
    Values(DType, usize),
}

impl Shape {
    pub(crate) fn dtype(self) -> DType {
        let (Self::Elements(dtype) | Self::Buffer { dtype, .. } | Self::Values(dtype, _)) = self;
        dtype
    }
}

/// A user's WGSL, checked against one device.
pub(crate) trait Script: Send + Sync {
    /// Whether [`link`](Self::link) already has its answer, or with a kernel [`link_map`](Self::link_map).
    fn is_linked(&self, shapes: &[Shape], kernel: Option<LineKernel>) -> bool;

    /// Its program for arguments of these shapes. The error says which does not fit.
    ///
    /// The bindings are the tables, and then the other arguments that are in memory. The constants
    /// are two slots that say where the launch is, and one for each argument before the tables: a
    /// value, or the first element's index in the binding.
    fn link(&self, shapes: &[Shape]) -> Result<Program>;

    /// The program of `kernel` that reads what the function returns for such arguments.
    fn link_map(&self, shapes: &[Shape], kernel: LineKernel) -> Result<Program>;

    /// Requires that it only reads such arguments, and returns a `dtype`.
    fn check_map(&self, shapes: &[Shape], dtype: DType) -> Result<()>;

    fn outline(&self) -> &Outline;
}

/// What a script does, whatever its arguments.
pub(crate) struct Outline {
    /// Whether a run writes each argument.
    pub(crate) writes: Vec<bool>,
    /// The last arguments are bound whole, by the user's own declarations. This is the size of
    /// each one's entries.
    pub(crate) table_strides: Vec<u64>,
    /// The most elements that one submit may have.
    pub(crate) max_elements: u64,
    pub(crate) has_loop: bool,
    /// Whether it is short and has no loop, so that copies of it may run on any values at all.
    pub(crate) can_unroll: bool,
    /// Whether it asks for an element's place in its shard, which has 32 bits.
    pub(crate) is_local: bool,
}
