//! A span in a few words, for the inspector and for the timeline's tooltip.

use allfold_trace::{Collective, Kind, SpanId, Trace, units};
use egui::{Color32, RichText, Ui};

use super::theme::{Palette, name_colour, strong};
use super::{text, widgets};
use crate::sources::run::Run;

/// The colour of its kind, or else of its name.
pub(crate) fn colour(run: &Run, id: SpanId, by_name: bool, palette: &Palette) -> Color32 {
    let span = run.trace.span(id);
    match by_name {
        true => name_colour(run.name_hash(run.trace.name_id(span))),
        false => palette.kind(span.kind),
    }
}

/// `rank 2`, or `ranks 2, 3 and 5 more`: those that have not made a collective's call.
pub(crate) fn missing(collective: &Collective) -> Option<String> {
    match &collective.missing[..] {
        [] => None,
        [rank] => Some(format!("rank {rank}")),
        [first, second] => Some(format!("ranks {first} and {second}")),
        [first, second, rest @ ..] => {
            Some(format!("ranks {first}, {second} and {} more", rest.len()))
        }
    }
}

/// `4.20 ms`, or `4.20 ms so far` if it has not ended.
pub(crate) fn length(trace: &Trace, id: SpanId) -> String {
    let ending = if trace.is_open(id) { " so far" } else { "" };
    units::duration(trace.span(id).duration_ns()) + ending
}

/// `rank 3, +7.62 ms`.
pub(crate) fn lateness(collective: &Collective) -> Option<String> {
    if let Some(missing) = missing(collective) {
        let fate = if collective.is_open {
            "not yet"
        } else {
            "never"
        };
        return Some(format!("{missing}, {fate}"));
    }
    let rank = collective.late_rank.filter(|_| collective.late_ns > 0)?;
    Some(format!(
        "rank {rank}, +{}",
        units::duration(collective.late_ns)
    ))
}

/// `copy · rank 3 · upload · on the critical path`.
pub(crate) fn location(run: &Run, id: SpanId) -> String {
    let span = run.trace.span(id);
    let track = run.trace.track(span.track);
    let mut parts = vec![
        match span.kind {
            Kind::Relay => "the host waits for a step, to start the next",
            kind => kind.label(),
        },
        &run.trace.group(track.group).name,
        &track.name,
    ];
    parts.extend(
        run.analysis
            .critical_path
            .contains(id)
            .then_some("on the critical path"),
    );
    parts.join("  ·  ")
}

/// `4 MiB`, and for a copy its rate too.
pub(crate) fn size(trace: &Trace, id: SpanId) -> Option<String> {
    let (bytes, span) = (trace.bytes(id)?, trace.span(id));
    Some(match span.duration_ns() {
        ns if ns > 0 && span.kind == Kind::Copy => {
            let rate = units::bandwidth(bytes as f64 * 1e9 / ns as f64);
            format!("{} at {rate}", units::bytes(bytes))
        }
        _ => units::bytes(bytes),
    })
}

pub(crate) fn tooltip(ui: &mut Ui, run: &Run, id: SpanId) {
    let trace = &run.trace;
    ui.spacing_mut().item_spacing.y = 3.0;
    ui.label(RichText::new(text::shortened(&trace.title(id), 140)).font(strong(12.5)));
    let length = length(trace, id);
    ui.label(size(trace, id).map_or(length.clone(), |size| format!("{length}  ·  {size}")));
    widgets::note(ui, location(run, id));
    if let Some(lateness) = run.collective_of(id).and_then(lateness) {
        widgets::note(ui, format!("Last to arrive: {lateness}"));
    }
}
