//! A user's WGSL on one device, with a pipeline for each list of arguments that it has run on.

use std::collections::HashMap;

use allfold_shaders::{EACH_ENTRY_POINT, EACH_PRELUDE, LAUNCH_WORKGROUP_SIZE, Source, each_source};
use parking_lot::Mutex;
use wgpu::naga;

use super::errors::guarded;
use super::signature::{Declared, Signature};
use crate::device::backend::program::{Linked, Script, Shape};
use crate::{Error, ErrorKind, Result};

/// Drivers end a submit that runs for about two seconds, and nothing bounds the time of a loop. So
/// a kernel with one gets only so many invocations a submit. These still fill a card several times
/// over, and leave each invocation millions of operations.
const DISCRETE_LOOPS: u64 = 1 << 20;
const INTEGRATED_LOOPS: u64 = 1 << 17;

pub(super) struct Wgsl {
    device: wgpu::Device,
    /// The user's source and the prelude.
    source: String,
    signature: Signature,
    max_invocations: u64,
    linked: Mutex<HashMap<Vec<Shape>, Linked>>,
}

impl Wgsl {
    pub(super) fn new(device: &wgpu::Device, wgsl: &str) -> Result<Self> {
        let signature = Signature::of(wgsl, device.features())?;
        let source = format!("{wgsl}\n{EACH_PRELUDE}");
        // It can still need a rarer feature that this device was not opened with.
        guarded(device, || module(device, &source)).map_err(refused)?;
        let max_invocations = match device.adapter_info().device_type {
            wgpu::DeviceType::Cpu => u64::MAX,
            _ if !has_loop(&source) => u64::MAX,
            wgpu::DeviceType::DiscreteGpu => DISCRETE_LOOPS,
            _ => INTEGRATED_LOOPS,
        };
        Ok(Self {
            max_invocations: max_invocations
                .min(super::programs::max_invocations(&device.limits())),
            device: device.clone(),
            source,
            signature,
            linked: Mutex::default(),
        })
    }

    /// The layout is explicit because a derived one would lack the tables that go unused.
    fn pipeline(&self, source: &str, operands: usize) -> wgpu::ComputePipeline {
        let tables = self.signature.tables.iter().map(|table| !table.writes);
        let storage = (tables.chain(std::iter::repeat_n(false, operands)))
            .map(|read_only| wgpu::BufferBindingType::Storage { read_only });
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let kinds = storage.chain([wgpu::BufferBindingType::Uniform]);
        let entries: Vec<_> = (0..).zip(kinds).map(entry).collect();
        let device = &self.device;
        let group = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: LABEL,
            entries: &entries,
        });
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: LABEL,
            bind_group_layouts: &[Some(&group)],
            immediate_size: 0,
        });
        device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: LABEL,
            layout: Some(&layout),
            module: &module(device, source),
            entry_point: Some(EACH_ENTRY_POINT),
            compilation_options: wgpu::PipelineCompilationOptions::default(),
            cache: None,
        })
    }
}

const LABEL: wgpu::Label<'static> = Some("the user's kernel");

fn module(device: &wgpu::Device, source: &str) -> wgpu::ShaderModule {
    device.create_shader_module(wgpu::ShaderModuleDescriptor {
        label: LABEL,
        source: wgpu::ShaderSource::Wgsl(source.into()),
    })
}

fn has_loop(source: &str) -> bool {
    fn within(block: &naga::Block) -> bool {
        block.iter().any(|statement| match statement {
            naga::Statement::Loop { .. } => true,
            naga::Statement::Block(block) => within(block),
            naga::Statement::If { accept, reject, .. } => within(accept) || within(reject),
            naga::Statement::Switch { cases, .. } => cases.iter().any(|case| within(&case.body)),
            _ => false,
        })
    }
    naga::front::wgsl::parse_str(source)
        .is_ok_and(|module| (module.functions.iter()).any(|(_, function)| within(&function.body)))
}

fn refused(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfMemory => error,
        _ => Error::invalid(format_args!("the device refuses the kernel: {error}")),
    }
}

impl Script for Wgsl {
    fn is_linked(&self, shapes: &[Shape]) -> bool {
        self.linked.lock().contains_key(shapes)
    }

    fn link(&self, shapes: &[Shape]) -> Result<Linked> {
        if let Some(linked) = self.linked.lock().get(shapes) {
            return Ok(linked.clone());
        }
        let (parameters, tables) = (self.signature.accept(shapes)?, self.signature.tables.len());
        let operands = (parameters.iter().filter(|p| p.source != Source::Value)).count();
        let limit = self.device.limits().max_storage_buffers_per_shader_stage;
        if tables + operands > limit as usize {
            return Err(Error::invalid(format_args!(
                "the kernel takes {} arrays and buffers, but the device binds at most {limit}",
                tables + operands
            )));
        }
        let entry = each_source(&parameters, self.signature.returns, tables);
        let source = format!("{}{entry}", self.source);
        let pipeline = guarded(&self.device, || self.pipeline(&source, operands));
        let linked = Linked {
            program: super::programs::program(pipeline.map_err(refused)?, LAUNCH_WORKGROUP_SIZE),
            max_invocations: self.max_invocations,
            writes: self.signature.writes().collect(),
            table_strides: self.signature.tables.iter().map(Declared::stride).collect(),
        };
        self.linked.lock().insert(shapes.to_vec(), linked.clone());
        Ok(linked)
    }
}
