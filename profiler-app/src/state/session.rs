//! What is open, what is being opened, and what the user has asked for in this frame.

use std::path::PathBuf;
use std::sync::Arc;

use allfold_trace::{Options, Pattern, Table};

use super::document::Document;
use crate::sources::dialog::DialogKind;
use crate::sources::loading::{Loader, Source};
use crate::sources::recent::Recent;
use crate::sources::run::Run;

/// What a panel asks of the app. It happens at the end of the frame.
#[derive(Debug)]
pub(crate) enum Command {
    Open(Source),
    Compare(Source),
    ShowDialog(DialogKind),
    SwapRuns,
    StopFollowing,
    /// Has a followed run keep its early spans.
    KeepAll,
    /// Reads the runs again, with these kernels as communication.
    SetPattern(Option<Pattern>),
    Export(Table, PathBuf),
    CancelLoading,
    ShowError(String),
    DismissError,
    Close,
    SwitchTheme,
    Help,
}

#[derive(Debug, Default)]
pub(crate) struct Session {
    pub(crate) document: Option<Document>,
    pub(crate) recent: Recent,
    /// Reads the run that is to replace the open one.
    pub(crate) loading: Option<Loader>,
    /// Reads more of the open one.
    pub(crate) following: Option<Loader>,
    pub(crate) loading_baseline: Option<Loader>,
    pub(crate) options: Options,
    pub(crate) typed_path: String,
    pub(crate) typed_pattern: String,
    pub(crate) commands: Vec<Command>,
    /// Why the last thing that was asked for did not happen.
    pub(crate) error: Option<String>,
}

impl Session {
    pub(crate) fn awaits_baseline(&self) -> bool {
        self.document
            .as_ref()
            .is_some_and(Document::awaits_baseline)
    }

    /// Makes the baseline the open run, and the open run the baseline.
    pub(crate) fn swap_runs(&mut self) {
        if let Some(document) = &mut self.document
            && let Some(baseline) = document.baseline.take()
        {
            let old = std::mem::replace(document, Document::new(baseline));
            document.set_baseline(Some(old.run));
            self.following = None;
        }
    }

    /// Takes what the loaders have for this frame.
    pub(crate) fn poll_loaders(&mut self) {
        if let Some(result) = self.loading.as_ref().and_then(Loader::poll) {
            let loader = self.loading.take();
            match result {
                Ok(run) => {
                    self.following = loader.filter(|_| matches!(run.source, Source::Followed(_)));
                    self.show_run(run);
                }
                Err(error) => (self.error, self.loading_baseline) = (Some(error), None),
            }
        }
        if let Some(document) = self.document.as_mut().filter(|_| self.loading.is_none()) {
            match self.following.as_ref().and_then(Loader::poll) {
                Some(Ok(run)) => document.update(Arc::new(run)),
                Some(Err(error)) => (self.error, self.following) = (Some(error), None),
                None => {}
            }
            if let Some(result) = self.loading_baseline.as_ref().and_then(Loader::poll) {
                self.loading_baseline = None;
                match result {
                    Ok(run) => document.set_baseline(Some(Arc::new(run))),
                    Err(error) => self.error = Some(error),
                }
            }
        }
    }

    fn show_run(&mut self, run: Run) {
        self.recent.add(run.source.paths());
        let mut document = Document::new(Arc::new(run));
        if let Some(old) = self
            .document
            .take_if(|old| old.run.source == document.run.source)
        {
            (document.tab, document.query) = (old.tab, old.query);
        }
        self.document = Some(document);
    }
}
