//! Columns of text under a heading.

use allfold_trace::escaped;
use console::{Alignment, measure_text_width, pad_str, style, truncate_str};

use crate::base::error::Result;
use crate::terminal::{say, say_styled};

/// Kernels' names run to thousands of characters.
const MAX_WIDTH: usize = 60;

/// Prints nothing without rows. The first column, whose header is the table's title, stands to the
/// left and the others to the right.
pub(super) fn print<const N: usize>(
    headers: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let shorten = |cell: String| match measure_text_width(&cell) > MAX_WIDTH {
        true => truncate_str(&cell, MAX_WIDTH, "…").into_owned(),
        false => cell,
    };
    let mut lines = vec![headers.map(str::to_owned)];
    lines.extend(rows.into_iter().map(|row| row.map(escaped).map(shorten)));
    if lines.len() == 1 {
        return Ok(());
    }
    let widths: [_; N] = std::array::from_fn(|column| {
        let widths = lines.iter().map(|line| measure_text_width(&line[column]));
        widths.max().unwrap_or(0)
    });
    let join = |line: &[String; N]| {
        let cells = line.iter().enumerate().map(|(column, cell)| match column {
            0 => pad_str(cell, widths[0], Alignment::Left, None),
            _ => pad_str(cell, widths[column], Alignment::Right, None),
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    say_styled!("\n{}", style(join(&lines[0])).bold())?;
    lines[1..]
        .iter()
        .try_for_each(|line| say!("{}", join(line)))
}
