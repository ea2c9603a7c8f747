//! What a collective really did.

use allfold_plan::{Lane, Links, Pass};

use crate::{Algorithm, Engine, Link};

/// The links, engines and algorithm that one call really used, taken from the steps that were
/// executed. None of them is ever `Auto`. Across processes, the links and engines are those that this
/// process used.
///
/// ```
/// use allfold::{Engine, Group, Op};
///
/// let group = Group::builder().ranks(2).engine(Engine::Host).build()?;
/// let x = group.shard(&[1u32, 2])?;
/// let report = group.all_reduce(x.shards(), Op::Sum)?;
/// assert_eq!(report.engines(), [Engine::Host]);
/// println!("the data crossed {:?}", report.links());
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    links: Links,
    algorithm: Option<Algorithm>,
    on_device: bool,
    on_host: bool,
}

impl Report {
    /// The links that data crossed, best first.
    pub fn links(&self) -> Vec<Link> {
        self.links.iter().map(Link::from_plan).collect()
    }

    /// The engines that did arithmetic. Both are listed if some ranks used kernels while the CPU
    /// stood in for others, whose devices can't compute the result exactly. Conversions for a
    /// [wire](crate::Start::wire) do not count.
    pub fn engines(&self) -> Vec<Engine> {
        let engines = [
            (self.on_device, Engine::Device),
            (self.on_host, Engine::Host),
        ];
        (engines
            .into_iter()
            .filter_map(|(ran, engine)| ran.then_some(engine)))
        .collect()
    }

    /// The algorithm of the reduction, or `None` for a call that did no arithmetic.
    pub fn algorithm(&self) -> Option<Algorithm> {
        self.algorithm
    }

    /// The device engine if any kernel ran.
    pub(crate) fn engine(&self) -> Engine {
        if self.on_device {
            Engine::Device
        } else {
            Engine::Host
        }
    }

    pub(crate) fn of(Pass { request, plan, .. }: &Pass) -> Self {
        let folds = request.reduction.is_some();
        let lanes =
            || (plan.folds()).filter_map(|(lane, it)| it.conversion.is_none().then_some(lane));
        Self {
            links: plan.links,
            algorithm: folds.then(|| Algorithm::from_plan(plan.choice.algorithm)),
            on_device: lanes().any(|lane| lane != Lane::Host),
            on_host: lanes().any(|lane| lane == Lane::Host),
        }
    }

    /// That of a call which the host has run with no plan, by `algorithm` if it folds.
    pub(crate) fn of_host(links: Links, algorithm: Option<Algorithm>) -> Self {
        Self {
            links,
            algorithm,
            on_device: false,
            on_host: algorithm.is_some(),
        }
    }

    pub(crate) fn of_engines(on_device: bool, on_host: bool) -> Self {
        Self {
            on_device,
            on_host,
            ..Self::default()
        }
    }

    pub(crate) fn merged(self, other: Self) -> Self {
        Self {
            links: self.links.union(other.links),
            algorithm: self.algorithm.or(other.algorithm),
            on_device: self.on_device || other.on_device,
            on_host: self.on_host || other.on_host,
        }
    }
}
