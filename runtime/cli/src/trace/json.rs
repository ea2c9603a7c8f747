//! The keys of `trace summary --json`, which scripts rely on.

use allfold_trace::{
    Activity, Analysis, Collective, Finding, FindingKind, Link, Part, Place, Trace,
};
use serde_json::{Value, json};

pub(super) fn summary(trace: &Trace, analysis: &Analysis) -> Value {
    let activities = |is_host| {
        let all = analysis.activities.iter();
        let chosen = all.filter(|a| trace.group(a.summary.group).is_host == is_host);
        chosen.map(|a| activity(trace, a)).collect::<Value>()
    };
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
        "findings": analysis.findings.iter().map(finding).collect::<Value>(),
    })
}

fn activity(trace: &Trace, activity: &Activity) -> Value {
    let summary = &activity.summary;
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
    })
}

fn link(link: &Link) -> Value {
    let place = |place| match place {
        Place::Host => json!("host"),
        Place::Rank(rank) => json!(rank),
    };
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
    })
}

fn finding(finding: &Finding) -> Value {
    let rank = match finding.kind {
        FindingKind::LateRank(rank) => Some(rank),
        _ => None,
    };
    json!({
        "kind": finding.kind.label(),
        "text": finding.text,
        "rank": rank,
        "start_ns": finding.time_ns.start,
        "end_ns": finding.time_ns.end,
        "cost_ns": finding.cost_ns,
    })
}
