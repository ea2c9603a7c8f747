//! allfold's collectives: the calls that met, and those that wait or waited in vain.

use foldhash::HashMap;

use super::chain::Chain;
use super::{Collective, LATE_NS};
use crate::analysis::order::{BatchKey, Order, Visited};
use crate::model::Role;
use crate::model::args::Key;
use crate::{GroupId, Kind, SpanId, Trace};

/// A recording and a turn's number in it.
type TurnKey = (Option<u64>, u64);

pub(super) fn all(trace: &Trace, order: &Order) -> Vec<Collective> {
    let turn = |id| Some((trace.owner(id).recording, trace.number(id, Key::Turn)?));
    let (mut matched, mut lone) = (Vec::new(), Vec::new());
    let mut queues = Queues::default();
    for (id, span) in trace.iter() {
        match span.kind {
            Kind::Call => match turn(id) {
                Some(turn) => matched.push((turn, id)),
                None => lone.push(id),
            },
            Kind::Annotation if trace.role(id) == Role::Wait => {
                queues.waits.extend(turn(id).map(|turn| (turn, id)));
            }
            Kind::Compute if !trace.owner(id).is_cpu => {
                let kernels = queues.kernels.entry(trace.group_of(id)).or_default();
                kernels.extend(trace.submit_ns(id).map(|submit_ns| (submit_ns, id)));
            }
            _ => {}
        }
    }
    matched.sort_unstable();
    queues.sort(trace);
    let turns = matched.chunk_by(|a, b| a.0 == b.0);
    let mut sets = Vec::from_iter(turns.map(|turn| Vec::from_iter(turn.iter().map(|it| it.1))));
    join_lone_calls(trace, &mut sets, lone);

    let mut chains = HashMap::<BatchKey, Option<Chain>>::default();
    let mut visited = Visited::new(trace);
    let collective = |spans: Vec<SpanId>| {
        let first = spans[0];
        let operation = trace.args.string(trace.span(first).name).clone();
        let mut collective = Collective::gather(trace, spans, operation, trace.title(first));
        if turn(first).is_none() && wait_for_missing(trace, &mut collective) {
            return collective;
        }
        collective.batch = (trace.effects(first)).find(|&id| trace.span(id).kind == Kind::Batch);
        let matched_ns = collective.time_ns.start + collective.split.waiting_ns;
        let held = queues.holding(trace, &collective, turn(first), matched_ns);
        let free_ns = held.map_or(matched_ns, |held| trace.span(held.0).end_ns);
        let chain = Order::batch_key(trace, first).and_then(|key| {
            let walk = || Chain::walk(trace, order, key, (matched_ns, free_ns), &mut visited);
            *chains.entry(key).or_insert_with(walk)
        });
        match chain.filter(|chain| chain.start_ns >= matched_ns) {
            Some(chain) => chain.explain(trace, &mut collective, matched_ns),
            None => collective.split.queued_ns = collective.time_ns.end - matched_ns,
        }
        if let Some((blocker, late_ns)) = held {
            let split = &mut collective.split;
            // Less than that is the planning that any batch needs.
            let held_ns =
                Some(split.queued_ns.min(free_ns - matched_ns)).filter(|&ns| ns >= LATE_NS);
            let held_ns = held_ns.unwrap_or(0);
            (split.waiting_ns, split.queued_ns) =
                (split.waiting_ns + held_ns, split.queued_ns - held_ns);
            collective.blocker = Some(blocker);
            let late_ns = late_ns.min(split.waiting_ns);
            // A step that shows the same wait knows better when the other queues were free.
            if !collective.has_late_queue() || late_ns > 2 * collective.late_ns {
                collective.add_late_queue(trace, blocker, late_ns);
            }
        }
        collective
    };
    sets.into_iter().map(collective).collect()
}

/// What the ranks' queues had to do for the user.
#[derive(Default)]
struct Queues {
    /// The waits that were recorded as such, by turn.
    waits: Vec<(TurnKey, SpanId)>,
    /// Each time at which a kernel was submitted, and the last to end of all up to then.
    kernels: HashMap<GroupId, Vec<(i64, SpanId)>>,
}

impl Queues {
    fn sort(&mut self, trace: &Trace) {
        self.waits.sort_unstable();
        for kernels in self.kernels.values_mut() {
            kernels.sort_unstable();
            for next in 1..kernels.len() {
                if trace.span(kernels[next - 1].1).end_ns > trace.span(kernels[next].1).end_ns {
                    kernels[next].1 = kernels[next - 1].1;
                }
            }
        }
    }

    /// The last of the user's earlier work to end during a collective, and how much later it did
    /// than the first rank was free.
    fn holding(
        &self,
        trace: &Trace,
        collective: &Collective,
        turn: Option<TurnKey>,
        matched_ns: i64,
    ) -> Option<(SpanId, i64)> {
        let waits = &self.waits[self.waits.partition_point(|wait| Some(wait.0) < turn)..];
        let waits = &waits[..waits.partition_point(|wait| Some(wait.0) == turn)];
        let end_ns = |id: &SpanId| trace.span(*id).end_ns;
        let of_rank = |&call: &SpanId| {
            let group = trace.group_of(call);
            let kernels = self.kernels.get(&group).map_or(&[][..], Vec::as_slice);
            let before = kernels.partition_point(|it| it.0 <= trace.span(call).start_ns);
            let waits = waits
                .iter()
                .map(|it| it.1)
                .filter(|&id| trace.group_of(id) == group);
            let all = waits.chain(kernels[..before].last().map(|it| it.1));
            all.filter(|id| (matched_ns + 1..=collective.time_ns.end).contains(&end_ns(id)))
                .max_by_key(end_ns)
        };
        let ranks = collective.spans.iter().map(of_rank);
        let last = ranks.clone().flatten().max_by_key(end_ns)?;
        let first_ns = ranks
            .map(|id| id.as_ref().map_or(matched_ns, end_ns))
            .min()?;
        Some((last, end_ns(&last) - first_ns))
    }
}

/// Adds the calls without a turn to `sets`. They are open, or never met their peers. Those that would
/// have met share a `meeting`, or in older files a title and some of their time.
fn join_lone_calls(trace: &Trace, sets: &mut Vec<Vec<SpanId>>, mut lone: Vec<SpanId>) {
    let start_ns = |id: &SpanId| trace.span(*id).start_ns;
    lone.sort_by_key(start_ns);
    let Some(first_ns) = lone.first().map(start_ns) else {
        return;
    };
    let end_ns = |set: &[SpanId]| set.iter().map(|&id| trace.span(id).end_ns).max();
    let title = |id| (trace.owner(id).recording, trace.title(id));
    // A call can be open on one rank when it has ended on the others.
    let mut by_title = HashMap::default();
    for (index, set) in sets.iter().enumerate() {
        if end_ns(set) >= Some(first_ns) {
            by_title.insert(title(set[0]), index);
        }
    }
    let mut by_meeting = HashMap::default();
    for id in lone {
        let meeting = trace
            .owner(id)
            .recording
            .zip(trace.number(id, Key::Meeting));
        let fits = |&index: &usize| {
            let set: &[SpanId] = &sets[index];
            let is_other_rank = |&other: &SpanId| trace.group_of(other) != trace.group_of(id);
            let is_elsewhere = meeting.is_some() && trace.number(set[0], Key::Meeting).is_some();
            !is_elsewhere && end_ns(set) >= Some(start_ns(&id)) && set.iter().all(is_other_rank)
        };
        let known = meeting.and_then(|meeting| by_meeting.get(&meeting).copied());
        let known = known.or_else(|| by_title.get(&title(id)).copied().filter(fits));
        let index = known.unwrap_or_else(|| {
            by_title.insert(title(id), sets.len());
            sets.push(Vec::new());
            sets.len() - 1
        });
        by_meeting.extend(meeting.map(|meeting| (meeting, index)));
        sets[index].push(id);
    }
}

/// Counts all of its time as waiting if some rank never came, and says whether that is so.
fn wait_for_missing(trace: &Trace, collective: &mut Collective) -> bool {
    let mut missing = Vec::new();
    for &id in &collective.spans {
        let listed = trace.args.numbers(trace.span(id).args, Key::Missing);
        missing.extend(listed.map(|rank| rank as u32));
        if trace.number(id, Key::Meeting).is_none() {
            missing.extend(trace.text(id, Key::Error).into_iter().flat_map(named_in));
        }
    }
    // A rank that came only once the others had given up was missing all the same.
    let gave_up_ns = collective
        .spans
        .iter()
        .map(|&id| trace.span(id).end_ns)
        .min();
    let in_time = |&&id: &&SpanId| trace.is_open(id) || Some(trace.span(id).start_ns) < gave_up_ns;
    let came = collective.spans.iter().filter(in_time);
    let came = Vec::from_iter(came.filter_map(|&id| trace.owner(id).rank));
    missing.sort_unstable();
    missing.dedup();
    missing.retain(|rank| !came.contains(rank));
    let Some(&first) = missing.first() else {
        return false;
    };
    collective.split.waiting_ns = collective.duration_ns();
    (collective.late, collective.late_rank) = (None, Some(first));
    (collective.late_ns, collective.missing) = (collective.duration_ns(), missing);
    true
}

/// Files without `meeting` say who was missing only in an error such as
/// `all_reduce #3 timed out after 5s: ranks 1, 2 never started it`.
fn named_in(error: &str) -> impl Iterator<Item = u32> {
    let before = error.split_once(" never started").map_or("", |it| it.0);
    let clause = before.rsplit([':', ';']).next().unwrap_or_default();
    clause
        .split([' ', ','])
        .filter_map(|word| word.parse().ok())
}
