//! The steps of a run: PyTorch's `ProfilerStep#`, or a scope that repeats.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::median;
use crate::model::stem;
use crate::{GroupId, Kind, SpanId, Trace};

/// Fewer repeats are no pattern.
const MIN_REPEATS: usize = 3;
/// Of the time from its first start to its last end, a scope that holds whole steps fills this much.
const FILLS: f64 = 0.75;
/// One that fills this much is a step by another name.
const WRAPS: f64 = 0.97;
/// How many median deviations an outlier is above the median. That is about six standard ones.
const DEVIATIONS: i64 = 9;
/// Less than this more is the scheduler's noise.
const MIN_EXCESS_NS: i64 = 100_000;

/// One iteration, on the rank where it took longest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// Such as `ProfilerStep#3`, or `train #3`.
    pub name: String,
    /// From its start to its end.
    pub time_ns: Range<i64>,
    /// The scope that it begins with.
    pub span: SpanId,
    /// Whether it took far longer than the others.
    pub is_outlier: bool,
}

impl Step {
    /// Its length.
    pub fn duration_ns(&self) -> i64 {
        self.time_ns.end - self.time_ns.start
    }
}

#[derive(Default)]
pub(super) struct Steps {
    pub(super) all: Vec<Step>,
    pub(super) usual_ns: Option<i64>,
    /// Those of the scopes that hold whole steps, and so tell nothing of what a step spends its time on.
    pub(super) names: HashSet<u32>,
}

/// The scopes that share a name but for a number at its end. Each group's are in order of time.
struct Repeats<'a> {
    stem: &'a str,
    groups: Vec<Vec<SpanId>>,
}

/// Each has a name of its own, which tells nothing of the code within it.
pub(super) fn is_profiler_step(name: &str) -> bool {
    name.starts_with("ProfilerStep#")
}

pub(super) fn steps(trace: &Trace, run_ns: &Range<i64>) -> Steps {
    let mut all = repeats(trace);
    let wrappers = all
        .iter()
        .filter(|it| it.count() >= MIN_REPEATS && it.fills(trace, WRAPS));
    let wrappers = Vec::from_iter(wrappers.flat_map(|it| it.groups.iter().flatten().copied()));
    let labelled = all.iter().position(|it| it.stem == "ProfilerStep");
    let Some(repeats) = labelled
        .map(|index| all.swap_remove(index))
        .or_else(|| choose(trace, all))
    else {
        return Steps::default();
    };
    let holds_steps = labelled.is_some() || repeats.fills(trace, FILLS);
    let mut steps = repeats.steps(trace, holds_steps, run_ns.end);
    steps.sort_by_key(|step| (step.time_ns.start, step.span));
    let usual_ns = mark_outliers(&mut steps, labelled.is_none() && !repeats.is_named_so());
    let scopes = repeats.groups.iter().flatten().filter(|_| holds_steps);
    Steps {
        all: steps,
        usual_ns,
        names: scopes
            .chain(&wrappers)
            .map(|&id| trace.span(id).name)
            .collect(),
    }
}

fn repeats(trace: &Trace) -> Vec<Repeats<'_>> {
    let (mut by_name, mut by_stem) = (
        HashMap::<_, Vec<_>>::default(),
        BTreeMap::<_, BTreeMap<GroupId, Vec<_>>>::new(),
    );
    for (id, span) in trace.iter() {
        let may_be_scope = matches!(span.kind, Kind::Compute | Kind::Host | Kind::Annotation);
        let is_step =
            || trace.is_scope(id) || (span.kind == Kind::Host && is_profiler_step(trace.name(id)));
        if may_be_scope && is_step() && !trace.is_open(id) {
            by_name
                .entry((span.name, trace.group_of(id)))
                .or_default()
                .push(id);
        }
    }
    for ((name, group), ids) in by_name {
        let groups = by_stem.entry(stem(trace.args.string(name))).or_default();
        groups.entry(group).or_default().extend(ids);
    }
    // Of scopes within one of the same name, only the outer counts.
    let outermost = |mut ids: Vec<SpanId>| {
        ids.sort_unstable_by_key(|&id| (trace.span(id).start_ns, -trace.span(id).end_ns, id));
        ids.dedup_by(|inner, outer| trace.span(*inner).end_ns <= trace.span(*outer).end_ns);
        ids
    };
    let repeats = by_stem.into_iter().map(|(stem, groups)| Repeats {
        stem,
        groups: groups.into_values().map(outermost).collect(),
    });
    repeats.collect()
}

/// Of the scopes that repeat through most of the run, the one that is named like a step, or holds
/// whole steps, or repeats least.
fn choose<'a>(trace: &Trace, mut all: Vec<Repeats<'a>>) -> Option<Repeats<'a>> {
    all.retain(|it| it.count() >= MIN_REPEATS);
    let longest_ns = all.iter().map(|it| it.reach_ns(trace)).max()?;
    all.retain(|it| it.reach_ns(trace) >= longest_ns / 2);
    let most_groups = all.iter().map(|it| it.groups.len()).max()?;
    all.into_iter().min_by_key(|it| {
        let (holds_steps, first_ns) =
            (it.fills(trace, FILLS), trace.span(it.groups[0][0]).start_ns);
        let is_named_so = holds_steps && it.is_named_so();
        (
            !is_named_so,
            it.groups.len() < most_groups,
            !holds_steps,
            it.count(),
            first_ns,
        )
    })
}

fn reach_ns(trace: &Trace, ids: &[SpanId]) -> i64 {
    trace.span(ids[ids.len() - 1]).end_ns - trace.span(ids[0]).start_ns
}

impl Repeats<'_> {
    fn count(&self) -> usize {
        self.groups.iter().map(Vec::len).max().unwrap_or(0)
    }

    fn reach_ns(&self, trace: &Trace) -> i64 {
        self.groups
            .iter()
            .map(|ids| reach_ns(trace, ids))
            .max()
            .unwrap_or(0)
    }

    fn is_named_so(&self) -> bool {
        let stem = self.stem.to_lowercase();
        ["step", "iter", "iteration"]
            .iter()
            .any(|word| stem.ends_with(word))
    }

    fn fills(&self, trace: &Trace, share: f64) -> bool {
        self.groups.iter().all(|ids| {
            let total_ns: f64 = ids
                .iter()
                .map(|&id| trace.span(id).duration_ns() as f64)
                .sum();
            total_ns >= share * reach_ns(trace, ids) as f64
        })
    }

    /// A scope that is only a part of each step marks its start.
    fn steps(&self, trace: &Trace, holds_steps: bool, end_ns: i64) -> Vec<Step> {
        // A followed run may lack its first repeats, and the numbers count those too.
        let earlier = |ids: &[SpanId]| -> usize {
            ids.iter()
                .filter_map(|id| trace.earlier_scopes.get(id))
                .sum()
        };
        let count = self.groups.iter().map(|ids| earlier(ids) + ids.len()).max();
        let mut longest = HashMap::<String, Step>::default();
        for ids in &self.groups {
            let earlier = earlier(ids);
            let names = HashSet::from_iter(ids.iter().map(|&id| trace.span(id).name));
            let is_numbered = names.len() == ids.len() && trace.name(ids[0]) != self.stem;
            if !is_numbered && Some(earlier + ids.len()) < count {
                continue;
            }
            let mut previous_ns = 0;
            for (index, &id) in ids.iter().enumerate() {
                let mut time_ns = trace.span(id).time_ns();
                if !holds_steps {
                    // Nothing marks the end of the last, so it is taken to be no longer than the one before.
                    let next_ns = ids.get(index + 1).map(|&next| trace.span(next).start_ns);
                    let last_ns = (time_ns.start + previous_ns).min(end_ns).max(time_ns.end);
                    time_ns.end = next_ns.unwrap_or(last_ns);
                    previous_ns = time_ns.end - time_ns.start;
                }
                let name = match is_numbered {
                    true => trace.name(id).to_owned(),
                    false => format!("{} #{}", trace.name(id), earlier + index),
                };
                let key = if is_numbered {
                    name.clone()
                } else {
                    (earlier + index).to_string()
                };
                let step = Step {
                    name,
                    time_ns,
                    span: id,
                    is_outlier: false,
                };
                if longest
                    .get(&key)
                    .is_none_or(|it| it.duration_ns() < step.duration_ns())
                {
                    longest.insert(key, step);
                }
            }
        }
        longest.into_values().collect()
    }
}

/// Returns the usual length. `is_guess` says that nothing but its repeating made the scope a step.
fn mark_outliers(steps: &mut [Step], is_guess: bool) -> Option<i64> {
    let usual_ns = median(steps.iter().map(Step::duration_ns))?;
    let deviation_ns = median(steps.iter().map(|it| (it.duration_ns() - usual_ns).abs()))?;
    let least_ns = match steps.len() {
        ..MIN_REPEATS => return Some(usual_ns),
        // So few tell little of how much steps vary.
        MIN_REPEATS..8 => usual_ns,
        _ => usual_ns / 2,
    };
    let least_ns = least_ns
        .max(deviation_ns.saturating_mul(DEVIATIONS))
        .max(MIN_EXCESS_NS);
    let is_slow = |&index: &usize| steps[index].duration_ns() - usual_ns >= least_ns;
    let slow = Vec::from_iter((0..steps.len()).filter(is_slow));
    // If every nth is slow, the scope is a layer, and that is where the true step ends.
    let is_layer = is_guess && slow.len() > 1 && {
        let period = slow[1] - slow[0];
        slow.windows(2).all(|pair| pair[1] - pair[0] == period)
            && period > 1
            && slow.len() + 1 >= steps.len() / period
    };
    slow.into_iter()
        .for_each(|index| steps[index].is_outlier = !is_layer);
    Some(usual_ns)
}
