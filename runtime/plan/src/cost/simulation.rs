//! Plays a plan through as the executor would, with a clock in place of devices.
//!
//! One thread submits each lane's next beat once the host has seen its dependencies end, runs the
//! host's steps, and otherwise sleeps on what holds up the earliest step. Meanwhile the lanes work
//! through what they were given, and slow each other wherever they need the same resource.

use std::collections::VecDeque;
use std::ops::Range;

use super::Hardware;
use super::peers::{self, Sender};
use super::sharing::Sharing;
use super::work::{Prices, Work};
use crate::{HOST_RUN_BYTES, Lane, Plan, Request, Step};

/// Runs `plan`, and returns the clock at its end, with what each resource was asked for.
pub(super) fn play(hardware: &Hardware, request: &Request, plan: &Plan) -> Sharing {
    let mut simulation = Simulation::new(hardware, request, plan);
    simulation.relay();
    simulation.sharing
}

/// A lane of a device or of the network.
struct Queue {
    lane: Lane,
    steps: Vec<u32>,
    /// How many of them it has been given.
    issued: usize,
    tasks: VecDeque<Task>,
    /// Whether a task that it has taken is under way.
    is_busy: bool,
}

/// What a lane does next.
enum Task {
    /// Waits for a submit to reach it, at this time.
    Arrival(f64),
    /// Waits for another host to send.
    Peer(Sender),
    /// Takes up a submit.
    Work(Work),
    Step(u32),
    /// Says that these of its steps are done.
    Signal(Range<usize>),
}

struct Simulation<'a> {
    hardware: &'a Hardware,
    plan: &'a Plan,
    prices: Prices<'a>,
    sharing: Sharing,
    queues: Vec<Queue>,
    /// The other end of each receive, in order.
    senders: Vec<Sender>,
    /// When each step was given to its lane; infinite until it is.
    issued_ns: Vec<f64>,
    /// When the host can see that each step is done; infinite until it is.
    seen_ns: Vec<f64>,
    ended: Vec<usize>,
}

/// The owner of the executor's own work. A queue's is its position.
const EXECUTOR: usize = usize::MAX;

impl<'a> Simulation<'a> {
    fn new(hardware: &'a Hardware, request: &'a Request, plan: &'a Plan) -> Self {
        let mut queues: Vec<Queue> = Vec::new();
        for (id, step) in (0..).zip(&plan.steps) {
            let Step { lane, .. } = *step;
            if lane == Lane::Host {
                continue;
            }
            // The executor serves the devices first.
            let order = |lane: Lane| (lane.rank().is_none(), lane.index());
            match queues.binary_search_by_key(&order(lane), |queue| order(queue.lane)) {
                Ok(at) => queues[at].steps.push(id),
                Err(at) => queues.insert(
                    at,
                    Queue {
                        lane,
                        steps: vec![id],
                        issued: 0,
                        tasks: VecDeque::new(),
                        is_busy: false,
                    },
                ),
            }
        }
        Self {
            hardware,
            plan,
            prices: Prices::new(hardware, request, plan),
            sharing: Sharing::new(hardware.resources().count()),
            queues,
            senders: peers::senders(hardware, plan),
            issued_ns: vec![f64::INFINITY; plan.steps.len()],
            seen_ns: vec![f64::INFINITY; plan.steps.len()],
            ended: Vec::new(),
        }
    }

    fn step(&self, id: u32) -> &'a Step {
        &self.plan.steps[id as usize]
    }

    fn relay(&mut self) {
        let steps = &self.plan.steps;
        let on_host = (0..steps.len() as u32).filter(|&id| steps[id as usize].lane == Lane::Host);
        let on_host = Vec::from_iter(on_host);
        let mut on_host = &on_host[..];
        loop {
            let mut has_submitted = false;
            for queue in 0..self.queues.len() {
                has_submitted |= self.submit_ready(queue);
            }
            if let count @ 1.. = self.run_host_steps(on_host) {
                on_host = &on_host[count..];
                continue;
            }
            let heads = self.queues.iter().flat_map(|q| q.steps.get(q.issued));
            let Some(&earliest) = heads.chain(on_host.first()).min() else {
                break;
            };
            if let (false, Some(obstacle)) = (has_submitted, self.obstacle(earliest)) {
                self.wait_for(obstacle);
            }
        }
        for queue in 0..self.queues.len() {
            let last = self.queues[queue].steps.last();
            self.wait_for(*last.expect("a queue has a step"));
        }
    }

    /// Runs the ready ones among the next beat's steps of `left`, and says how many.
    fn run_host_steps(&mut self, left: &[u32]) -> usize {
        let mut bytes = 0;
        for (count, &id) in left.iter().enumerate() {
            let step = self.step(id);
            if bytes >= HOST_RUN_BYTES
                || step.beat != self.step(left[0]).beat
                || self.obstacle(id).is_some()
            {
                return count;
            }
            self.run(self.prices.step(step));
            self.seen_ns[id as usize] = self.sharing.now_ns;
            let chunk = &self.plan.chunks[step.chunk as usize].bytes;
            bytes += chunk.end - chunk.start;
        }
        left.len()
    }

    /// The first step that keeps `id` from being issued. A copy queue waits for the other lanes of
    /// its card by itself.
    fn obstacle(&self, id: u32) -> Option<u32> {
        let step = self.step(id);
        let card_of = |lane: Lane| Some(self.hardware.card(lane.rank()?).first_rank);
        step.after.iter().copied().find(|&earlier| {
            let waits_on_card = || {
                matches!(step.lane, Lane::Copy(..))
                    && self.issued_ns[earlier as usize].is_finite()
                    && card_of(step.lane) == card_of(self.step(earlier).lane)
            };
            self.seen_ns[earlier as usize] > self.sharing.now_ns && !waits_on_card()
        })
    }

    /// Submits the ready steps of a queue's next beat, or all ready messages, and says whether
    /// there were any.
    fn submit_ready(&mut self, at: usize) -> bool {
        let queue = &self.queues[at];
        let (first, left) = (queue.issued, &queue.steps[queue.issued..]);
        let is_ready = |&&id: &&u32| {
            let Step { lane, beat, .. } = *self.step(id);
            (lane.rank().is_none() || beat == self.step(left[0]).beat)
                && self.obstacle(id).is_none()
        };
        let batch = first..first + left.iter().take_while(is_ready).count();
        if batch.is_empty() {
            return false;
        }
        let (lane, last) = (queue.lane, queue.steps[..first].last().copied());
        let card = lane.rank().map(|rank| self.hardware.card(rank));
        let in_software = card.is_some_and(|card| card.on_host_cores);
        // On lavapipe a submit waits until the one before has run.
        if let Some(last) = last.filter(|_| in_software) {
            self.run_until_done(last);
        }
        self.run(self.prices.submit(lane, batch.len()));

        let (now_ns, launch_ns) = (self.sharing.now_ns, self.one_way_ns(lane));
        let queue = &mut self.queues[at];
        queue.issued = batch.end;
        queue.tasks.push_back(match in_software {
            true => Task::Work(self.prices.on_cores(launch_ns, 1.0)),
            false => Task::Arrival(now_ns + launch_ns),
        });
        for position in batch.clone() {
            let id = queue.steps[position];
            self.issued_ns[id as usize] = now_ns;
            if lane == Lane::Receive {
                queue.tasks.push_back(Task::Peer(self.senders[position]));
            }
            queue.tasks.push_back(Task::Step(id));
            // Each message completes by itself.
            if card.is_none() {
                queue.tasks.push_back(Task::Signal(position..position + 1));
            }
        }
        queue.tasks.extend(card.map(|_| Task::Signal(batch)));
        true
    }

    /// What a submit takes to reach `lane`, and its signal to reach the host.
    fn one_way_ns(&self, lane: Lane) -> f64 {
        lane.rank().map_or(0.0, |rank| {
            let card = self.hardware.card(rank);
            (card.round_trip_ns - card.submit_ns).max(0.0) / 2.0
        })
    }

    fn run_until_done(&mut self, id: u32) {
        self.start_lanes();
        while self.seen_ns[id as usize].is_infinite() {
            self.advance();
        }
    }

    /// Sleeps until the host sees that step `id` is done.
    fn wait_for(&mut self, id: u32) {
        self.run_until_done(id);
        let seen_ns = self.seen_ns[id as usize];
        if seen_ns > self.sharing.now_ns {
            self.run(pause(seen_ns - self.sharing.now_ns));
            self.sharing.now_ns = self.sharing.now_ns.max(seen_ns);
        }
    }

    /// Does `work` on the executor's thread.
    fn run(&mut self, work: Work) {
        self.start_lanes();
        self.sharing.start(EXECUTOR, work);
        while !self.advance() {}
    }

    /// Moves on until some work ends, and says whether the executor's did.
    fn advance(&mut self) -> bool {
        self.ended.clear();
        self.sharing.advance(&mut self.ended);
        for &at in self.ended.iter().filter(|&&owner| owner != EXECUTOR) {
            self.queues[at].is_busy = false;
        }
        self.start_lanes();
        self.ended.contains(&EXECUTOR)
    }

    /// Gives every idle lane its next work.
    fn start_lanes(&mut self) {
        let mut has_signalled = true;
        while std::mem::take(&mut has_signalled) {
            for at in 0..self.queues.len() {
                while !self.queues[at].is_busy
                    && let Some(task) = self.next_task(at)
                {
                    let now_ns = self.sharing.now_ns;
                    let work = match task {
                        Task::Arrival(at_ns) => pause(at_ns - now_ns),
                        Task::Peer(sender) => pause(sender.arrival_ns(&self.issued_ns) - now_ns),
                        Task::Work(work) => work,
                        Task::Step(id) => self.prices.step(self.step(id)),
                        Task::Signal(batch) => {
                            let seen_ns = now_ns + self.one_way_ns(self.queues[at].lane);
                            for &id in &self.queues[at].steps[batch] {
                                self.seen_ns[id as usize] = seen_ns;
                            }
                            has_signalled = true;
                            continue;
                        }
                    };
                    if work.alone_ns > 0.0 {
                        self.queues[at].is_busy = true;
                        self.sharing.start(at, work);
                    }
                }
            }
        }
    }

    /// Takes a lane's next task, unless that waits for another lane.
    fn next_task(&mut self, at: usize) -> Option<Task> {
        let (steps, seen_ns) = (&self.plan.steps, &self.seen_ns);
        let is_done = |&earlier: &u32| seen_ns[earlier as usize].is_finite();
        self.queues[at].tasks.pop_front_if(|task| match *task {
            Task::Step(id) => steps[id as usize].after.iter().all(is_done),
            Task::Peer(sender) => sender.arrival_ns(&self.issued_ns).is_finite(),
            _ => true,
        })
    }
}

fn pause(alone_ns: f64) -> Work {
    Work {
        alone_ns,
        ..Work::default()
    }
}
