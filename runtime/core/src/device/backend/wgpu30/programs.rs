//! Compiles and proves the tree kernels on first use, and launches programs of any kind.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use allfold_plan::TreeKernel;
use allfold_shaders::LAUNCH_WORKGROUP_SIZE;
use parking_lot::Mutex;

use super::errors::guarded;
use super::memory::Buffers;
use super::{Gpu, kernels};
use crate::device::backend::program::{Launch, Program, TreeUse};
use crate::device::backend::{probe_timeout, tree_probe};
use crate::{ErrorKind, Result};

/// What a [`Program`] is on this backend.
struct Compiled {
    pipeline: wgpu::ComputePipeline,
    /// How many of a launch's items one invocation takes.
    invocation_items: u32,
}

pub(super) fn program(pipeline: wgpu::ComputePipeline, invocation_items: u32) -> Program {
    Arc::new(Compiled {
        pipeline,
        invocation_items,
    })
}

#[derive(Default)]
pub(super) struct Trees {
    /// Many aggregates share a kernel.
    compiled: Mutex<HashMap<TreeKernel, Program>>,
    /// `None` stands for a kernel that failed to compile or gave a wrong answer.
    proven: Mutex<HashMap<TreeUse, Option<Program>>>,
}

impl Trees {
    pub(super) fn is_prepared(&self, wanted: TreeUse) -> bool {
        self.proven.lock().contains_key(&wanted)
    }

    pub(super) fn prepare(
        &self,
        gpu: &Gpu,
        wanted: TreeUse,
        timeout: Duration,
    ) -> Result<Option<Program>> {
        if let Some(known) = self.proven.lock().get(&wanted) {
            return Ok(known.clone());
        }
        let (device, (kernel, aggregate)) = (&gpu.lane.device, wanted);
        let outcome = match self.compile(device, kernel) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
            Err(error) => Err(format!("does not compile ({error})")),
            Ok(program) => {
                let (inputs, timeout) =
                    (allfold_shaders::tree_probe(&kernel), probe_timeout(timeout));
                tree_probe::gives_known_answers(gpu, &program, wanted, &inputs, timeout)
                    .map_err(|error| gpu.lane.cause(error))?
                    .then_some(program)
                    .ok_or_else(|| "gives inexact results".to_owned())
            }
        };
        if let Err(problem) = &outcome {
            tracing::warn!(
                "on {}, the kernel for the {} of a sharded {} array {problem}; \
                 the host engine takes its place",
                device.adapter_info().name,
                aggregate.measure,
                aggregate.dtype,
            );
        }
        self.proven.lock().insert(wanted, outcome.clone().ok());
        Ok(outcome.ok())
    }

    fn compile(&self, device: &wgpu::Device, kernel: TreeKernel) -> Result<Program> {
        if let Some(program) = self.compiled.lock().get(&kernel) {
            return Ok(program.clone());
        }
        let tiles = allfold_shaders::invocation_tiles(&kernel, kernels::is_software(device));
        let source = allfold_shaders::tree_source(&kernel, kernels::words(device), tiles);
        let label = format!("allfold tree of {:?}", kernel.accumulator.combine);
        let pipeline = guarded(device, || kernels::compile(device, &label, &source))?;
        let program = program(pipeline, tiles);
        self.compiled.lock().insert(kernel, program.clone());
        Ok(program)
    }
}

pub(super) fn max_invocations(limits: &wgpu::Limits) -> u64 {
    u64::from(limits.max_compute_workgroups_per_dimension) * u64::from(LAUNCH_WORKGROUP_SIZE)
}

/// Records `launch`, with its constants as the last binding.
pub(super) fn record(
    device: &wgpu::Device,
    encoder: &mut wgpu::CommandEncoder,
    launch: &Launch<'_>,
) {
    let compiled = launch.program.downcast_ref::<Compiled>();
    let compiled = compiled.expect("a device is given only its own programs");
    let constants = super::memory::uniform(
        device,
        "allfold launch constants",
        launch.constants.as_flattened(),
    );
    let bindings = launch.bindings.iter().map(|binding| {
        let (buffer, start) = Buffers::of(binding.start.block).locate(binding.start.offset_bytes);
        (buffer, start..start + binding.bytes)
    });
    let bindings = bindings.chain([(&constants, 0..constants.size())]);
    let workgroups = (launch.items).div_ceil(LAUNCH_WORKGROUP_SIZE * compiled.invocation_items);
    kernels::run(device, encoder, &compiled.pipeline, bindings, workgroups);
}

#[cfg(test)]
mod tests {
    use allfold_plan::{Aggregate, DType, Measure};

    use super::*;

    #[test]
    fn the_probe_catches_what_drivers_do_to_sums() {
        let group = crate::Group::builder().ranks(1).build().unwrap();
        let Ok(gpu) = crate::wgpu30::gpu(group.ranks()[0].member()) else {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "no adapter");
            return;
        };
        let passes = |measure, edits: &[(&str, &str)]| {
            let dtype = DType::F32;
            let aggregate = Aggregate { dtype, measure };
            let kernel = aggregate.kernel(false);
            let mut source =
                allfold_shaders::tree_source(&kernel, allfold_shaders::Words::Narrow, 1);
            for (right, wrong) in edits {
                assert!(source.contains(right), "{right}");
                source = source.replace(right, wrong);
            }
            let program = program(kernels::compile(&gpu.lane.device, "bent", &source), 1);
            let (inputs, timeout) = (
                allfold_shaders::tree_probe(&kernel),
                Duration::from_secs(300),
            );
            tree_probe::gives_known_answers(gpu, &program, (kernel, aggregate), &inputs, timeout)
                .unwrap()
        };
        let reorders = [
            ("vec4(a.xz, b.xz)", "vec4(a.xy, b.xy)"),
            ("vec4(a.yw, b.yw)", "vec4(a.zw, b.zw)"),
        ];
        let flushes = [(
            "select(sum, f32_lower(sum), small)",
            "select(sum, sum & F32_SIGN, small)",
        )];
        let loses_zeros_sign = [(
            "vec4u>(x) ^ vec4(opaque_zero)",
            "vec4u>(select(x, vec4f(), bitcast<vec4u>(x) == F32_SIGN))",
        )];
        assert!(passes(Measure::Sum, &[]));
        assert!(!passes(Measure::Sum, &reorders));
        assert!(!passes(Measure::Sum, &loses_zeros_sign));
        assert!(!passes(Measure::Norm, &flushes));
    }
}
