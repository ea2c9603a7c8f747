//! Each collective against Open MPI, wherever MPI defines the same result. It has no 16-bit floats
//! and no average, and leaves NaN and the order of a fold open.

use std::path::Path;
use std::process::{Command, Stdio};

use allfold::{Engine, Group, Memory, Op, Result};

use crate::harness::Driver::*;
use crate::harness::buffers::Kind;
use crate::harness::case::{Case, Collective, Form};
use crate::harness::job::{Transport, has_open_mpi, mpirun};
use crate::harness::reference::Scalar;
use crate::harness::values::Random;
use crate::harness::{on, skip};

/// In the oracle's order, as are the types and [`Collective::ALL`].
const OPS: [Op; 7] = [
    Op::Sum,
    Op::Prod,
    Op::Min,
    Op::Max,
    Op::And,
    Op::Or,
    Op::Xor,
];

/// Makes one call with allfold, and compares it with the next of each rank's outputs from MPI.
type Comparison = Box<dyn Fn(&Group, &mut [&[u8]]) -> Result<()>>;

struct Calls {
    /// What the oracle reads on each rank.
    files: Vec<Vec<u8>>,
    comparisons: Vec<Comparison>,
    random: Random,
}

impl Calls {
    fn new(size: usize, ops: &[Op]) -> Self {
        let mut calls = Self {
            files: vec![Vec::new(); size],
            comparisons: Vec::new(),
            random: Random(size as u64),
        };
        let adders = [
            Self::add::<f32>,
            Self::add::<f64>,
            Self::add::<i8>,
            Self::add::<i16>,
            Self::add::<i32>,
            Self::add::<i64>,
            Self::add::<u8>,
            Self::add::<u16>,
            Self::add::<u32>,
            Self::add::<u64>,
        ];
        for (type_index, add) in adders.into_iter().enumerate() {
            for collective in Collective::ALL {
                let folds = Collective::FOLDING.contains(&collective);
                for &op in if folds { ops } else { &[Op::Sum] } {
                    add(&mut calls, type_index, collective, op);
                }
            }
        }
        calls
    }

    fn input<T: Scalar>(&mut self, case: &Case, rank: usize) -> Vec<T> {
        let mut values = self.random.values::<T>(case.input_len(rank));
        if T::EXPONENT_BITS > 0 && Collective::FOLDING.contains(&case.collective) {
            for value in &mut values {
                let is_finite = T::finish(Op::Min, value.widen(), 1) == *value
                    && ![f64::INFINITY, f64::NEG_INFINITY, 0.0]
                        .map(T::of)
                        .contains(value);
                // Two values have one order. More must be such that no order rounds.
                if self.files.len() > 2 || !is_finite {
                    let sign = self.random.pick(&[0.25, -0.25]);
                    *value = T::of(sign * (1 + self.random.below(16)) as f64);
                }
            }
        }
        values
    }

    fn add<T: Scalar>(&mut self, type_index: usize, collective: Collective, op: Op) {
        if !T::ops().contains(&op) {
            return;
        }
        let (size, random) = (self.files.len(), &mut self.random);
        let counts: Vec<_> = (0..size)
            .map(|_| random.pick(&[0, 1, 30, 67, 129]))
            .collect();
        let case = Case {
            op,
            root: random.below(size),
            in_place: random.pick(&[true, false]),
            form: random.pick(&Form::ALL),
            kinds: vec![random.pick(&Kind::ALL), random.pick(&Kind::ALL)],
            ..Case::new(collective, &counts)
        };
        let inputs: Vec<_> = (0..size).map(|rank| self.input::<T>(&case, rank)).collect();
        for (r, file) in self.files.iter_mut().enumerate() {
            let op_index = OPS.iter().position(|&other| other == op).unwrap();
            let mut words = vec![collective as usize, type_index, op_index, case.root];
            words.extend([
                case.next(r),
                case.previous(r),
                case.input_len(r),
                case.output_len(r),
            ]);
            words.extend(match collective {
                Collective::AllToAll | Collective::AllToAllUneven => {
                    [case.sends(r), case.receives(r)].concat()
                }
                _ => counts.repeat(2),
            });
            file.extend(
                words
                    .into_iter()
                    .flat_map(|word| (word as i32).to_ne_bytes()),
            );
            file.extend(bytemuck::cast_slice::<T, u8>(&inputs[r]));
        }
        self.comparisons.push(Box::new(move |group, outputs| {
            let next = |(rank, rest): (usize, &mut &[u8])| {
                let bytes = ..case.output_len(rank) * size_of::<T>();
                let has_output = *rest.split_off_first().unwrap() == 1;
                has_output.then(|| bytemuck::pod_collect_to_vec(rest.split_off(bytes).unwrap()))
            };
            let expected = outputs.iter_mut().enumerate().map(next).collect();
            case.check_on(group, &inputs, |_| expected).map(drop)
        }));
    }

    /// What each rank of the oracle writes.
    fn ask(&self, oracle: &Path) -> Vec<Vec<u8>> {
        let folder = tempfile::tempdir().unwrap();
        let path = |stem: &str, rank: usize| folder.path().join(format!("{stem}.{rank}"));
        for (rank, file) in self.files.iter().enumerate() {
            std::fs::write(path("in", rank), file).unwrap();
        }
        let size = self.files.len();
        let mut mpirun = mpirun(size, Transport::Mpi, folder.path());
        // Its AVX sums of 8 and 16 bits saturate, except in the tail.
        mpirun.args(["--mca", "op", "^avx", "--timeout", "300"]);
        succeed(mpirun.arg(oracle).arg(folder.path()));
        (0..size)
            .map(|rank| std::fs::read(path("out", rank)).unwrap())
            .collect()
    }
}

fn succeed(command: &mut Command) {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}");
}

#[test]
fn every_collective_agrees_with_open_mpi() {
    if !has_open_mpi("mpirun") || !has_open_mpi("mpicc") {
        return skip("Open MPI's mpicc and mpirun");
    }
    let folder = tempfile::tempdir().unwrap();
    let (source, oracle) = (folder.path().join("oracle.c"), folder.path().join("oracle"));
    std::fs::write(&source, include_str!("../mpi_oracle.c")).unwrap();
    succeed(Command::new("mpicc").arg(source).arg("-o").arg(&oracle));
    for (drivers, engine, ops) in [
        (&[Lavapipe; 2][..], Engine::Host, &OPS[..]),
        (&[Lavapipe; 3], Engine::Device, &OPS[..1]),
        (&[Cpu; 5], Engine::Host, &OPS),
    ] {
        on(drivers, |builder| {
            let group = builder.engine(engine).memory(Memory::Discrete).build()?;
            let calls = Calls::new(group.size(), ops);
            let files = calls.ask(&oracle);
            let mut outputs: Vec<_> = files.iter().map(Vec::as_slice).collect();
            (calls.comparisons.iter()).try_for_each(|compare| compare(&group, &mut outputs))?;
            assert!(outputs.iter().all(|rest| rest.is_empty()));
            Ok(())
        });
    }
}
