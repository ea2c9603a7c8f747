//! A machine as the cost model takes it, and what the model says of a call there.

use allfold::internal;
use allfold_plan::{
    Algorithm, Choice, Direction, Engine, Hardware, Machine, Network, Node, Prediction,
    Preferences, Process, Request, Resource, UserBuffer, choose, simulate,
};
use serde::Serialize;

use super::trial::Trial;

/// A row is much faster than one that takes this many times as long.
const MUCH: f64 = 1.1;

pub(super) struct Model {
    /// One host as a running group measures it. So the plans are those that would really run.
    pub(super) machine: Machine,
    /// That host as it is.
    pub(super) hardware: Hardware,
    /// What the buffers of each of its ranks are like.
    pub(super) buffers: Vec<UserBuffer>,
    pub(super) uplink_names: Vec<String>,
    /// How many there are like it, each with one process.
    pub(super) hosts: usize,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Row {
    pub(super) bytes: u64,
    /// Null without arithmetic.
    pub(super) algorithm: Option<String>,
    pub(super) engine: String,
    /// Whether the options, as they were given, choose this.
    pub(super) chosen: bool,
    /// Whether that is for its shorter time on the user's queue, though another row is much faster.
    pub(super) spares_queue: bool,
    chunk_bytes: u64,
    pub(super) time_us: f64,
    /// How long it keeps the busiest of the queues that the user's work shares.
    queue_us: f64,
    algbw: f64,
    pub(super) busbw: f64,
    pub(super) bottleneck: Bottleneck,
    #[serde(skip)]
    pub(super) choice: Choice,
    #[serde(skip)]
    cost_ns: f64,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Bottleneck {
    kind: &'static str,
    pub(super) name: String,
    /// The share of the time for which it is fully used. Null for latency.
    pub(super) busy: Option<f64>,
}

impl Model {
    pub(super) fn ranks(&self) -> usize {
        self.hosts * self.machine.nodes.len()
    }

    pub(super) fn request(&self, trial: Trial) -> Request {
        let ranks = (0..self.ranks() as u32).zip(self.buffers.iter().cycle());
        let buffers = ranks.map(|(rank, &buffer)| UserBuffer { rank, ..buffer });
        trial.request(&Vec::from_iter(buffers))
    }

    /// What `asked` chooses, and each other algorithm that it leaves on the faster engine.
    pub(super) fn rows(&self, trial: Trial, asked: Preferences) -> Vec<Row> {
        let request = self.request(trial);
        let chosen = Row {
            chosen: true,
            ..self.row(trial, &request, asked)
        };
        if !trial.collective.reduces() || asked.algorithm.is_some() {
            return vec![chosen];
        }
        let engines = match asked.engine {
            // Between hosts, the data is in host memory anyway.
            None if self.hosts == 1 => vec![Some(Engine::Host), Some(Engine::Device)],
            engine => vec![engine],
        };
        let row = |algorithm| {
            if algorithm == chosen.choice.algorithm {
                return chosen.clone();
            }
            let forced = engines.iter().map(|&engine| Preferences {
                algorithm: Some(algorithm),
                engine,
                ..asked
            });
            let rows = forced.map(|forced| self.row(trial, &request, forced));
            let fastest = rows.min_by(|a, b| a.time_us.total_cmp(&b.time_us));
            fastest.expect("there is an engine")
        };
        let mut rows = Algorithm::ALL.map(row);
        // A ring is passed over for its order of addition.
        let others = rows
            .iter()
            .filter(|it| it.choice.algorithm != Algorithm::Ring);
        let faster = others.filter(|it| MUCH * it.time_us < chosen.time_us);
        let least_cost_ns = faster.map(|it| it.cost_ns).reduce(f64::min);
        for row in rows.iter_mut().filter(|row| row.chosen) {
            row.spares_queue = least_cost_ns.is_some_and(|ns| row.cost_ns <= ns);
        }
        rows.into()
    }

    pub(super) fn row(&self, trial: Trial, request: &Request, preferences: Preferences) -> Row {
        // The root's host has the most to do, and the one before it is the last that data reaches.
        let first = trial.root / self.machine.nodes.len();
        let mut hosts = vec![first, (first + self.hosts - 1) % self.hosts];
        hosts.dedup();
        let outcomes = hosts.into_iter().map(|host| {
            let (machine, hardware) = self.seen_from(host);
            let plan = choose(&machine, request, preferences);
            (simulate(&hardware, request, &plan), plan.choice)
        });
        let slowest = outcomes.max_by(|a, b| a.0.time_ns.total_cmp(&b.0.time_ns));
        let (prediction, choice) = slowest.expect("there is a host");
        let (engine, algorithm) = internal::options(choice);
        let (bytes, bus_factor) = trial.size_and_bus_factor(self.ranks());
        let algbw = bytes as f64 / prediction.time_ns;
        Row {
            bytes,
            algorithm: trial.collective.reduces().then(|| algorithm.to_string()),
            engine: engine.to_string(),
            chosen: false,
            spares_queue: false,
            chunk_bytes: choice.chunk_bytes,
            time_us: prediction.time_ns / 1e3,
            queue_us: prediction.main_queue_ns / 1e3,
            algbw,
            busbw: algbw * bus_factor,
            bottleneck: self.bottleneck(&prediction),
            choice,
            cost_ns: prediction.cost_ns(),
        }
    }

    /// The whole job, as the process on `host` knows it.
    fn seen_from(&self, host: usize) -> (Machine, Hardware) {
        let (mut machine, mut hardware) = (self.machine.clone(), self.hardware.clone());
        if self.hosts == 1 {
            return (machine, hardware);
        }
        let (each, first) = (self.machine.nodes.len(), host * self.machine.nodes.len());
        let elsewhere = Node {
            device: None,
            reaches_pages: true,
            reaches_shared: true,
            clique: None,
            peer: false,
        };
        machine.nodes = vec![elsewhere; self.ranks()];
        machine.nodes[first..][..each].clone_from_slice(&self.machine.nodes);
        let devices = self.machine.nodes.iter().filter_map(|node| node.device);
        machine.network = Some(Network {
            starts: (0..=self.ranks() as u32).step_by(each).collect(),
            peers: (0..self.hosts as u32)
                .map(|machine| Process {
                    machine,
                    has_devices: true,
                    card: None,
                })
                .collect(),
            distant_link: allfold_plan::Link::Mpi,
            here: host as u32,
            max_slot_bytes: devices.map(|it| it.max_slot_bytes).fold(u64::MAX, u64::min),
        });
        for cards in [&mut hardware.cards, &mut machine.hardware.cards] {
            (cards.iter_mut().flatten()).for_each(|card| card.first_rank += first as u32);
            cards.resize(self.ranks(), None);
            cards.rotate_right(first);
        }
        (machine, hardware)
    }

    fn bottleneck(&self, prediction: &Prediction) -> Bottleneck {
        let way = |direction| match direction {
            Direction::Download => "down",
            Direction::Upload => "up",
        };
        let plain = |kind, name: &str| (kind, name.to_owned());
        let (kind, name) = match prediction.bottleneck {
            None => plain("latency", "latency"),
            Some(Resource::Submits) => plain("submits", "the host's submits"),
            Some(Resource::HostEngine) => plain("host-engine", "host engine"),
            Some(Resource::Cores) => plain("cores", "the host's cores"),
            Some(Resource::HostMemory) => plain("host-memory", "host memory"),
            Some(Resource::Sending) => plain("network", "network, out"),
            Some(Resource::Receiving) => plain("network", "network, in"),
            Some(Resource::Queue(rank)) => ("queue", format!("rank {rank}'s queue")),
            Some(Resource::CardMemory(rank)) => ("card-memory", format!("rank {rank}'s memory")),
            Some(Resource::Slot(rank, direction)) => {
                ("slot", format!("rank {rank}'s slot, {}", way(direction)))
            }
            Some(Resource::Uplink(index, direction)) => {
                let name = &self.uplink_names[index as usize];
                ("uplink", format!("{name}, {}", way(direction)))
            }
        };
        let busy = prediction.bottleneck.map(|_| prediction.busy_share);
        Bottleneck { kind, name, busy }
    }
}
