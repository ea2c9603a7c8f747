//! The lanes between processes.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use allfold_plan::Lane;

use super::timeline::{Point, Timeline};
use crate::Result;
use crate::transport::{Packet, Processes, Way};

pub(super) const LANES: [Lane; 2] = [Lane::Receive, Lane::Send];

pub(super) fn way(lane: Lane) -> Way {
    match lane {
        Lane::Send => Way::Send,
        _ => Way::Receive,
    }
}

/// Returns once every process that has one of `ranks` has come here. The first hears from all the
/// others, and then answers them.
pub(super) fn meet(
    processes: &Processes,
    ranks: &[u32],
    timeout: Duration,
    aborted: &AtomicBool,
) -> Result<()> {
    let all = processes.network.processes_of(ranks.iter().copied());
    let (first, others) = all.split_at(1);
    let (peers, lanes) = match first[0] == processes.network.here {
        true => (others, [Lane::Receive, Lane::Send]),
        false => (first, [Lane::Send, Lane::Receive]),
    };
    for lane in lanes {
        let post = |&process: &u32| {
            processes.line().post(Packet {
                way: way(lane),
                process,
                contents: None,
            })
        };
        let last = Point {
            timeline: Timeline::Line(processes, timeout),
            ticket: peers.iter().map(post).fold(0, u64::max),
            lane,
        };
        last.wait(true, aborted)?;
    }
    Ok(())
}
