//! What bounds a run that has no finding.

use super::Run;
use super::losses::TOO_MUCH;
use crate::analysis::{Activity, Intervals};

impl Run<'_> {
    pub(super) fn verdict(&self) -> String {
        let percent = |figure: fn(&Activity) -> i64| 100.0 * self.mean_share(figure);
        let compute = percent(|it| it.summary.compute_ns);
        if compute > 0.0 {
            let is_cpu = |it: &(&Activity, _)| self.trace.group(it.0.summary.group).is_cpu;
            let start = match self.devices.iter().all(is_cpu) {
                _ if !self.findings.is_empty() => "",
                _ if compute < 100.0 * (1.0 - TOO_MUCH) => "no one cause stands out: ",
                true => "bound by compute: ",
                false => "bound by the GPU: ",
            };
            let (exposed, idle) = (
                percent(|it| it.summary.exposed_ns),
                percent(|it| it.summary.idle_ns),
            );
            return format!(
                "{start}compute is {compute:.0}% of the run, exposed communication {exposed:.0}% and idle time {idle:.0}%"
            );
        }
        let calls = self
            .analysis
            .collectives
            .iter()
            .map(|it| it.time_ns.clone());
        let calls_ns = Intervals::new(calls.collect()).covered_ns(self.analysis.time_ns.clone());
        let (what, share) = match calls_ns {
            0 if self.devices.is_empty() => {
                let formats = self.trace.formats.join(" and ");
                let formats = if formats.is_empty() {
                    "trace".into()
                } else {
                    format!("{formats} trace")
                };
                return format!("no kernel, copy or collective was recognised in this {formats}");
            }
            0 => ("copies", percent(|it| it.summary.exposed_ns)),
            _ => ("collectives", 100.0 * self.share(calls_ns)),
        };
        format!(
            "no compute was recorded, so overlap and idle time can't be judged; {what} take {share:.0}% of the run"
        )
    }
}
