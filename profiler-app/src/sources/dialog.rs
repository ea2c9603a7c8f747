//! The system's file dialog, without stopping the frames.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

use allfold_trace::Table;
use egui::Context;
use rfd::{AsyncFileDialog, FileHandle};

/// A missing dialog reports a cancellation, but sooner than any person could.
const TOO_SOON: Duration = Duration::from_millis(300);

/// What the user is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DialogKind {
    Files,
    Folder,
    BaselineFiles,
    BaselineFolder,
    /// Where to write a table.
    Export(Table),
}

#[derive(Debug)]
pub(crate) enum Answer {
    Chosen(Vec<PathBuf>),
    Cancelled,
    NoDialog,
}

#[derive(Debug)]
pub(crate) struct Dialog {
    pub(crate) kind: DialogKind,
    answer: Receiver<Answer>,
}

impl Dialog {
    /// Call this on the main thread: macOS makes its dialogs nowhere else.
    pub(crate) fn open(ctx: &Context, kind: DialogKind) -> Self {
        let dialog = AsyncFileDialog::new();
        let answer = match kind {
            DialogKind::Folder | DialogKind::BaselineFolder => {
                await_choice(ctx, dialog.pick_folders())
            }
            DialogKind::Files | DialogKind::BaselineFiles => await_choice(
                ctx,
                dialog
                    .add_filter("Traces", &["json", "gz", "sqlite"])
                    .pick_files(),
            ),
            DialogKind::Export(table) => {
                let dialog = dialog.set_file_name(format!("{}.csv", table.label()));
                let choice = dialog.add_filter("CSV", &["csv"]).save_file();
                await_choice(ctx, async { Some(vec![choice.await?]) })
            }
        };
        Self { kind, answer }
    }

    pub(crate) fn poll(&self) -> Option<Answer> {
        match self.answer.try_recv() {
            Ok(answer) => Some(answer),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => Some(Answer::NoDialog),
        }
    }
}

fn await_choice(
    ctx: &Context,
    choice: impl Future<Output = Option<Vec<FileHandle>>> + Send + 'static,
) -> Receiver<Answer> {
    let (sender, receiver) = channel();
    let (ctx, opened) = (ctx.clone(), Instant::now());
    std::thread::spawn(move || {
        _ = sender.send(match pollster::block_on(choice) {
            Some(files) if !files.is_empty() => {
                Answer::Chosen(files.iter().map(|file| file.path().to_owned()).collect())
            }
            _ if opened.elapsed() < TOO_SOON => Answer::NoDialog,
            _ => Answer::Cancelled,
        });
        ctx.request_repaint();
    });
    receiver
}
