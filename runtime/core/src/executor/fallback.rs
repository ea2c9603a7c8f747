//! Plans again without a link whose memory can't be had. A driver may refuse an import long after
//! the probe's passed, as when it has pinned all the pages that it may.

use std::sync::Arc;

use allfold_plan::{Machine, Pass};

use super::Executor;
use super::arena::Reserved;
use super::cache::Cache;
use crate::Result;

impl Executor {
    /// `pass` with its slots, or else what `replan` makes for fewer links. A link that fails is
    /// given up for good, unless the user asked for it or the next one fails too.
    pub(super) fn provide(
        &self,
        mut pass: Arc<Pass>,
        replan: impl Fn(Arc<Machine>) -> Result<Arc<Pass>>,
    ) -> Result<(Arc<Pass>, Reserved<'_>)> {
        let mut losses = Vec::new();
        let reserved = loop {
            let shortfall = match self.arenas.reserve(&self.members, &pass) {
                Ok(reserved) => break reserved,
                Err(shortfall) => shortfall,
            };
            let (mut machine, loss) = (Machine::clone(&pass.machine), shortfall.loss);
            let Some(loss) = loss.filter(|it| !self.link_is_forced && it.apply(&mut machine))
            else {
                return Err(shortfall.error);
            };
            losses.push(loss);
            self.arenas.clear(&pass.plan);
            pass = replan(Arc::new(machine))?;
        };
        for loss in losses {
            let (rank, why) = (loss.rank, &loss.why);
            tracing::warn!("on rank {rank} {why}; it takes a slower link from now on");
            let mut cache = self.cache.lock();
            let mut machine = Machine::clone(&cache.machine);
            loss.apply(&mut machine);
            *cache = Cache::new(machine, cache.preferences);
            self.losses.lock().push(loss);
        }
        Ok((pass, reserved))
    }
}
