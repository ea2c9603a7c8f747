//! Plans again without a link whose memory can't be had. A driver may refuse an import long after
//! the probe's passed, as when it has pinned all the pages that it may.

use std::sync::Arc;

use super::{Executor, Pass};
use crate::Result;

impl Executor {
    /// The pass that `plan` makes, once the arena has its slots. A link that fails is given up for
    /// good, unless the user asked for it or the next one fails too.
    pub(super) fn provided(
        &mut self,
        mut plan: impl FnMut(&mut Self) -> Result<Arc<Pass>>,
    ) -> Result<Arc<Pass>> {
        let (mut before, mut losses) = (None, Vec::new());
        let outcome = loop {
            let pass = match plan(self) {
                Ok(pass) => pass,
                Err(error) => break Err(error),
            };
            let Err(shortfall) = self.arena.reserve(&self.members, &pass.plan) else {
                break Ok(pass);
            };
            let Some(loss) = shortfall.loss.filter(|_| !self.link_is_forced) else {
                break Err(shortfall.error);
            };
            before.get_or_insert_with(|| self.machine.clone());
            if !loss.apply(&mut self.machine) {
                break Err(shortfall.error);
            }
            losses.push(loss);
            self.forget_plans();
            self.arena.clear();
        };
        match (before, &outcome) {
            (None, _) => {}
            (Some(machine), Err(_)) => {
                self.machine = machine;
                self.forget_plans();
            }
            (Some(_), Ok(_)) => {
                for loss in &losses {
                    let (rank, why) = (loss.rank, &loss.why);
                    tracing::warn!("on rank {rank} {why}; it takes a slower link from now on");
                }
                self.losses.lock().extend(losses);
            }
        }
        outcome
    }

    pub(super) fn forget_plans(&mut self) {
        self.plans.clear();
        self.cached_steps = 0;
    }
}
