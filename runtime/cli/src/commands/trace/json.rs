//! The keys of `trace summary --json` and `trace diff --json`, which scripts rely on.

use allfold_trace::{
    Activity, Analysis, Cause, Change, Collective, Counter, Diff, Filler, Finding, FindingKind,
    Kernel, Kind, Link, Part, Place, Step, Subject, Trace,
};
use serde_json::{Value, json};

pub(super) fn summary(trace: &Trace, analysis: &Analysis) -> Value {
    let activities = |is_host| {
        let all = analysis.activities.iter();
        let chosen = all.filter(|a| trace.group(a.summary.group).is_host == is_host);
        chosen.map(|a| activity(trace, a)).collect::<Value>()
    };
    let kernels = |is_chosen: fn(&&Kernel) -> bool| {
        let chosen = analysis.kernels.iter().filter(is_chosen);
        chosen.map(|row| kernel(trace, row)).collect::<Value>()
    };
    let counters = allfold_trace::counters(trace);
    let path = &analysis.critical_path;
    let parts = Part::ALL.map(|part| (format!("{}_ns", part.label()), path.total_ns(part)));
    json!({
        "spans": trace.spans().len(),
        "dropped": trace.dropped(),
        "warnings": trace.warnings(),
        "ranks": activities(false),
        "hosts": activities(true),
        "links": analysis.links.iter().map(link).collect::<Value>(),
        "collectives": analysis.collectives.iter().map(collective).collect::<Value>(),
        "critical_path": parts.into_iter().collect::<Value>(),
        "steps": analysis.steps.iter().map(step).collect::<Value>(),
        "kernels": kernels(|row| matches!(row.kind, Kind::Compute | Kind::Comm)),
        "copies": kernels(|row| matches!(row.kind, Kind::Copy | Kind::Fill)),
        "scopes": kernels(|row| row.is_scope),
        "counters": counters.iter().map(|it| counter(trace, analysis, it)).collect::<Value>(),
        "hidden_share": analysis.hidden_share(),
        "verdict": analysis.verdict(),
        "notes": analysis.notes,
        "findings": analysis.findings.iter().map(finding).collect::<Value>(),
    })
}

fn activity(trace: &Trace, activity: &Activity) -> Value {
    let (summary, idle) = (&activity.summary, &activity.idle);
    let causes = Cause::ALL.map(|cause| (format!("{}_ns", cause.label()), idle.total_ns(cause)));
    let filler = |it: &Filler| json!({"name": trace.name(it.span), "count": it.count, "total_ns": it.total_ns});
    json!({
        "rank": trace.group(summary.group).rank,
        "name": activity.name,
        "device_spans": summary.device_spans,
        "span_ns": summary.span_ns,
        "idle_ns": summary.idle_ns,
        "compute_ns": summary.compute_ns,
        "comm_ns": summary.comm_ns,
        "copy_ns": summary.copy_ns,
        "comm_and_compute_ns": summary.comm_and_compute_ns,
        "copy_and_compute_ns": summary.copy_and_compute_ns,
        "copy_and_comm_ns": summary.copy_and_comm_ns,
        "hidden_ns": summary.hidden_ns,
        "exposed_ns": summary.exposed_ns,
        "idle": causes.into_iter().collect::<Value>(),
        "idle_in": idle.fillers.iter().map(filler).collect::<Value>(),
    })
}

fn step(step: &Step) -> Value {
    json!({
        "name": step.name,
        "start_ns": step.time_ns.start,
        "time_ns": step.duration_ns(),
        "outlier": step.is_outlier,
    })
}

fn kernel(trace: &Trace, row: &Kernel) -> Value {
    json!({
        "name": &*row.name,
        "kind": if row.is_scope { "scope" } else { row.kind.label() },
        "count": row.count,
        "total_ns": row.total_ns,
        "mean_ns": row.mean_ns(),
        "p99_ns": row.p99_ns,
        "spread_ns": row.spread_ns,
        "slowest_rank": row.slowest.and_then(|group| trace.group(group).rank),
    })
}

fn counter(trace: &Trace, analysis: &Analysis, counter: &Counter) -> Value {
    json!({
        "name": counter.name,
        "rank": trace.group(counter.group).rank,
        "peak": counter.peak_in(analysis.time_ns.clone()),
    })
}

fn place(place: Place) -> Value {
    match place {
        Place::Rank(rank) => json!(rank),
        host => json!(host.to_string()),
    }
}

fn link(link: &Link) -> Value {
    json!({
        "from": place(link.from),
        "to": place(link.to),
        "link": link.name,
        "by_host": link.by_host,
        "copies": link.copies,
        "bytes": link.bytes,
        "busy_ns": link.busy_ns,
        "bytes_per_second": link.bandwidth(),
    })
}

fn collective(collective: &Collective) -> Value {
    json!({
        "name": collective.name,
        "operation": &*collective.operation,
        "ranks": collective.spans.len(),
        "bytes": collective.bytes,
        "start_ns": collective.time_ns.start,
        "time_ns": collective.duration_ns(),
        "waiting_ns": collective.split.waiting_ns,
        "queued_ns": collective.split.queued_ns,
        "transfer_ns": collective.split.transfer_ns,
        "arithmetic_ns": collective.split.arithmetic_ns,
        "relay_ns": collective.split.relay_ns,
        "late_rank": collective.late_rank,
        "late_ns": collective.late_ns,
        "failed": collective.failed,
        "open": collective.is_open,
        "missing": collective.missing,
        "bus_bytes_per_second": collective.bus_bandwidth(),
    })
}

fn finding(finding: &Finding) -> Value {
    let (from, to) = match finding.kind {
        FindingKind::SlowLink { from, to } => (Some(from), Some(to)),
        _ => (None, None),
    };
    json!({
        "kind": finding.kind.label(),
        "text": finding.text,
        "advice": finding.advice,
        "rank": finding.rank,
        "from": from.map(place),
        "to": to.map(place),
        "start_ns": finding.time_ns.start,
        "end_ns": finding.time_ns.end,
        "cost_ns": finding.cost_ns,
    })
}

pub(super) fn diff(diff: &Diff, regressions: &[&Change]) -> Value {
    let list = |changes: &[Change]| changes.iter().map(change).collect::<Value>();
    json!({
        "total": change(&diff.total),
        "collectives": list(&diff.collectives),
        "critical_path": list(&diff.critical_path),
        "ranks": list(&diff.ranks),
        "names": list(&diff.names),
        "regressions": regressions.iter().copied().map(change).collect::<Value>(),
    })
}

fn change(change: &Change) -> Value {
    let mut row = match &change.subject {
        Subject::Total => json!({"kind": "total"}),
        Subject::Collectives { operation, bytes } => {
            json!({"kind": "collective", "operation": &**operation, "bytes": bytes})
        }
        Subject::Path(part) => json!({"kind": "critical-path", "part": part.label()}),
        Subject::Figure {
            group,
            rank,
            figure,
        } => {
            json!({"kind": "rank", "rank": rank, "group": group, "figure": figure})
        }
        Subject::Work(_) => json!({"kind": "name"}),
        Subject::Scope(_) => json!({"kind": "name", "scope": true}),
    };
    row["name"] = json!(change.name);
    row["before_ns"] = json!(change.before_ns);
    row["after_ns"] = json!(change.after_ns);
    row["percent"] = json!(change.percent());
    row
}
