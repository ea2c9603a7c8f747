//! Compiles and proves the kernels on lines, each on its first use.

use std::collections::HashMap;
use std::time::Duration;

use allfold_plan::LineKernel;
use allfold_shaders::LAUNCH_WORKGROUP_SIZE;
use parking_lot::Mutex;

use super::errors::guarded;
use super::{Gpu, kernels, programs};
use crate::device::backend::program::Program;
use crate::device::backend::{lines_probe, probe_timeout};
use crate::{ErrorKind, Result};

/// `None` stands for a kernel that failed to compile or gave a wrong answer.
#[derive(Default)]
pub(super) struct Lines(Mutex<HashMap<LineKernel, Option<Program>>>);

impl Lines {
    pub(super) fn is_prepared(&self, kernel: LineKernel) -> bool {
        self.0.lock().contains_key(&kernel)
    }

    pub(super) fn prepare(
        &self,
        gpu: &Gpu,
        kernel: LineKernel,
        timeout: Duration,
    ) -> Result<Option<Program>> {
        if let Some(known) = self.0.lock().get(&kernel) {
            return Ok(known.clone());
        }
        let device = &gpu.lane.device;
        let source = allfold_shaders::lines_source(&kernel, kernels::words(device));
        let outcome = match compile(device, kernel, &source) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
            Err(error) => Err(format!("does not compile ({error})")),
            Ok(program) => {
                lines_probe::gives_known_answers(gpu, &program, kernel, probe_timeout(timeout))
                    .map_err(|error| gpu.lane.cause(error))?
                    .then_some(program)
                    .ok_or_else(|| "gives inexact results".to_owned())
            }
        };
        if let Err(problem) = &outcome {
            let (name, label) = (device.adapter_info().name, lines_probe::label(kernel));
            tracing::warn!("on {name}, {label} {problem}; the host engine takes its place");
        }
        self.0.lock().insert(kernel, outcome.clone().ok());
        Ok(outcome.ok())
    }
}

pub(super) fn compile(device: &wgpu::Device, kernel: LineKernel, source: &str) -> Result<Program> {
    let label = format!("allfold {:?} of {:?}", kernel.job, kernel.fold.statistic);
    let buffers = 1 + [kernel.input, kernel.output].iter().flatten().count();
    let read_only = std::iter::repeat_n(false, buffers);
    let pipeline = guarded(device, || {
        kernels::compile_with_layout(device, &label, (source, "main"), read_only)
    })?;
    Ok(programs::program(pipeline, LAUNCH_WORKGROUP_SIZE))
}
