//! Zooming, selecting and searching.

use allfold_profiler::Selection;
use egui::{Event, Key, Modifiers, MouseWheelSource, MouseWheelUnit, TouchPhase, vec2};
use egui_kittest::kittest::Queryable;

use crate::driver::{Driver, MS};

#[test]
fn the_keys_zoom_pan_and_return() {
    let mut driver = Driver::with_run();
    let (whole, whole_ns) = (driver.document().visible_ns(), driver.in_view_ns());
    (0..4).for_each(|_| driver.press(Key::W));
    let (close, close_ns) = (driver.document().visible_ns(), driver.in_view_ns());
    assert!(close_ns < whole_ns / 2);
    driver.press(Key::D);
    assert!(driver.document().visible_ns().start > close.start);
    driver.press(Key::A);
    assert_eq!(driver.document().visible_ns(), close);
    driver.press(Key::S);
    assert!(driver.in_view_ns() > close_ns);
    driver.press(Key::Num0);
    assert_eq!(driver.document().visible_ns(), whole);
}

#[test]
fn ctrl_and_the_wheel_zoom_about_the_pointer() {
    let mut driver = Driver::with_run();
    let id = driver.span("rank 0", "forward", 21 * MS);
    let before = driver.document().span_rect(id).unwrap();
    driver.harness.hover_at(before.left_center());
    driver.harness.event(Event::MouseWheel {
        unit: MouseWheelUnit::Line,
        delta: vec2(0.0, 5.0),
        phase: TouchPhase::Move,
        source: MouseWheelSource::Wheel,
        modifiers: Modifiers::COMMAND,
    });
    driver.harness.run_steps(30);
    let after = driver.document().span_rect(id).unwrap();
    assert!(
        after.width() > 1.5 * before.width(),
        "{before:?} to {after:?}"
    );
    assert!((after.left() - before.left()).abs() < 0.5);
}

#[test]
fn the_minimap_moves_the_view() {
    let mut driver = Driver::with_run();
    (0..6).for_each(|_| driver.press(Key::W));
    let (length_ns, map) = (
        driver.in_view_ns(),
        driver.harness.get_by_label("Minimap").rect(),
    );
    driver.drag(map.center(), map.right_center());
    assert_eq!(driver.in_view_ns(), length_ns);
    assert!(driver.document().visible_ns().contains(&(56 * MS)));
}

#[test]
fn a_click_selects_and_the_keys_follow_dependencies_and_rows() {
    let mut driver = Driver::with_run();
    let reduce = driver.span("rank 1", "reduce", 11 * MS);
    driver.click_span(reduce);
    assert_eq!(driver.selected(), reduce);
    assert!(driver.shows("rank 1 · download") && driver.shows("rank 1 · upload"));
    driver.press(Key::OpenBracket);
    assert_eq!(
        driver.selected(),
        driver.span("rank 1", "download", 10 * MS)
    );
    driver.press(Key::Period);
    assert_eq!(
        driver.selected(),
        driver.span("rank 1", "download", 11 * MS)
    );
    driver.press(Key::F);
    assert!(driver.document().visible_ns().contains(&(11 * MS)) && driver.in_view_ns() < 2 * MS);
    driver.press(Key::Escape);
    assert_eq!(*driver.document().selection(), Selection::None);
}

#[test]
fn hovering_shows_a_spans_details_until_the_pointer_leaves() {
    let mut driver = Driver::with_run();
    for (name, at_ns, details) in [
        ("all_reduce", 5 * MS, "Last to arrive: rank 1, +6.00 ms"),
        ("download", 10 * MS, "500 µs  ·  1.00 MiB"),
    ] {
        let rect = driver
            .document()
            .span_rect(driver.span("rank 0", name, at_ns));
        assert!(!driver.shows(details));
        driver.harness.hover_at(rect.unwrap().center());
        driver.settle();
        assert!(driver.shows(details), "{details}");
        driver.harness.hover_at(egui::Pos2::ZERO);
        driver.settle();
        assert!(!driver.shows(details));
    }
    assert_eq!(*driver.document().selection(), Selection::None);
}

#[test]
fn highlighting_the_critical_path_dims_only_what_is_off_it() {
    let mut driver = Driver::with_run();
    let ids = ["rank 1", "rank 0"].map(|rank| driver.span(rank, "forward", 41 * MS));
    let usual = ids.map(|id| driver.fill_of(id));
    driver.press(Key::C);
    assert_eq!(driver.fill_of(ids[0]), usual[0], "the late rank's kernel");
    assert_ne!(driver.fill_of(ids[1]), usual[1]);
    driver.press(Key::C);
    assert_eq!(ids.map(|id| driver.fill_of(id)), usual);
}

#[test]
fn a_dragged_range_is_measured() {
    let mut driver = Driver::with_run();
    let rect = |at_ns| {
        driver
            .document()
            .span_rect(driver.span("rank 0", "forward", at_ns))
            .unwrap()
    };
    let (from, to) = (rect(MS).center(), rect(21 * MS).center());
    driver.drag(from, to);
    let Selection::Range(range) = driver.document().selection() else {
        panic!("no range is selected");
    };
    assert!((range.start - 2 * MS).abs() < MS / 10 && (range.end - 22 * MS).abs() < MS / 10);
    let names = &driver.document().statistics().unwrap().names;
    let backward = names
        .iter()
        .find(|n| driver.document().trace().name(n.longest) == "backward");
    assert_eq!(backward.map(|n| (n.count, n.total_ns)), Some((2, 4 * MS)));
}

#[test]
fn a_search_counts_visits_and_unfolds_its_matches() {
    let mut driver = Driver::with_run();
    driver.press(Key::E);
    let first = driver.span("rank 0", "backward", 11 * MS);
    assert_eq!(driver.document().span_rect(first), None);
    let whole = driver.document().visible_ns();
    driver.press(Key::Slash);
    driver.type_text("BACKW");
    driver.press(Key::W);
    assert_eq!(
        driver.document().visible_ns(),
        whole,
        "typing is not zooming"
    );
    let matches = driver.document().matches().unwrap().spans.clone();
    assert_eq!(matches.len(), 6);
    driver.press(Key::Enter);
    assert_eq!(driver.selected(), matches[0]);
    assert!(driver.document().span_rect(matches[0]).is_some());
    driver
        .harness
        .key_press_modifiers(Modifiers::SHIFT, Key::Enter);
    driver.settle();
    assert_eq!(driver.selected(), matches[5]);
    assert!(driver.shows("6 of 6"));
    driver.press(Key::Escape);
    assert!(driver.document().matches().is_some());
    driver.press(Key::Escape);
    assert!(driver.document().matches().is_none());
}

#[test]
fn a_group_folds_at_a_click() {
    let mut driver = Driver::with_run();
    let ids = ["rank 0", "rank 1"].map(|rank| driver.span(rank, "forward", MS));
    driver.click("rank 0");
    assert_eq!(
        ids.map(|id| driver.document().span_rect(id).is_some()),
        [false, true]
    );
}

#[test]
fn a_finding_zooms_to_the_late_rank() {
    let mut driver = Driver::with_run();
    driver
        .harness
        .get_by_label_contains("rank 1 arrived 6.00 ms late")
        .click();
    driver.settle();
    let (document, id) = (driver.document(), driver.selected());
    assert_eq!(
        document.trace().group(document.trace().group_of(id)).rank,
        Some(1)
    );
    assert!(document.span_rect(id).is_some() && driver.in_view_ns() < 20 * MS);
}

#[test]
fn the_collectives_sort_and_lead_to_their_calls() {
    let mut driver = Driver::with_run();
    assert_eq!(
        driver.document().collective_order()[0],
        1,
        "the longest is first"
    );
    driver.click("Sort by Start");
    assert_eq!(driver.document().collective_order(), [0, 1, 2]);
    driver.click("Sort by Start");
    assert_eq!(driver.document().collective_order(), [2, 1, 0]);
    driver.click("all_reduce #2");
    assert_eq!(
        driver.selected(),
        driver.span("rank 1", "all_reduce", 51 * MS)
    );
    assert!(driver.document().visible_ns().start > 40 * MS);
}

#[test]
fn a_cell_of_the_link_matrix_leads_to_a_copy_on_that_link() {
    let mut driver = Driver::with_run();
    driver.click("Links");
    driver.click("host to rank 1");
    let (trace, id) = (driver.document().trace(), driver.selected());
    assert_eq!(
        (trace.name(id), trace.group(trace.group_of(id)).rank),
        ("upload", Some(1))
    );
}

#[test]
fn help_opens_and_closes_and_the_theme_switches() {
    let mut driver = Driver::with_run();
    driver.press(Key::Questionmark);
    assert!(driver.shows("Keys and gestures"));
    driver.press(Key::Escape);
    assert!(!driver.shows("Keys and gestures"));
    let before = driver.harness.ctx.theme();
    driver.press(Key::T);
    assert_ne!(driver.harness.ctx.theme(), before);
}
