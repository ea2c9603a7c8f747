//! Writes a table as CSV, without stopping the frames.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use allfold_trace::Table;
use egui::Context;

use crate::state::figures::Figures;

#[derive(Debug)]
pub(super) struct Export(JoinHandle<Result<(), String>>);

impl Export {
    pub(super) fn start(ctx: &Context, figures: Arc<Figures>, table: Table, path: PathBuf) -> Self {
        ctx.request_repaint();
        Self(std::thread::spawn(move || {
            std::fs::write(&path, figures.analysis().csv(figures.trace(), table))
                .map_err(|cause| format!("cannot write {}: {cause}", path.display()))
        }))
    }

    /// Takes the exports that have ended out of `all`, and gives the error of one that failed.
    pub(super) fn collect(ctx: &Context, all: &mut Vec<Self>) -> Option<String> {
        if !all.is_empty() {
            ctx.request_repaint_after_secs(0.05);
        }
        let ended = all.extract_if(.., |export| export.0.is_finished());
        let bug = |_| Err("the export stopped at a bug in allfold-profiler".to_owned());
        ended
            .filter_map(|export| export.0.join().unwrap_or_else(bug).err())
            .last()
    }
}
