//! A user's WGSL on one device, with a pipeline for each list of arguments that it has run on.

use std::collections::HashMap;

use allfold_plan::{DType, LineKernel};
use allfold_shaders::{
    EACH_ENTRY_POINT, LAUNCH_WORKGROUP_SIZE, MAP_ENTRY_POINT, Map, Parameter, Source,
    calls_builtin, each_source, map_source,
};
use parking_lot::Mutex;
use wgpu::naga;

use super::errors::guarded;
use super::signature::{Declared, Signature};
use super::{kernels, programs};
use crate::device::backend::program::{Outline, Program, Script, Shape};
use crate::{Error, ErrorKind, Result};

/// Drivers end a submit that runs for about two seconds, and nothing bounds the time of a loop. So
/// a kernel with one gets only so many elements a submit. These still fill a card several times
/// over, and leave each element millions of operations.
const DISCRETE_LOOPS: u64 = 1 << 20;
const INTEGRATED_LOOPS: u64 = 1 << 17;

/// Copies of a longer function would take long to compile, and its arithmetic hides its loads anyway.
const UNROLLED_EXPRESSIONS: usize = 200;

const LABEL: &str = "the user's kernel";

/// The arguments of a program, and the kernel that takes its results if it is a map.
type Use = (Vec<Shape>, Option<LineKernel>);

pub(super) struct Wgsl {
    device: wgpu::Device,
    signature: Signature,
    outline: Outline,
    programs: Mutex<HashMap<Use, Program>>,
}

impl Wgsl {
    pub(super) fn new(device: &wgpu::Device, wgsl: &str) -> Result<Self> {
        let signature = Signature::of(wgsl, device.features())?;
        // It can still need a rarer feature that this device was not opened with.
        let module = wgpu::ShaderModuleDescriptor {
            label: Some(LABEL),
            source: wgpu::ShaderSource::Wgsl((&signature.source).into()),
        };
        guarded(device, || device.create_shader_module(module)).map_err(refused)?;
        let all = || signature.module.functions.iter();
        let is_own = |handle| {
            let start = signature.module.functions.get_span(handle).to_range();
            start.is_some_and(|bytes| bytes.start < wgsl.len())
        };
        let own = || all().filter_map(|(handle, function)| is_own(handle).then_some(function));
        let has_loop = own().any(|function| has_loop(&function.body));
        let local_helpers = ["local_index", "local_row", "global_row", "column"].map(Some);
        let outline = Outline {
            writes: signature.writes().collect(),
            table_strides: signature.tables.iter().map(Declared::stride).collect(),
            max_elements: match device.adapter_info().device_type {
                wgpu::DeviceType::Cpu => u64::MAX,
                _ if !has_loop => u64::MAX,
                wgpu::DeviceType::DiscreteGpu => DISCRETE_LOOPS,
                _ => INTEGRATED_LOOPS,
            },
            has_loop,
            can_unroll: !has_loop
                && own()
                    .map(|function| function.expressions.len())
                    .sum::<usize>()
                    <= UNROLLED_EXPRESSIONS,
            is_local: all().any(|(handle, function)| {
                !is_own(handle) && local_helpers.contains(&function.name.as_deref())
            }),
        };
        Ok(Self {
            device: device.clone(),
            signature,
            outline,
            programs: Mutex::default(),
        })
    }

    /// The program for `wanted`, whose `source` follows the user's. It binds the tables, the
    /// `parameters` that are in memory, and so many `more` buffers.
    fn program(
        &self,
        wanted: Use,
        (parameters, more): (&[Parameter], usize),
        source: impl FnOnce() -> Result<(String, &'static str)>,
    ) -> Result<Program> {
        if let Some(program) = self.programs.lock().get(&wanted) {
            return Ok(program.clone());
        }
        let (device, tables) = (&self.device, &self.signature.tables);
        let operands = (parameters.iter().filter(|p| p.source != Source::Value)).count();
        let limit =
            (device.limits().max_storage_buffers_per_shader_stage as usize).saturating_sub(more);
        if tables.len() + operands > limit {
            return Err(Error::invalid(format_args!(
                "the kernel takes {} arrays and buffers, but the device binds at most {limit}",
                tables.len() + operands
            )));
        }
        let (own, entry_point) = source()?;
        let source = format!("{}{own}", self.signature.source);
        let read_only = tables.iter().map(|table| !table.writes);
        let read_only = read_only.chain(std::iter::repeat_n(false, operands + more));
        let compile =
            || kernels::compile_with_layout(device, LABEL, (&source, entry_point), read_only);
        let program = programs::program(
            guarded(device, compile).map_err(refused)?,
            LAUNCH_WORKGROUP_SIZE,
        );
        self.programs.lock().insert(wanted, program.clone());
        Ok(program)
    }

    /// Requires that nothing of the user's hides a built-in function that `source` calls.
    fn check_builtins(&self, source: &str) -> Result<()> {
        let module = &self.signature.module;
        let mut names = (module.functions.iter().map(|it| &it.1.name))
            .chain(module.constants.iter().map(|it| &it.1.name))
            .chain(module.global_variables.iter().map(|it| &it.1.name))
            .flatten()
            .filter(|name| !name.starts_with("allfold_"));
        match names.find(|name| calls_builtin(source, name)) {
            None => Ok(()),
            Some(name) => Err(Error::invalid(format_args!(
                "`{name}` hides the built-in function of that name, which the reduction needs; rename it"
            ))),
        }
    }
}

fn has_loop(block: &naga::Block) -> bool {
    block.iter().any(|statement| match statement {
        naga::Statement::Loop { .. } => true,
        naga::Statement::Block(block) => has_loop(block),
        naga::Statement::If { accept, reject, .. } => has_loop(accept) || has_loop(reject),
        naga::Statement::Switch { cases, .. } => cases.iter().any(|case| has_loop(&case.body)),
        _ => false,
    })
}

fn refused(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfMemory => error,
        _ => Error::invalid(format_args!("the device refuses the kernel: {error}")),
    }
}

impl Script for Wgsl {
    fn is_linked(&self, shapes: &[Shape], kernel: Option<LineKernel>) -> bool {
        self.programs
            .lock()
            .contains_key(&(shapes.to_vec(), kernel))
    }

    fn link(&self, shapes: &[Shape]) -> Result<Program> {
        let (parameters, tables) = (self.signature.accept(shapes)?, self.signature.tables.len());
        self.program((shapes.to_vec(), None), (&parameters, 0), || {
            Ok((
                each_source(&parameters, self.signature.returns, tables),
                EACH_ENTRY_POINT,
            ))
        })
    }

    fn link_map(&self, shapes: &[Shape], kernel: LineKernel) -> Result<Program> {
        let dtype = kernel.input.expect("a map gives elements");
        let (parameters, tables) = (
            &self.signature.accept_map(shapes, dtype)?,
            self.signature.tables.len(),
        );
        let more = 1 + usize::from(kernel.output.is_some());
        self.program((shapes.to_vec(), Some(kernel)), (parameters, more), || {
            let source = map_source(
                &kernel,
                kernels::words(&self.device),
                Map { parameters, tables },
            );
            self.check_builtins(&source)
                .map(|()| (source, MAP_ENTRY_POINT))
        })
    }

    fn check_map(&self, shapes: &[Shape], dtype: DType) -> Result<()> {
        self.signature.accept_map(shapes, dtype).map(drop)
    }

    fn outline(&self) -> &Outline {
        &self.outline
    }
}
