//! How every benchmark ends: with its rows in the file of `-J`, and its exit status.

use allfold::Group;
use serde::Serialize;

use super::Options;
use crate::base::error::{Result, failed, usage};
use crate::base::process;
use crate::job;

/// Finds the likely mistakes before the measurements, which would otherwise be lost.
pub(super) fn check_writable(options: &Options) -> Result<()> {
    let Some(path) = options.output_file.as_ref().filter(|_| process::is_first()) else {
        return Ok(());
    };
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    if path.is_dir() {
        Err(usage!("{}: is a directory, not a file", path.display()))
    } else if folder.is_some_and(|folder| !folder.is_dir()) {
        Err(usage!("{}: its folder does not exist", path.display()))
    } else {
        Ok(())
    }
}

/// Writes the JSON, and then fails if any of `rows` has `wrong` values.
pub(super) fn finish<Row: Serialize>(
    options: &Options,
    group: &Group,
    rows: &[Row],
    wrong: impl Fn(&Row) -> Option<u64>,
) -> Result<()> {
    let names = group.ranks().iter().map(|rank| rank.info().name());
    let devices = job::concat(names.map(str::to_owned))?;
    if let Some(path) = options.output_file.as_ref().filter(|_| process::is_first()) {
        let workload = options.workload.to_string();
        let json = serde_json::json!({
            "collective": workload, "processes": process::count(), "devices": devices, "rows": rows,
            "wire": options.wire.map(|wire| wire.to_string()),
        });
        std::fs::write(path, format!("{json:#}\n"))
            .map_err(|error| failed!("{}: writing failed: {error}", path.display()))?;
    }
    match rows.iter().filter_map(wrong).sum::<u64>() {
        0 => Ok(()),
        wrong => Err(failed!("{wrong} values were wrong")),
    }
}
