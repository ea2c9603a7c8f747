//! Marks what has not ended or never met: who waits, and where the ranks that they wait for are.

use std::ops::Range;

use allfold_trace::{Collective, GroupId, SpanId};
use egui::{Align2, Rect, Shape, Stroke, pos2};

use super::Scene;
use super::overlay::tag;
use crate::style::span::missing;
use crate::style::text;
use crate::style::theme::strong;

/// Of the open spans, and of the collectives. More would not be told apart.
const MOST_MARKED: usize = 512;

pub(super) fn paint(scene: &Scene<'_>) {
    let (run, layout) = (scene.run, &scene.document.timeline.layout);
    let open = &run.open[..run.open.len().min(MOST_MARKED)];
    for &id in open
        .iter()
        .filter(|&&id| layout.row_y(&run.trace, id).is_some())
    {
        let (rect, colour) = (scene.span_rect(id), scene.palette.text);
        let corners = [(2.0, -4.0), (7.0, 0.0), (2.0, 4.0)];
        let tip = corners.map(|(x, y)| pos2(rect.right() + x, rect.center().y + y));
        (scene.painter).add(Shape::convex_polygon(tip.to_vec(), colour, Stroke::NONE));
    }
    // Each rank is marked for the first call that it waits in, or else is missed in.
    let mut marked = Vec::new();
    for collective in run.unmet().take(MOST_MARKED) {
        for &id in &collective.spans {
            if !marked.contains(&run.trace.group_of(id)) {
                marked.push(run.trace.group_of(id));
                waiter(scene, id, collective);
            }
        }
    }
    for (group, id) in run.trace.groups().iter().zip((0..).map(GroupId)) {
        let misses = |it: &&Collective| group.rank.is_some_and(|rank| it.missing.contains(&rank));
        if let Some(collective) = run.unmet().take(MOST_MARKED).find(misses)
            && !marked.contains(&id)
        {
            absentee(scene, id, collective);
        }
    }
}

/// The part of a group's strip that covers `time_ns`, as far as it is in view.
fn strip(scene: &Scene<'_>, group: GroupId, time_ns: &Range<i64>) -> Option<Rect> {
    let x = (scene.scale.xs(time_ns)).intersection(scene.areas.tracks.x_range());
    let y = scene.on_screen(scene.document.timeline.layout.strip_y(group));
    (x.span() > 0.0).then_some(Rect::from_x_y_ranges(x, y))
}

fn waiter(scene: &Scene<'_>, id: SpanId, collective: &Collective) {
    let (trace, colour) = (&scene.run.trace, scene.palette.waiting);
    let Some(rect) = strip(scene, trace.group_of(id), &trace.span(id).time_ns()) else {
        return;
    };
    let line = rect
        .with_min_y(rect.bottom() + 1.0)
        .with_max_y(rect.bottom() + 4.0);
    scene.painter.rect_filled(line, 1, colour);
    let verb = if collective.is_open {
        "waiting"
    } else {
        "failed waiting"
    };
    let words = format!("{verb} for {}", missing(collective).unwrap_or_default());
    if rect.width() > 7.0 * words.len() as f32 {
        let at = rect.right_center();
        (scene.painter).text(at, Align2::RIGHT_CENTER, words, strong(11.0), colour);
    }
}

fn absentee(scene: &Scene<'_>, group: GroupId, collective: &Collective) {
    let (run, colour) = (scene.run, scene.palette.exposed);
    let Some(rect) = strip(scene, group, &collective.time_ns) else {
        return;
    };
    let name = text::shortened(&collective.name, 32);
    let words = match run.open.iter().find(|&&id| run.trace.group_of(id) == group) {
        _ if !collective.is_open => format!("never called {name}"),
        Some(&id) => format!("is in {}", text::shortened(&run.trace.title(id), 40)),
        None => format!("has not called {name}"),
    };
    tag(
        &scene.painter,
        (rect.right_center(), Align2::RIGHT_CENTER),
        words,
        colour,
    );
}
