//! The app in egui_kittest's harness, with the gestures that the tests share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allfold_profiler::{App, Document, Selection, Source, install_theme};
use allfold_trace::SpanId;
use egui::{Color32, Event, Key, Modifiers, PointerButton, Pos2, Rect, Shape};
use egui_kittest::Harness;
use egui_kittest::kittest::Queryable;
use tempfile::TempDir;

use crate::made_up::MadeUp;

pub(crate) const MS: i64 = 1_000_000;
/// Two ranks, and a unit of a millisecond.
pub(crate) const SMALL: MadeUp = MadeUp {
    ranks: 2,
    chunks: 4,
    unit_ns: MS as u64,
};
const DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Driver {
    pub(crate) harness: Harness<'static, App>,
    folder: TempDir,
}

#[derive(Debug)]
struct Dropped(PathBuf);

impl egui::DroppedFile for Dropped {
    fn path(&self) -> &Path {
        &self.0
    }

    fn bytes(&self) -> Result<Vec<u8>, String> {
        std::fs::read(&self.0).map_err(|error| error.to_string())
    }
}

impl Driver {
    pub(crate) fn new(app: App) -> Self {
        let harness = (Harness::builder()
            .with_size([1440.0, 900.0])
            .with_step_dt(1.0 / 60.0))
        .with_max_steps(120)
        .with_context_setup(install_theme)
        .build_ui_state(|ui, app: &mut App| app.ui(ui), app);
        Self {
            harness,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    /// With three rounds of [`SMALL`] open.
    pub(crate) fn with_run() -> Self {
        let mut driver = Self::new(App::default());
        let path = driver.path("run.json");
        SMALL.write(&path, 3);
        driver.open(Source::Files(vec![path]));
        driver
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn app(&self) -> &App {
        self.harness.state()
    }

    pub(crate) fn document(&self) -> &Document {
        self.app().document().expect("a run is open")
    }

    pub(crate) fn in_view_ns(&self) -> i64 {
        let view = self.document().visible_ns();
        view.end - view.start
    }

    /// The span of a name and group that is running at `at_ns`.
    pub(crate) fn span(&self, group: &str, name: &str, at_ns: i64) -> SpanId {
        let trace = self.document().trace();
        let mut ids = (0..trace.spans().len() as u32).map(SpanId);
        let found = ids.find(|&id| {
            trace.name(id) == name
                && trace.group(trace.group_of(id)).name == group
                && trace.span(id).time_ns().contains(&at_ns)
        });
        found.expect("the run has such a span")
    }

    pub(crate) fn selected(&self) -> SpanId {
        match self.document().selection() {
            Selection::Span(id) => *id,
            other => panic!("{other:?} is selected"),
        }
    }

    pub(crate) fn shows(&self, text: &str) -> bool {
        self.harness
            .query_all_by_label_contains(text)
            .next()
            .is_some()
    }

    /// The colour in which the last frame filled a span.
    pub(crate) fn fill_of(&self, id: SpanId) -> Color32 {
        let at = self
            .document()
            .span_rect(id)
            .expect("it is in view")
            .center();
        let meshes = self
            .harness
            .output()
            .shapes
            .iter()
            .filter_map(|it| match &it.shape {
                Shape::Mesh(mesh) => Some(mesh),
                _ => None,
            });
        let mut quads = meshes.flat_map(|mesh| mesh.vertices.chunks_exact(4));
        let quad = quads.rfind(|quad| Rect::from_two_pos(quad[0].pos, quad[3].pos).contains(at));
        quad.expect("it is painted")[0].color
    }

    pub(crate) fn until(&mut self, is_done: impl Fn(&App) -> bool) {
        let began = Instant::now();
        self.harness.run_steps(2);
        while !is_done(self.app()) {
            assert!(began.elapsed() < DEADLINE, "it never happened");
            std::thread::sleep(Duration::from_millis(2));
            self.harness.step();
        }
        self.harness.run_steps(2);
    }

    pub(crate) fn settle(&mut self) {
        self.until(|app| !app.is_busy());
    }

    pub(crate) fn open(&mut self, source: Source) {
        self.harness.state_mut().open(source);
        self.settle();
    }

    pub(crate) fn drop_file(&mut self, path: &Path) {
        let file = Arc::new(Dropped(path.to_owned()));
        self.harness.input_mut().dropped_files.push(file);
        self.settle();
    }

    pub(crate) fn press(&mut self, key: Key) {
        self.harness.key_press(key);
        self.settle();
    }

    pub(crate) fn type_text(&mut self, text: &str) {
        self.harness.event(Event::Text(text.to_owned()));
        self.settle();
    }

    pub(crate) fn click(&mut self, label: &str) {
        self.harness.get_by_label(label).click();
        self.settle();
    }

    /// A click, if the two are the same.
    pub(crate) fn drag(&mut self, from: Pos2, to: Pos2) {
        for (pos, pressed) in [(from, true), (to, false)] {
            self.harness.hover_at(pos);
            let (button, modifiers) = (PointerButton::Primary, Modifiers::NONE);
            self.harness.event(Event::PointerButton {
                pos,
                button,
                pressed,
                modifiers,
            });
        }
        self.settle();
    }

    pub(crate) fn click_span(&mut self, id: SpanId) {
        let at = self
            .document()
            .span_rect(id)
            .expect("it is in view")
            .center();
        self.drag(at, at);
    }
}
