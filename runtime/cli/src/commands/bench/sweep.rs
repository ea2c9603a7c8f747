//! Times a collective, `keyed` or `decode` at each size, in nccl-tests' table.
//!
//! A workload turns each [`Case`] into [`Contenders`]. The rest is shared.

use std::rc::Rc;

use allfold::wgpu30::RankExt;
use allfold::{Group, Op};
use allfold_plan::DType;

use super::callers::Callers;
use super::contender::{self, Contenders};
use super::options::{Baseline, Options};
use super::outcome::{check_writable, finish};
use super::table::{self, Row, Table};
use super::{Workload, by_hand, decode, network};
use crate::base::collective::Collective;
use crate::base::element::with_element;
use crate::base::error::{Result, failed, usage};
use crate::base::process;
use crate::group::other_than_wgpu;
use crate::job;
use crate::measure::case::Case;
use crate::measure::operands::Buffers;
use crate::measure::timing::warn_of_debug_build;

/// What the options come to.
struct Bench<'a> {
    options: &'a Options,
    collective: Collective,
    /// The collectives in one iteration.
    calls: usize,
    baseline: Option<Baseline>,
}

pub(super) fn run(options: &Options) -> Result<()> {
    let bench = Bench::new(options)?;
    let sizes = options.sizes()?;
    let arithmetic = options.arithmetic(bench.collective.reduces())?;
    check_writable(options)?;
    let group = options.open_for_threads()?;
    bench.check_group(&group)?;
    let roots = options.roots(group.size())?;
    let roots = roots.take(if bench.collective.has_root() {
        usize::MAX
    } else {
        1
    });
    let mut cases = Vec::new();
    for arithmetic in arithmetic {
        for root in roots.clone() {
            for &bytes in &sizes {
                cases.push(bench.case(group.size(), arithmetic, root, bytes)?);
            }
        }
    }
    let callers = Rc::new(Callers::new(
        &group,
        options.threads.into(),
        options.waiting,
    )?);
    warn_of_debug_build();

    let mut table = Table::new(bench.baseline, options.tuning == 1);
    table.head(&bench.title(), &group)?;
    let mut rows = Vec::new();
    for case in cases {
        let measure = |in_place| {
            let case = Case { in_place, ..case };
            let has_both = matches!(options.workload, Workload::Collective(_));
            let exists = case.exists() && (in_place || has_both);
            exists
                .then(|| bench.measure(&group, &callers, case))
                .transpose()
        };
        let pair = [measure(false)?, measure(true)?];
        table.line(case, &pair)?;
        rows.extend(pair.into_iter().flatten());
    }
    table::foot(&rows)?;
    finish(options, &group, &rows, |row| row.wrong)
}

impl<'a> Bench<'a> {
    fn new(options: &'a Options) -> Result<Self> {
        let workload = options.workload;
        let (collective, calls, fitting) = match workload {
            Workload::Collective(each) if each.reduces() => (each, None, Baseline::ByHand),
            Workload::Collective(each) => (each, None, Baseline::Copies),
            Workload::Keyed => (Collective::AllReduce, Some(200), Baseline::Blocking),
            Workload::Decode => (Collective::AllReduce, Some(64), Baseline::ByHand),
            _ => unreachable!("it has a driver of its own"),
        };
        if let Some(asked) = options.against.filter(|&asked| asked != fitting) {
            return Err(usage!(
                "{workload} has no {asked} baseline; use --against {fitting}"
            ));
        }
        if calls.is_none() && options.calls.is_some() {
            return Err(usage!("--calls is for keyed and decode, not {workload}"));
        }
        match options.against {
            Some(Baseline::Copies) => process::require_alone("the copies baseline")?,
            Some(Baseline::ByHand) if collective != Collective::AllReduce => {
                process::require_alone(&format!("the by-hand baseline of {workload}"))?;
            }
            _ => {}
        }
        let mut baseline = options.against.or(calls.map(|_| fitting));
        if baseline == Some(Baseline::ByHand)
            && process::count() > 1
            && let Some(obstacle) = network::obstacle()
        {
            if options.against.is_some() {
                return Err(network::refusal(obstacle));
            }
            log::warn!("{workload} runs with no baseline, since that needs MPI and {obstacle}");
            baseline = None;
        }
        Ok(Self {
            options,
            collective,
            calls: options.calls.or(calls).unwrap_or(1) as usize,
            baseline,
        })
    }

    fn title(&self) -> String {
        let Options {
            workload, group, ..
        } = self.options;
        let buffers = self.options.buffers.name();
        let each = match self.calls {
            1 => String::new(),
            calls => format!(" of {calls} calls"),
        };
        let threads = match self.options.threads {
            1 => String::new(),
            threads => format!("{threads} threads, "),
        };
        let wire = self.options.wire_in_title();
        format!(
            "allfold bench {workload}: {threads}{buffers} buffers, link {}, engine {}, algorithm {}, \
             memory {}{wire}; median times{each}",
            group.link, group.engine, group.algorithm, group.memory
        )
    }

    /// The baseline, if it is written in plain wgpu.
    fn wgpu_baseline(&self) -> Option<Baseline> {
        self.baseline
            .filter(|&baseline| baseline != Baseline::Blocking)
    }

    fn check_group(&self, group: &Group) -> Result<()> {
        let (threads, ranks) = (usize::from(self.options.threads), group.ranks().len());
        if self.options.workload == Workload::Decode && threads != 1 && threads != ranks {
            return Err(usage!(
                "decode takes -t only with -g 1: submit_and_all_reduce blocks, so a thread can \
                 call it for one rank or for all"
            ));
        }
        self.options.buffers.check_wrappable(group)?;
        let needs_wgpu = match self.wgpu_baseline() {
            Some(baseline) => format!("the {baseline} baseline"),
            None if self.options.workload == Workload::Decode => "decode".to_owned(),
            None if self.options.buffers == Buffers::Plain => "--buffers plain".to_owned(),
            None => return Ok(()),
        };
        match group.ranks().iter().find(|rank| rank.device().is_err()) {
            Some(rank) => Err(usage!(
                "{needs_wgpu} needs a wgpu device on every rank, and rank {} is {}",
                rank.index(),
                other_than_wgpu(rank)
            )),
            None => Ok(()),
        }
    }

    /// The case for a size, which is rounded down to whole elements for each part.
    fn case(
        &self,
        ranks: usize,
        (element_type, op): (DType, Op),
        root: usize,
        bytes: u64,
    ) -> Result<Case> {
        let case = Case {
            collective: self.collective,
            element_type,
            op,
            root,
            ranks,
            count: 0,
            in_place: true,
            wire: self.options.wire,
        };
        if self.options.workload == Workload::Decode {
            if (element_type, op) != (DType::F32, Op::Sum) {
                return Err(usage!("decode is an f32 sum, not {element_type} {op}"));
            }
            let most = decode::MAX_BYTES;
            if bytes > most {
                return Err(usage!("decode takes at most {most} bytes, not {bytes}"));
            }
            if bytes < 4 {
                return Err(usage!(
                    "decode needs sizes of at least 4 bytes, not {bytes}"
                ));
            }
        }
        let Some(baseline) = self.wgpu_baseline() else {
            return Ok(case.sized(bytes));
        };
        // wgpu copies only whole words.
        let least = element_type.bytes().max(4) * case.parts() as u64;
        if bytes < least {
            return Err(usage!(
                "the {baseline} baseline needs sizes of at least {least} bytes, not {bytes}"
            ));
        }
        if baseline == Baseline::ByHand && by_hand::fold_for(element_type, op).is_none() {
            return Err(usage!(
                "the by-hand baseline has no {op} of {element_type}: it serves f32, f64, and \
                 integers with any operation but avg"
            ));
        }
        if baseline == Baseline::ByHand && op == Op::Avg {
            process::require_alone("MPI has no avg, so its by-hand baseline")?;
        }
        Ok(case.sized(bytes - bytes % least))
    }

    fn contenders(&self, group: &Group, callers: &Rc<Callers>, case: Case) -> Result<Contenders> {
        match self.options.workload {
            Workload::Fold | Workload::Kernels | Workload::Bus => unreachable!("it runs by itself"),
            Workload::Decode => decode::contenders(
                group,
                callers,
                case,
                self.calls,
                self.baseline,
                self.options,
            ),
            Workload::Collective(_) | Workload::Keyed => with_element!(case.element_type, T => {
                contender::collectives::<T>(group, callers, case, self.calls, self.baseline, self.options)
            }),
        }
    }

    fn measure(&self, group: &Group, callers: &Rc<Callers>, case: Case) -> Result<Row> {
        let mut contenders = self.contenders(group, callers, case)?;
        let Options {
            agg_iters,
            average,
            threads,
            ..
        } = *self.options;
        let calls = self.calls * agg_iters as usize;
        let (warm_up, iterations) = self.options.iterations(case.bytes(), calls);
        // MPI's own calls have no deadline, so none may start unless every process is ready.
        job::barrier()?;
        for contender in &mut contenders {
            contender.prepare(iterations)?;
        }
        group.synchronize()?;
        let times_us =
            average.of_turns(contenders.len(), (warm_up, iterations), |index, length| {
                contenders[index].time(length)
            })?;
        let time_us = times_us[0] / f64::from(agg_iters);
        let mut wrong = None;
        for _ in 0..self.options.check {
            let mut check = |index: usize| match contenders.get_mut(index) {
                Some(contender) => contender.check()?.map(job::sum).transpose(),
                None => Ok(None),
            };
            wrong = check(0)?.map(|more| more + wrong.unwrap_or(0));
            if let (Some(baseline), Some(wrong @ 1..)) = (self.baseline, check(1)?) {
                let bytes = case.bytes();
                return Err(failed!(
                    "the {baseline} baseline got {wrong} elements wrong at {bytes} bytes"
                ));
            }
        }
        let time_of = |baseline| (self.baseline == Some(baseline)).then(|| times_us[1]);
        let algbw = case.bytes() as f64 * self.calls as f64 / time_us / 1e3;
        Ok(Row {
            bytes: case.bytes(),
            count: case.count,
            element_type: case.element_type.name(),
            op: case.collective.reduces().then(|| case.op.to_string()),
            root: case.collective.has_root().then_some(case.root),
            in_place: case.in_place,
            threads,
            agg_iters,
            calls: self.calls,
            iterations,
            time_us,
            algbw,
            busbw: algbw * case.bus_factor(),
            wrong,
            ran: contenders[0].ran().everywhere()?,
            by_hand_us: time_of(Baseline::ByHand),
            by_hand_upload: contenders.last().and_then(|contender| contender.upload()),
            copies_us: time_of(Baseline::Copies),
            blocking_us: time_of(Baseline::Blocking),
        })
    }
}
