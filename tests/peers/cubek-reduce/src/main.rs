//! cubek-reduce's sum of f32 on one wgpu device, as a peer: see `compare/src/peer.rs`.
//!
//! A time lasts until the value is on the host. cubecl has no tensor above the device's largest
//! binding, so the data lies in as few as will hold it, and the host adds their sums.

mod along;

use std::time::Instant;
use std::{env, fmt};

use anyhow::{Context, Result, bail, ensure};
use cubecl::config::autotune::AutotuneLevel;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::{Client, CubeElement, TensorBinding};
use cubecl::server::Handle;
use cubecl::std::tensor::TensorHandle;
use cubecl::wgpu::{WgpuBackend, WgpuDevice};
use cubek_reduce::components::instructions::ReduceOperationConfig;
use cubek_reduce::launch::{RoutineStrategy, VectorizationStrategy};
use cubek_reduce::routines::{BlueprintStrategy::Inferred, cube::CubeStrategy, unit::UnitStrategy};
use cubek_reduce::{ReduceDtypes, ReduceStrategy};

const F32: ElemType = ElemType::Float(FloatKind::F32);

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let (along, arguments) = match &arguments[..] {
        [flag, axis, len, rest @ ..] if flag == "--along" => {
            (Some([axis.parse()?, len.parse()?]), rest)
        }
        all => (None, all),
    };
    let [ranks, bytes, iterations, chosen @ ..] = arguments else {
        bail!("usage: [--along AXIS ROW_LEN] 1 BYTES ITERATIONS [SETTING...]");
    };
    let (bytes, iterations): (usize, usize) = (bytes.parse()?, iterations.parse()?);
    ensure!(ranks == "1", "cubek-reduce has one rank, not {ranks}");
    ensure!(bytes.is_power_of_two(), "{bytes} is no power of two");

    let client = cubecl::Device::Wgpu(WgpuDevice::default().on(WgpuBackend::Vulkan)).client();
    if let Some([axis, row_len]) = along {
        return along::time(&client, [axis, row_len, bytes, iterations], chosen);
    }
    let largest_bytes = 1 << client.properties().memory.max_page_size.ilog2();
    let values: Vec<_> = (0..bytes as u64 / 4).map(value).collect();
    let expected: f64 = values.iter().copied().map(f64::from).sum();
    let upload = |piece: &[f32]| (client.create_from_slice(f32::as_bytes(piece)), piece.len());
    let pieces: Vec<_> = values.chunks(largest_bytes / 4).map(upload).collect();

    let is_chosen = |each: &Setting| chosen.is_empty() || chosen.contains(&each.to_string());
    for setting in Setting::all().filter(is_chosen) {
        let mut line = setting.to_string();
        for iteration in 0..=iterations {
            let start = Instant::now();
            let sums =
                (pieces.iter()).map(|(data, len)| setting.launch(&client, data.clone(), *len));
            let sums = sums.collect::<Result<_>>().context(setting)?;
            let sums = client.read(sums).context(setting)?;
            let sum: f32 = sums.iter().map(|sum| f32::from_bytes(sum)[0]).sum();
            let time_us = start.elapsed().as_secs_f64() * 1e6;
            ensure!(
                f64::from(sum) == expected,
                "{setting} gave {sum}, not {expected}"
            );
            // The first compiles the kernels.
            if iteration > 0 {
                line += &format!(" {time_us}");
            }
        }
        println!("{line}");
    }
    Ok(())
}

/// Random odd integers around zero, whose sum in f32 is exact in any order.
fn value(index: u64) -> f32 {
    let mixed = (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (2 * (bits >> 57)) as f32 - 127.0
}

/// cubecl offers no subgroup operations on a software adapter, so no setting uses them.
#[derive(Clone, Copy, Debug)]
enum Setting {
    /// One kernel of so many workgroups, which add their sums atomically.
    SharedSum(u32),
    /// Kernels that each leave one sum for every so many elements, until only one is left.
    Staged(Stage, usize),
}

/// Who sums which elements, with the data seen as a matrix.
#[derive(Clone, Copy, Debug)]
enum Stage {
    UnitRows,
    UnitColumns,
    CubeRows,
}

impl Setting {
    fn all() -> impl Iterator<Item = Self> {
        let staged = |stage, lens: [usize; 4]| lens.map(|len| Self::Staged(stage, len));
        let settings = [
            [2, 8, 64, 1024].map(Self::SharedSum),
            staged(Stage::UnitRows, [1024, 4096, 32768, 131072]),
            staged(Stage::UnitColumns, [8, 16, 32, 128]),
            staged(Stage::CubeRows, [1 << 12, 1 << 14, 1 << 16, 1 << 20]),
        ];
        settings.into_iter().flatten()
    }

    /// Enqueues the sum of `len` elements, and returns where it will be.
    fn launch(self, client: &Client, mut data: Handle, mut len: usize) -> Result<Handle> {
        match self {
            Self::SharedSum(cubes) => {
                let sum = client.create_from_slice(f32::as_bytes(&[0.0]));
                let (input, output) = (matrix(&data, [1, len]), matrix(&sum, [1, 1]));
                cubek_reduce::shared_sum(client, input, output, cubes, F32)?;
                Ok(sum)
            }
            Self::Staged(stage, each) => {
                while len > 1 {
                    let sums = len.div_ceil(each);
                    (data, len) = (stage.launch(client, &data, sums, len / sums)?, sums);
                }
                Ok(data)
            }
        }
    }
}

impl Stage {
    fn launch(self, client: &Client, data: &Handle, sums: usize, each: usize) -> Result<Handle> {
        let (axis, from, to) = match self {
            Self::UnitRows | Self::CubeRows => (1, [sums, each], [sums, 1]),
            Self::UnitColumns => (0, [each, sums], [1, sums]),
        };
        let routine = match self {
            Self::UnitRows | Self::UnitColumns => RoutineStrategy::Unit(Inferred(UnitStrategy)),
            Self::CubeRows => RoutineStrategy::Cube(Inferred(CubeStrategy { use_planes: false })),
        };
        let strategy = ReduceStrategy {
            routine,
            vectorization: VectorizationStrategy {
                parallel_output_vectorization: false,
            },
            // This lets the kernels leave out their bounds checks.
            autotune_level: AutotuneLevel::Full,
        };
        let types = ReduceDtypes {
            input: F32,
            output: F32,
            accumulation: F32,
        };
        let (result, sum) = (client.empty(4 * sums), ReduceOperationConfig::Sum);
        let (input, output) = (matrix(data, from), matrix(&result, to));
        cubek_reduce::reduce(client, input, output, axis, strategy, sum, types)?;
        Ok(result)
    }
}

fn matrix(data: &Handle, shape: [usize; 2]) -> TensorBinding {
    TensorHandle::new_contiguous(shape, data.clone(), F32).binding()
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SharedSum(cubes) => write!(f, "shared-sum-{cubes}"),
            Self::Staged(Stage::UnitRows, len) => write!(f, "unit-rows-{len}"),
            Self::Staged(Stage::UnitColumns, len) => write!(f, "unit-columns-{len}"),
            Self::Staged(Stage::CubeRows, len) => write!(f, "cube-rows-{len}"),
        }
    }
}
