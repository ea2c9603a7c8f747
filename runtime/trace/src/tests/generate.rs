//! Makes up a data-parallel run with one planted cause and noise, and writes it as allfold or as
//! PyTorch would.
//!
//! In each step a rank loads a batch, launches a kernel and an all-reduce for each layer, launches
//! the optimizer and waits for it. Nothing here knows how findings are decided.

use std::fmt::Write;
use std::ops::Range;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::run::{BYTES, MS, US, call, header, save, scope};
use crate::write::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Planted {
    Nothing,
    /// One rank's loader is slow.
    LateHost,
    /// One rank's kernels are slow.
    LateDevice,
    SlowLink,
    SlowLoader,
    SlowStep,
    NoOverlap,
}

impl Planted {
    pub(super) const ALL: [Self; 7] = [
        Self::Nothing,
        Self::LateHost,
        Self::LateDevice,
        Self::SlowLink,
        Self::SlowLoader,
        Self::SlowStep,
        Self::NoOverlap,
    ];
}

/// What the runs are drawn from.
pub(super) struct Ranges {
    pub(super) ranks: Range<u32>,
    pub(super) steps: Range<u32>,
    pub(super) layers: Range<u32>,
    pub(super) kernel_ns: Range<u64>,
    /// How far any length strays, as a share of it.
    pub(super) noise: Range<f64>,
    /// What the cause adds to each step, as a share of its compute.
    pub(super) severity: Range<f64>,
}

pub(super) struct Run {
    pub(super) planted: Planted,
    /// The rank and the step that the cause is in, where it has them.
    pub(super) rank: u32,
    pub(super) step: u32,
    ranks: u32,
    steps: u32,
    layers: u32,
    kernel_ns: f64,
    /// Of a layer's all-reduce.
    comm_ns: f64,
    extra_ns: f64,
    noise: f64,
    /// For a slow step: whether only one rank stalls. For any run: whether the host polls.
    coins: [bool; 2],
    random: TestRng,
}

/// How a format records what happens.
trait Recorder {
    fn scope(&mut self, rank: u32, name: &str, time_ns: Range<u64>);
    fn step(&mut self, rank: u32, number: u32, time_ns: Range<u64>);
    fn kernel(&mut self, rank: u32, name: &str, launch_ns: u64, time_ns: Range<u64>);
    /// Brings a batch to the device, if the format shows that. Returns when it is there.
    fn upload(&mut self, run: &mut Run, rank: u32, launch_ns: u64) -> u64;
    /// Takes when each rank launched it and had its data. Returns when each has the result.
    fn all_reduce(&mut self, run: &mut Run, launches_ns: &[u64], ready_ns: &[u64]) -> Vec<u64>;
    fn wait(&mut self, rank: u32, time_ns: Range<u64>, polls: bool);
}

const LAUNCH_NS: u64 = 5 * US;

impl Run {
    pub(super) fn new(planted: Planted, seed: u64, ranges: &Ranges) -> Self {
        let seed = [seed, planted as u64, 0, 0].map(u64::to_le_bytes);
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_flattened());
        let [ranks, steps, layers] = [&ranges.ranks, &ranges.steps, &ranges.layers]
            .map(|it| random.random_range(it.clone()));
        let kernel_ns = random.random_range(ranges.kernel_ns.clone()) as f64;
        let severity = random.random_range(ranges.severity.clone());
        let comm = match planted {
            Planted::NoOverlap => severity.min(1.0),
            _ => random.random_range(0.05..0.5),
        };
        Self {
            planted,
            rank: random.random_range(0..ranks),
            step: random.random_range(0..steps),
            ranks,
            steps,
            layers,
            kernel_ns,
            comm_ns: comm * kernel_ns,
            extra_ns: severity * kernel_ns * f64::from(layers),
            noise: random.random_range(ranges.noise.clone()),
            coins: [random.random(), random.random()],
            random,
        }
    }

    /// One length in a hundred strays five times as far, and upwards.
    fn noisy(&mut self, ns: f64) -> u64 {
        let stray = match self.random.random_ratio(1, 100) {
            true => self.random.random_range(0.0..5.0),
            false => self.random.random_range(-1.0..1.0),
        };
        (ns * (1.0 + stray * self.noise)) as u64
    }

    /// What a cause adds to a step, if it is this run's and `rank` has it.
    fn extra_ns(&self, planted: Planted, rank: u32) -> f64 {
        let has_it = rank == self.rank || planted == Planted::SlowLoader;
        if self.planted == planted && has_it {
            self.extra_ns
        } else {
            0.0
        }
    }

    fn play(&mut self, recorder: &mut impl Recorder) {
        let compute_ns = self.kernel_ns * f64::from(self.layers);
        let mut host_ns =
            Vec::from_iter((0..self.ranks).map(|_| MS + self.noisy(compute_ns / 10.0)));
        for step in 0..self.steps {
            let (starts_ns, mut device_ns) = (host_ns.clone(), Vec::new());
            for (rank, now_ns) in (0..).zip(&mut host_ns) {
                let extra_ns = self.extra_ns(Planted::LateHost, rank)
                    + self.extra_ns(Planted::SlowLoader, rank);
                let mut scopes = vec![("load batch", compute_ns / 50.0 + extra_ns)];
                if (self.planted, self.step) == (Planted::SlowStep, step)
                    && (self.coins[0] || rank == self.rank)
                {
                    scopes.push(("save", compute_ns + 5.0 * self.extra_ns));
                }
                for (name, ns) in scopes {
                    let end_ns = *now_ns + self.noisy(ns);
                    recorder.scope(rank, name, std::mem::replace(now_ns, end_ns)..end_ns);
                }
                device_ns.push(recorder.upload(self, rank, *now_ns));
            }
            let mut results_ns = Vec::new();
            for layer in 0..=self.layers {
                let is_optimizer = layer == self.layers;
                for rank in 0..self.ranks {
                    let (index, extra_ns) =
                        (rank as usize, self.extra_ns(Planted::LateDevice, rank));
                    host_ns[index] += 2 * LAUNCH_NS;
                    let mut start_ns = device_ns[index].max(host_ns[index] + LAUNCH_NS) + 2 * US;
                    if is_optimizer || self.planted == Planted::NoOverlap {
                        start_ns = start_ns.max(results_ns.get(index).copied().unwrap_or(0));
                    }
                    let (name, ns) = match is_optimizer {
                        true => ("optimizer".into(), self.kernel_ns / 5.0),
                        false => (
                            format!("gemm_{layer}"),
                            self.kernel_ns + extra_ns / f64::from(self.layers),
                        ),
                    };
                    device_ns[index] = start_ns + self.noisy(ns);
                    recorder.kernel(rank, &name, host_ns[index], start_ns..device_ns[index]);
                    host_ns[index] += 2 * LAUNCH_NS;
                }
                if !is_optimizer {
                    results_ns = recorder.all_reduce(self, &host_ns, &device_ns);
                }
            }
            for (rank, now_ns) in (0..).zip(&mut host_ns) {
                let end_ns = device_ns[rank as usize].max(*now_ns) + LAUNCH_NS;
                recorder.wait(rank, *now_ns..end_ns, self.coins[1]);
                recorder.step(rank, step, starts_ns[rank as usize]..end_ns);
                *now_ns = end_ns + US;
            }
        }
    }

    pub(super) fn save_as_allfold(&mut self, folder: &Path) {
        let mut recorder = Allfold::default();
        self.play(&mut recorder);
        save(
            &folder.join("run.json"),
            &header(0..self.ranks),
            &recorder.events,
        );
    }

    pub(super) fn save_as_pytorch(&mut self, folder: &Path) {
        let mut recorder = PyTorch {
            files: vec![String::new(); self.ranks as usize],
            ..PyTorch::default()
        };
        self.play(&mut recorder);
        for (rank, events) in recorder.files.iter().enumerate() {
            let json = format!(
                r#"{{"schemaVersion":1,"distributedInfo":{{"rank":{rank}}},"traceEvents":[{events}]}}"#
            );
            std::fs::write(folder.join(format!("{rank}.json")), json).unwrap();
        }
    }
}

/// Each all-reduce is a hub on copy queues.
#[derive(Default)]
struct Allfold {
    events: Vec<Event>,
    turn: u64,
    /// When the last batch ended. The next starts no earlier.
    free_ns: u64,
}

impl Allfold {
    /// Returns its id.
    fn add(
        &mut self,
        lane: Lane,
        action: Action,
        after: &[u64],
        submit_ns: u64,
        time_ns: Range<u64>,
    ) -> u64 {
        let id = self.events.len() as u64;
        let timing = if lane == Lane::Host {
            Timing::Host
        } else {
            Timing::Device
        };
        let (batch, after) = (self.turn, after.into());
        (self.events).push(Event::Step(Step {
            id,
            batch,
            lane,
            action,
            chunk: 0,
            after,
            submit_ns,
            time_ns,
            timing,
        }));
        id
    }
}

impl Recorder for Allfold {
    fn scope(&mut self, rank: u32, name: &str, time_ns: Range<u64>) {
        self.events.push(scope(rank, name, time_ns));
    }

    fn step(&mut self, rank: u32, _: u32, time_ns: Range<u64>) {
        self.scope(rank, "train", time_ns);
    }

    fn kernel(&mut self, rank: u32, name: &str, submit_ns: u64, time_ns: Range<u64>) {
        let (name, site) = (name.into(), Site::DeviceScope(Lane::Queue(rank)));
        (self.events).push(Event::Compute(Compute {
            name,
            site,
            submit_ns,
            time_ns,
            timing: Timing::Device,
        }));
    }

    fn upload(&mut self, _: &mut Run, _: u32, launch_ns: u64) -> u64 {
        launch_ns
    }

    fn all_reduce(&mut self, run: &mut Run, launches_ns: &[u64], ready_ns: &[u64]) -> Vec<u64> {
        let copy = |from, to| Action::Copy {
            from,
            to,
            bytes: BYTES,
            link: None,
        };
        let submit_ns = launches_ns.iter().copied().fold(self.free_ns, u64::max) + US;
        let (mut downloads, mut all_ns, copy_ns) = (Vec::new(), 0, 0.4 * run.comm_ns);
        for (rank, &ready_ns) in (0..).zip(ready_ns) {
            let start_ns = ready_ns.max(submit_ns);
            let marker = self.add(
                Lane::Queue(rank),
                Action::Marker,
                &[],
                submit_ns,
                start_ns..start_ns,
            );
            // A link is slow by several times, whatever that costs.
            let extra_ns = run.extra_ns(Planted::SlowLink, rank) / f64::from(run.layers);
            let slower_ns = if extra_ns > 0.0 {
                extra_ns.max(3.0 * copy_ns)
            } else {
                0.0
            };
            let end_ns = start_ns + run.noisy(copy_ns + slower_ns);
            let action = copy(Place::Rank(rank), Place::Host);
            downloads.push(self.add(
                Lane::Download(rank),
                action,
                &[marker],
                submit_ns,
                start_ns..end_ns,
            ));
            all_ns = all_ns.max(end_ns + US);
        }
        let folded_ns = all_ns + run.noisy(0.2 * run.comm_ns);
        let fold = self.add(
            Lane::Host,
            Action::Reduce { bytes: BYTES },
            &downloads,
            all_ns,
            all_ns..folded_ns,
        );
        let mut results_ns = Vec::new();
        for (rank, &launch_ns) in (0..).zip(launches_ns) {
            let (action, end_ns) = (
                copy(Place::Host, Place::Rank(rank)),
                folded_ns + run.noisy(copy_ns),
            );
            self.add(
                Lane::Upload(rank),
                action,
                &[fold],
                folded_ns,
                folded_ns..end_ns,
            );
            self.events
                .push(Event::Call(call(rank, self.turn, launch_ns..end_ns)));
            results_ns.push(end_ns);
        }
        (self.turn, self.free_ns) = (self.turn + 1, results_ns.iter().copied().fold(0, u64::max));
        results_ns
    }

    fn wait(&mut self, _: u32, _: Range<u64>, _: bool) {}
}

#[derive(Default)]
struct PyTorch {
    files: Vec<String>,
    correlation: u64,
    /// When the last all-reduce ended.
    free_ns: u64,
}

impl PyTorch {
    fn add(
        &mut self,
        rank: u32,
        (category, tid): (&str, u32),
        name: &str,
        time_ns: Range<u64>,
        args: &str,
    ) {
        let [ts, dur] = [time_ns.start, time_ns.end - time_ns.start].map(|ns| ns as f64 / 1000.0);
        let event = format_args!(
            r#""cat":"{category}","name":"{name}","tid":{tid},"ts":{ts:.3},"dur":{dur:.3}"#
        );
        writeln!(
            self.files[rank as usize],
            r#"{{"ph":"X",{event},"args":{{{args}}}}},"#
        )
        .unwrap();
    }

    fn launch(
        &mut self,
        rank: u32,
        on: (&str, u32),
        name: &str,
        launch_ns: u64,
        time_ns: Range<u64>,
    ) {
        self.correlation += 1;
        let args = format!(r#""correlation":{},"bytes":{BYTES}"#, self.correlation);
        self.add(
            rank,
            ("cuda_runtime", 1),
            "cudaLaunchKernel",
            launch_ns..launch_ns + LAUNCH_NS,
            &args,
        );
        self.add(rank, on, name, time_ns, &args);
    }
}

impl Recorder for PyTorch {
    fn scope(&mut self, rank: u32, name: &str, time_ns: Range<u64>) {
        self.add(rank, ("user_annotation", 1), name, time_ns, "");
    }

    fn step(&mut self, rank: u32, number: u32, time_ns: Range<u64>) {
        self.scope(rank, &format!("ProfilerStep#{number}"), time_ns);
    }

    fn kernel(&mut self, rank: u32, name: &str, launch_ns: u64, time_ns: Range<u64>) {
        self.launch(rank, ("kernel", 7), name, launch_ns, time_ns);
    }

    fn upload(&mut self, run: &mut Run, rank: u32, launch_ns: u64) -> u64 {
        let usual_ns = run.kernel_ns * f64::from(run.layers) / 40.0;
        let start_ns = launch_ns + LAUNCH_NS;
        let end_ns = start_ns + run.noisy(usual_ns + run.extra_ns(Planted::SlowLink, rank));
        self.launch(
            rank,
            ("gpu_memcpy", 7),
            "Memcpy HtoD (Pinned -> Device)",
            launch_ns,
            start_ns..end_ns,
        );
        end_ns
    }

    fn all_reduce(&mut self, run: &mut Run, launches_ns: &[u64], ready_ns: &[u64]) -> Vec<u64> {
        let starts_ns = ready_ns
            .iter()
            .zip(launches_ns)
            .map(|(&ready_ns, launch_ns)| {
                ready_ns.max(launch_ns + LAUNCH_NS).max(self.free_ns) + 2 * US
            });
        let starts_ns = Vec::from_iter(starts_ns);
        self.free_ns = starts_ns.iter().copied().fold(0, u64::max) + run.noisy(run.comm_ns);
        for (rank, start_ns) in (0..).zip(starts_ns) {
            let time_ns = start_ns..self.free_ns + run.noisy(US as f64);
            let name = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)";
            self.launch(
                rank,
                ("kernel", 20),
                name,
                launches_ns[rank as usize],
                time_ns,
            );
        }
        vec![self.free_ns + 3 * US; ready_ns.len()]
    }

    fn wait(&mut self, rank: u32, time_ns: Range<u64>, polls: bool) {
        if !polls {
            return self.add(
                rank,
                ("cuda_runtime", 1),
                "cudaStreamSynchronize",
                time_ns,
                "",
            );
        }
        for poll in 1..=8 {
            let end_ns = time_ns.start + (time_ns.end - time_ns.start) * poll / 8;
            self.add(
                rank,
                ("cuda_runtime", 1),
                "cudaEventQuery",
                end_ns - 500..end_ns,
                "",
            );
        }
    }
}
