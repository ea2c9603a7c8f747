//! The user's own WGSL, run over sharded arrays on every rank.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Layout;
use super::arguments::{Argument, Arguments, List};
use super::pieces::{self, Operand};
use super::submit::submit_kernel;
use crate::device::backend::program::{Launch, Linked, Script, Shape};
use crate::device::backend::{Command, Device};
use crate::memory::claims::Claim;
use crate::memory::member::Member;
use crate::memory::storage::View;
use crate::{Error, ErrorKind, Group, Rank, Result};

/// Your WGSL, ready to run over [`Sharded`](crate::Sharded) arrays on every rank of a group.
///
/// The source has a function `each`, which is called once for every global index. It needs no
/// entry point, bindings or bounds check. Its parameters are the [`Arguments`] of [`run`](Self::run).
///
/// - A value that it returns replaces the element of the first argument. To write several arrays,
///   take a `ptr<function, T>` to each.
/// - `global_index() -> vec2u` is the element's 64-bit global index, the low word first.
/// - f16 and bf16 are seen as `f32`, and integers of 8 and 16 bits as `i32` or `u32`. A 64-bit type
///   is a `vec2u` of its bits, or itself on a device that was opened with the feature for it.
/// - A `@group(0) @binding(n) var<storage>` array is a *table*: a whole buffer on each rank, to
///   index freely. Tables are numbered from 0, and their arguments follow those of `each`.
///
/// ```
/// # let group = allfold::Group::builder().ranks(2).build()?;
/// # if group.ranks()[0].info().kind() == allfold::DeviceKind::Cpu { return Ok(()); }
/// let pixels = group.shard(&[10u8, 20, 30, 40, 50])?;
/// let ramp = pixels.zeros_like::<f32>()?;
/// let kernel = group.kernel(
///     "fn each(ramp: ptr<function, f32>, pixel: u32, step: f32) {
///         *ramp = f32(pixel) + step * f32(global_index().x);
///     }",
/// )?;
/// kernel.run((&ramp, &pixels, 0.5f32))?;
/// assert_eq!(ramp.to_vec()?, [10.0, 20.5, 31.0, 41.5, 52.0]);
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel {
    group: Group,
    /// One for each rank of this process.
    scripts: Arc<[Box<dyn Script>]>,
}

impl Group {
    /// Checks `wgsl` for every rank. A mistake in it is an error with its line, and so is a rank
    /// that can't run WGSL, such as the CPU. [`Kernel`] says what to write.
    pub fn kernel(&self, wgsl: &str) -> Result<Kernel> {
        let script = |rank: &Rank| {
            let member = rank.member();
            let script = match &member.device {
                Some(device) => device.load_wgsl(wgsl),
                None => Err(Error::invalid("it can't run WGSL")),
            };
            script.map_err(|error| member.blame(error).context("kernel"))
        };
        Ok(Kernel {
            group: self.clone(),
            scripts: self.ranks().iter().map(script).collect::<Result<_>>()?,
        })
    }
}

impl Kernel {
    /// Calls `each` for every element of the arrays among `arguments`, which are sharded alike.
    ///
    /// The work goes on each rank's queue, behind all that is there, and this does not wait for
    /// it. The first run with arguments of given types compiles the kernel for them. If an
    /// argument is wrong or is in use by a pending call, nothing runs on any rank.
    ///
    /// Within [`Group::run`] it is invalid if this process has several of the kernel's ranks, since
    /// each of their threads would run it on all of them.
    ///
    /// Drivers end a submit that runs for about two seconds, so a long run takes several. If the
    /// source has a loop, each has at most 2^20 elements on a card, and 2^17 on an integrated GPU.
    pub fn run(&self, arguments: impl Arguments) -> Result<()> {
        let mut list = List::default();
        arguments.list(&mut list);
        self.submit(&list.0)
            .map_err(|error| error.context("kernel"))
    }

    fn submit(&self, arguments: &[Argument<'_>]) -> Result<()> {
        let ranks = self.group.ranks();
        let run = ranks[0].handle.runtime.current_run();
        if ranks.len() > 1 && run.is_some_and(|run| run.threads > 1) {
            return Err(Error::invalid(
                "it runs on every rank, so one thread calls it, outside `Group::run`",
            ));
        }
        let layout = self.layout(arguments)?;
        self.group.begin_sharded()?;
        let shapes: Vec<_> = arguments.iter().map(|argument| argument.shape).collect();
        let mut runs = Vec::new();
        for (local, (rank, indices)) in layout.ranks().enumerate() {
            let member = rank.member();
            let script = &self.scripts[local];
            let span =
                (!script.is_linked(&shapes)).then(|| member.compiling(format_args!("kernel")));
            let linked = script.link(&shapes);
            drop(span);
            let run = linked.and_then(|linked| {
                (!indices.is_empty())
                    .then(|| Run::new(member, linked, arguments, local, indices))
                    .transpose()
            });
            runs.extend(run.map_err(|error| member.blame(error))?);
        }
        let mut submits = Vec::from_iter(runs.iter().map(|run| (run.member, run.submits())));
        let mut has_begun = false;
        // The ranks take turns, so that none waits for all of another's submits.
        while !submits.is_empty() {
            for (member, left) in &mut submits {
                let commands = left.pop_front().expect("a run has a piece");
                submit_kernel(member, "kernel", commands).map_err(|error| {
                    match (member.blame(error), has_begun) {
                        // `OutOfMemory` would promise untouched buffers.
                        (error, true) if error.kind() == ErrorKind::OutOfMemory => {
                            Error::device(error).context("after a part of it has run")
                        }
                        (error, _) => error,
                    }
                })?;
                has_begun = true;
            }
            submits.retain(|(_, left)| !left.is_empty());
        }
        Ok(())
    }

    /// The layout of the arrays, once it is known that all memory is on the right ranks.
    fn layout<'a>(&self, arguments: &[Argument<'a>]) -> Result<&'a Layout> {
        let layout = arguments.iter().find_map(|argument| argument.layout);
        let layout = layout.ok_or_else(|| Error::invalid("no argument is a sharded array"))?;
        for (number, argument) in arguments.iter().enumerate() {
            let checked = match argument.shape {
                Shape::Values(..) => continue,
                _ => self.group.check_owns(argument.views.iter().copied()),
            };
            checked
                .and_then(|()| {
                    argument
                        .layout
                        .map_or(Ok(()), |own| layout.check_matches(own))
                })
                .map_err(|error| error.context(format_args!("argument {number}")))?;
        }
        Ok(layout)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel(on {} ranks)", self.group.size())
    }
}

/// One rank's part of a run, with all that it needs.
struct Run<'a> {
    member: &'a Member,
    linked: Linked,
    arguments: &'a [Argument<'a>],
    /// For each argument that is in memory.
    operands: Vec<Option<Operand<'a>>>,
    local: usize,
    indices: Range<u64>,
    /// They end with the last submit: from then on, the queue orders every use of the memory.
    _claims: Vec<Claim>,
}

impl<'a> Run<'a> {
    fn new(
        member: &'a Member,
        linked: Linked,
        arguments: &'a [Argument<'a>],
        local: usize,
        indices: Range<u64>,
    ) -> Result<Self> {
        let (device, parameters) = (member.gpu(), arguments.len() - linked.table_strides.len());
        let views = || arguments.iter().map(|a| a.views.get(local).copied());
        let (mut operands, mut claims) = (Vec::new(), Vec::new());
        for (number, view) in views().enumerate() {
            let mut operand = |view: &'a View| {
                let writes = linked.writes[number];
                claims.extend(view.claim(writes)?);
                let Some(table) = number.checked_sub(parameters) else {
                    return Operand::new(device, view, arguments[number].shape.dtype().bytes());
                };
                check_table(device, view, linked.table_strides[table])?;
                // No launch may bind one buffer both to read and to write.
                let sharers = views().flatten().filter(|other| other.same_memory(view));
                Operand::whole(device, view, !writes && sharers.count() > 1)
            };
            let operand = view.map(&mut operand).transpose();
            operands.push(operand.map_err(|e| e.context(format_args!("argument {number}")))?);
        }
        Ok(Self {
            member,
            linked,
            arguments,
            operands,
            local,
            indices,
            _claims: claims,
        })
    }

    /// The commands of each piece.
    fn submits(&self) -> VecDeque<Vec<Command<'_>>> {
        let parameters = self.arguments.len() - self.linked.table_strides.len();
        let in_memory = (self.operands.iter().enumerate())
            .filter_map(|(number, operand)| Some((number, operand.as_ref()?)));
        let is_array = |&(number, _): &(usize, _)| self.arguments[number].layout.is_some();
        let arrays = in_memory.clone().filter(is_array);
        let tables = in_memory.filter(|&(number, _)| number >= parameters);
        let whole = |number: usize| 0..self.arguments[number].views[self.local].bytes;
        let writes = |&(number, _): &(usize, _)| self.linked.writes[number];

        let (mut submits, mut commands) = (VecDeque::new(), Vec::new());
        let table_bindings: SmallVec<_> = (tables.clone())
            .map(|(number, table)| table.bind(&whole(number), &mut commands).0)
            .collect();
        let len = self.indices.end - self.indices.start;
        let longest = self.linked.max_invocations;
        for piece in pieces::cut(arrays.clone().map(|(_, array)| array), len, longest) {
            let (first, count) = (self.indices.start + piece.start, piece.end - piece.start);
            let mut launch = Launch {
                program: self.linked.program.clone(),
                bindings: table_bindings.clone(),
                constants: smallvec::smallvec![[
                    first as u32,
                    (first >> 32) as u32,
                    count as u32,
                    0
                ]],
                items: count as u32,
            };
            for (argument, operand) in self.arguments[..parameters].iter().zip(&self.operands) {
                let mut slot = argument.value;
                if let Some(operand) = operand {
                    let elements = argument.layout.map_or(0..1, |_| piece.clone());
                    let (binding, lead_bytes) = operand.bind(&elements, &mut commands);
                    launch.bindings.push(binding);
                    slot[0] = (lead_bytes / argument.shape.dtype().bytes()) as u32;
                }
                launch.constants.push(slot);
            }
            commands.push(Command::Launch(launch));
            for (_, array) in arrays.clone().filter(writes) {
                array.write_back(&piece, &mut commands);
            }
            if piece.end == len {
                for (number, table) in tables.clone().filter(writes) {
                    table.write_back(&whole(number), &mut commands);
                }
            }
            submits.push_back(std::mem::take(&mut commands));
        }
        submits
    }
}

fn check_table(device: &dyn Device, view: &View, stride: u64) -> Result<()> {
    let (limit, bytes) = (device.traits().limits.max_slot_bytes, view.bytes);
    if !(1..=limit).contains(&bytes) {
        return Err(Error::invalid(format_args!(
            "a table has 1 to {limit} bytes on this device, but this one has {bytes}"
        )));
    }
    if !bytes.is_multiple_of(stride) {
        return Err(Error::invalid(format_args!(
            "the table is declared with entries of {stride} bytes, but its buffer has {bytes}"
        )));
    }
    Ok(())
}
