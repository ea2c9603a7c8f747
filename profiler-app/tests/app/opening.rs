//! Opening, following and comparing runs.

use std::fs;

use allfold_profiler::{App, Recent, Selection, Source};
use allfold_trace::Kind;
use egui::Key;

use crate::driver::{Driver, MS, SMALL};
use crate::made_up::MadeUp;

/// Of [`SMALL`]: a batch, and for each rank two scopes, a call and twelve steps.
const SPANS_A_ROUND: usize = 1 + 2 * 15;

fn spans(app: &App) -> usize {
    app.document()
        .map_or(0, |document| document.trace().spans().len())
}

#[test]
fn the_start_page_offers_a_sample_with_overlap_and_a_slow_loader() {
    let mut driver = Driver::new(App::default());
    assert!(driver.app().document().is_none());
    driver.click("Explore a sample trace");
    let trace = driver.document().trace();
    assert_eq!(trace.warnings(), [] as [&str; 0]);
    for kind in [Kind::Compute, Kind::Copy, Kind::Call] {
        assert!(
            trace.spans().iter().any(|span| span.kind == kind),
            "no {kind:?}"
        );
    }
    assert!(driver.shows("Emulated GPUs") && driver.shows("load batch"));
    let analysis = allfold_trace::Analysis::new(trace);
    // Only the slow step waits for host code. The others wait for kernels that stand in their queues.
    let path = &analysis.critical_path;
    assert!(path.total_ns(allfold_trace::Part::Host) < path.length_ns() / 2);
    let hidden = analysis.hidden_share();
    assert!(hidden > Some(0.3), "{hidden:?}");
}

#[test]
fn a_dropped_file_opens_whole_and_is_offered_again_at_the_next_start() {
    let state = tempfile::tempdir().unwrap();
    let start = || Driver::new(App::new(Recent::in_file(state.path().join("state/recent"))));
    let mut first = start();
    let path = first.path("a run.json.gz");
    SMALL.write(&path, 2);
    first.drop_file(&path);
    assert_eq!(spans(first.app()), 2 * SPANS_A_ROUND);
    let view = first.document().visible_ns();
    assert!(view.start <= 0 && view.end >= 37 * MS, "{view:?}");

    let mut second = start();
    second.click("a run.json.gz");
    assert_eq!(second.document().trace().files(), [path]);
}

#[test]
fn a_typed_folder_opens() {
    let mut driver = Driver::new(App::default());
    SMALL.write(&driver.path("run.json"), 1);
    driver.click("Path");
    driver.type_text(driver.path("").to_str().unwrap());
    driver.press(Key::Enter);
    assert_eq!(spans(driver.app()), SPANS_A_ROUND);
}

#[test]
fn a_file_that_is_no_trace_is_named_and_the_open_run_stays() {
    let mut driver = Driver::with_run();
    let path = driver.path("notes.json");
    fs::write(&path, "not a trace").unwrap();
    driver.drop_file(&path);
    assert!(driver.shows("notes.json"));
    assert_eq!(spans(driver.app()), 3 * SPANS_A_ROUND);
    driver.click("Dismiss");
    assert_eq!(driver.app().error(), None);
}

#[test]
fn a_file_that_was_cut_off_opens_with_its_warning() {
    let mut driver = Driver::with_run();
    let path = driver.path("run.json");
    let bytes = fs::read(&path).unwrap();
    fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
    driver.drop_file(&path);
    let warning = driver.document().trace().warnings()[0].clone();
    assert!(!driver.shows(&warning));
    driver.click("Warnings");
    assert!(driver.shows(&warning));
}

#[test]
fn a_followed_file_grows_under_the_selection_and_can_be_replaced() {
    let mut driver = Driver::new(App::default());
    let path = driver.path("live.json");
    let mut writer = SMALL.create(&path);
    driver.open(Source::Followed(vec![path.clone()]));
    assert!(driver.shows("Waiting for the first span"));
    let mut grow = |driver: &mut Driver, round| {
        SMALL.round(&mut writer, round);
        writer.flush().unwrap();
        driver.until(|app| spans(app) == (round as usize + 1) * SPANS_A_ROUND);
    };
    grow(&mut driver, 0);
    grow(&mut driver, 1);
    let forward = driver.span("rank 1", "forward", 21 * MS);
    driver.click_span(forward);
    grow(&mut driver, 2);
    assert_eq!(driver.selected(), forward);
    assert!(driver.document().visible_ns().end >= 56 * MS);

    drop(writer);
    SMALL.write(&path, 1);
    driver.until(|app| spans(app) == SPANS_A_ROUND);
    assert_eq!(*driver.document().selection(), Selection::None);
}

#[test]
fn a_baseline_is_compared_swapped_and_put_away() {
    let mut driver = Driver::with_run();
    let path = driver.path("slower.json");
    MadeUp {
        unit_ns: 2 * SMALL.unit_ns,
        ..SMALL
    }
    .write(&path, 3);
    let total = |driver: &Driver| {
        let total = &driver.document().diff()?.total;
        total.before_ns.zip(total.after_ns)
    };
    driver.click("Comparison");
    driver.drop_file(&path);
    assert_eq!(total(&driver), Some((112 * MS, 56 * MS)));
    assert!(
        driver.document().visible_ns().end >= 112 * MS,
        "both runs fit"
    );
    driver.click("Swap");
    assert_eq!(total(&driver), Some((56 * MS, 112 * MS)));
    driver.click("Stop comparing");
    assert_eq!(total(&driver), None);
}

#[test]
fn every_panel_copes_with_odd_traces_in_a_small_window() {
    let span = |ts, dur| {
        format!(
            r#"{{"ph":"X","cat":"kernel","name":"nccl","pid":0,"tid":1,"ts":{ts},"dur":{dur}}}"#
        )
    };
    let host = r#"{"ph":"X","name":"","pid":"a","tid":"b","ts":5,"dur":1}"#.to_owned();
    for events in [span(0_u64, 0_u64), span(0, 2_000_000_000_000_000), host] {
        let mut driver = Driver::new(App::default());
        let path = driver.path("odd.json");
        fs::write(&path, format!("[{events}]")).unwrap();
        driver.drop_file(&path);
        driver.click("Comparison");
        driver.drop_file(&path);
        for tab in [
            "Findings",
            "Collectives",
            "Kernels",
            "Idle",
            "Links",
            "Ranks",
            "Comparison",
        ] {
            driver.click(tab);
        }
        driver.harness.set_size([300.0, 200.0].into());
        for key in [Key::W, Key::C, Key::E, Key::F, Key::D] {
            driver.press(key);
        }
        assert_eq!((spans(driver.app()), driver.app().error()), (1, None));
    }
}
