//! The plans of recent batches, by their [shapes](super::job::Job::shape), and what they were made for.

use std::collections::VecDeque;
use std::sync::Arc;

use allfold_plan::{Machine, Pass, Preferences};
use foldhash::HashMap;

/// The most steps that the cache holds, a few MiB of them.
const CACHED_STEPS: usize = 16 << 10;

pub(super) struct Cache {
    /// The links as they are now.
    pub(super) machine: Arc<Machine>,
    pub(super) preferences: Preferences,
    /// The first pass of each shape, and whether it has been used since eviction last passed it.
    passes: HashMap<Arc<[u64]>, (Arc<Pass>, bool)>,
    /// The shapes, in the order in which eviction comes to them.
    order: VecDeque<Arc<[u64]>>,
    steps: usize,
}

/// A small plan's key and slots weigh about as much as 16 steps.
fn weight(pass: &Pass) -> usize {
    pass.plan.steps.len() + 16
}

impl Cache {
    pub(super) fn new(machine: Machine, preferences: Preferences) -> Self {
        Self {
            machine: Arc::new(machine),
            preferences,
            passes: HashMap::default(),
            order: VecDeque::new(),
            steps: 0,
        }
    }

    /// The first pass for `shape`, or else the machine to plan one for.
    pub(super) fn get(&mut self, shape: &[u64]) -> Result<Arc<Pass>, Arc<Machine>> {
        let (pass, is_used) = (self.passes.get_mut(shape)).ok_or_else(|| self.machine.clone())?;
        *is_used = true;
        Ok(pass.clone())
    }

    /// Keeps `pass`, unless the machine has changed while it was planned. Plans that are used again
    /// outlast any number of shapes that come once.
    pub(super) fn insert(&mut self, shape: &[u64], pass: &Arc<Pass>) {
        if !Arc::ptr_eq(&pass.machine, &self.machine) || self.passes.contains_key(shape) {
            return;
        }
        self.steps += weight(pass);
        while self.steps > CACHED_STEPS
            && let Some(oldest) = self.order.pop_front()
        {
            let (old, is_used) = self.passes.get_mut(&oldest).expect("the two agree");
            if std::mem::take(is_used) {
                self.order.push_back(oldest);
            } else {
                self.steps -= weight(old);
                self.passes.remove(&oldest);
            }
        }
        let shape = Arc::<[u64]>::from(shape);
        self.passes.insert(shape.clone(), (pass.clone(), false));
        self.order.push_back(shape);
    }
}
