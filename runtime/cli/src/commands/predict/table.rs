//! The predictions for several machines, side by side.

use allfold_trace::escaped;
use console::measure_text_width;

use super::Forecast;
use super::model::Row;
use crate::base::error::Result;
use crate::base::size;
use crate::terminal::say;

/// `sizes` are those that were asked for. Every machine has as many rows for each.
pub(super) fn show(machines: &[Forecast], sizes: &[u64]) -> Result<()> {
    let rows = &machines[0].rows;
    let mut lines = vec![format!("#{:20}", ""), "#     size  algorithm".to_owned()];
    for (index, row) in rows.iter().enumerate() {
        let size = size::text(sizes[index * sizes.len() / rows.len()]);
        let algorithm = row.algorithm.as_deref().unwrap_or("copies");
        lines.push(format!("{size:>10}  {algorithm:<9}"));
    }
    for machine in machines {
        let head = [
            machine.name.clone(),
            "  engine   time (us)   busbw  bottleneck".to_owned(),
        ];
        let cells = head.into_iter().chain(machine.rows.iter().map(cell));
        let width = lines.iter().map(|line| measure_text_width(line)).max();
        for (line, cell) in lines.iter_mut().zip(cells.map(escaped)) {
            let gap = width.unwrap_or(0) - measure_text_width(line);
            *line += &format!("{:gap$} | {cell}", "");
        }
    }
    say!("#")?;
    lines.iter().try_for_each(|line| say!("{line}"))?;
    say!(
        "#\n# * is what allfold chooses. busbw is in GB/s, and a percentage is how busy the bottleneck is."
    )?;
    if (machines.iter().flat_map(|it| &it.rows)).any(|row| row.spares_queue) {
        say!(
            "# Where it spares the queue, the faster rows would take more time from your kernels."
        )?;
    }
    Ok(())
}

fn cell(row: &Row) -> String {
    let busy = (row.bottleneck.busy).map_or(String::new(), |it| format!(" {:.0}%", 100.0 * it));
    let why = match row.spares_queue {
        true => "; spares the queue",
        false => "",
    };
    format!(
        "{} {:<6} {:>11.1} {:>7.2}  {}{busy}{why}",
        if row.chosen { '*' } else { ' ' },
        row.engine,
        row.time_us,
        row.busbw,
        row.bottleneck.name
    )
}
