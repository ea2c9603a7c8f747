//! Sub-groups that their members make alone, and the end of those that are dropped.

use std::sync::Arc;

use allfold_plan::Team;

use super::{Runtime, State};
use crate::{Error, Result};

impl Runtime {
    /// The next team of `ranks` within `parent`, for those of them that are `makers`.
    pub(crate) fn subgroup(
        &self,
        parent: &Team,
        ranks: Arc<[u32]>,
        makers: &[u32],
    ) -> Result<Arc<Team>> {
        self.check()?;
        let state = &mut *self.state.lock();
        self.forget_dropped_teams(state);
        (state.teams.subgroup(parent.id, ranks, makers)).map_err(Error::invalid)
    }

    pub(super) fn forget_dropped_teams(&self, state: &mut State) {
        let forgotten = state.teams.forget_dropped(&mut state.sequencer);
        if let Some(remote) = state.remote.as_mut().filter(|_| !forgotten.is_empty()) {
            state.runs.forget(&forgotten);
            remote.absences.forget(&forgotten);
            remote
                .sequencer
                .forget(|team| forgotten.binary_search(&team).is_ok());
        }
    }
}
