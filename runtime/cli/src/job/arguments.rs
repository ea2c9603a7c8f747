//! Processes with different arguments would wait for each other in different places.

use clap::{ArgMatches, Command};

use crate::base::error::{Result, usage};

/// What each process may choose for itself.
const OWN: [&str; 5] = ["devices", "ranks", "memory", "timeout", "trace"];

/// Requires every process to have the same arguments for the same `command`.
pub(crate) fn check_alike(command: &Command, matches: &ArgMatches) -> Result<()> {
    let mut own = vec![format!("the command {}", command.get_name())];
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        let values = matches.try_get_raw(id).ok().flatten().into_iter().flatten();
        let values = Vec::from_iter(values.map(|value| value.to_string_lossy())).join(" ");
        let flag = argument.get_long().map(|long| format!("--{long}"));
        own.push(match (flag, &values[..]) {
            _ if OWN.contains(&id) => continue,
            (Some(flag), "" | "false") => format!("no {flag}"),
            (Some(flag), "true") => flag,
            (Some(flag), _) => format!("{flag} {values}"),
            (None, _) => values,
        });
    }
    let all = super::all_gather(own)?;
    for (process, other) in all.iter().enumerate() {
        if let Some((a, b)) = all[0].iter().zip(other).find(|(a, b)| a != b) {
            return Err(usage!(
                "process 0 has {a}, but process {process} has {b}; only --{} may differ",
                OWN.join(", --")
            ));
        }
    }
    Ok(())
}
