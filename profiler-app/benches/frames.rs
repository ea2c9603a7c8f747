//! The time of a frame, from input to triangles, at every zoom of a trace of ten million spans.
//!
//! `cargo bench -p allfold-profiler` makes the trace up; with `-- FILE...` it opens those.

#[path = "../tests/app/made_up.rs"]
mod made_up;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use allfold_profiler::{App, Headless, Source};
use allfold_trace::units;
use egui::{Event, Key, Modifiers, Pos2, pos2, vec2};

const SIZE: egui::Vec2 = vec2(1920.0, 1080.0);
const POINTER: Pos2 = pos2(1000.0, 420.0);
const FRAMES: usize = 60;
/// Between one row of the results and the next.
const ZOOM: f32 = 4.0;

fn main() -> ExitCode {
    let given = std::env::args_os()
        .skip(1)
        .filter(|argument| argument != "--bench");
    let mut paths: Vec<_> = given.map(PathBuf::from).collect();
    let folder = tempfile::tempdir().expect("a temporary folder");
    if paths.is_empty() {
        paths.push(folder.path().join("made-up.json.gz"));
        eprintln!("writing the trace");
        let run = made_up::MadeUp {
            ranks: 8,
            chunks: 32,
            unit_ns: 100_000,
        };
        run.write(&paths[0], 12_611);
    }
    eprintln!("loading");
    let mut app = App::default();
    app.open(Source::Files(paths));
    let mut screen = Headless::new(app, SIZE, 1.0);
    screen.settle();
    let Some(document) = screen.app.document() else {
        eprintln!("error: {}", screen.app.error().unwrap_or_default());
        return ExitCode::from(2);
    };
    println!(
        "{} spans, {} x {} pixels, {FRAMES} frames a row",
        document.trace().spans().len(),
        SIZE.x,
        SIZE.y
    );
    println!(
        "{:>10} {:>10} {:>10} {:>10}",
        "in view", "median", "slowest", "triangles"
    );

    // With every group open, the timeline is full of rows. Counters and colours by name add to that.
    for name in [Key::E, Key::M, Key::N] {
        screen.frame([true, false].map(|pressed| key(name, pressed)).to_vec());
    }
    screen.settle();
    let mut last_ns = i64::MAX;
    while in_view_ns(&screen) < last_ns / 2 {
        last_ns = in_view_ns(&screen);
        measure(&mut screen);
        screen.frame(vec![Event::PointerMoved(POINTER), Event::Zoom(ZOOM)]);
    }
    ExitCode::SUCCESS
}

/// The view and the pointer move in every frame, so that little of the last frame can be reused.
fn measure(screen: &mut Headless) {
    let (in_view, mut triangles) = (units::duration(in_view_ns(screen)), 0);
    let mut times_ns: Vec<_> = (0..FRAMES)
        .map(|frame| {
            let zoom = if frame < FRAMES / 2 { 1.03 } else { 1.0 / 1.03 };
            let pointer = POINTER + vec2(frame as f32, frame as f32 * 3.0);
            let began = Instant::now();
            let drawn = screen.frame(vec![Event::PointerMoved(pointer), Event::Zoom(zoom)]);
            let time_ns = began.elapsed().as_nanos() as i64;
            let count = drawn.iter().map(|part| match &part.primitive {
                egui::epaint::Primitive::Mesh(mesh) => mesh.indices.len() / 3,
                egui::epaint::Primitive::Callback(_) => 0,
            });
            triangles = triangles.max(count.sum());
            time_ns
        })
        .collect();
    times_ns.sort_unstable();
    let [median, slowest] = [FRAMES / 2, FRAMES - 1].map(|at| units::duration(times_ns[at]));
    println!("{in_view:>10} {median:>10} {slowest:>10} {triangles:>10}");
}

fn in_view_ns(screen: &Headless) -> i64 {
    let view = screen.app.document().expect("it stays open").visible_ns();
    view.end - view.start
}

fn key(key: Key, pressed: bool) -> Event {
    Event::Key {
        key,
        physical_key: None,
        pressed,
        repeat: false,
        modifiers: Modifiers::NONE,
    }
}
