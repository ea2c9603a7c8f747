//! Another library's times, at its best settings.
//!
//! A peer is a program that takes `RANKS BYTES ITERATIONS [SETTING...]`. For each of those settings,
//! or else for each that it has, it prints a line: the setting, and each iteration's time in
//! microseconds. It fails if a result is wrong.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::HOME;
use crate::series::{Series, median};

/// A short trial may rank two close settings wrongly, so that many stay in the rounds.
const FINALISTS: usize = 2;

/// A peer at one size.
pub struct Peer {
    program: PathBuf,
    /// Those that come before the usual ones.
    arguments: Vec<String>,
    ranks: usize,
    bytes: usize,
    finalists: Vec<(String, Series)>,
}

impl Peer {
    /// Tries all settings of `program`, a path in `tests/peers` and any arguments, and keeps the fastest.
    pub fn tune(program: &str, ranks: usize, bytes: usize, iterations: usize) -> Result<Self> {
        let mut words = program.split(' ').map(String::from);
        let mut peer = Self {
            program: Path::new(HOME).join(words.next().unwrap_or_default()),
            arguments: words.collect(),
            ranks,
            bytes,
            finalists: Vec::new(),
        };
        let mut tried = peer.time(iterations)?;
        ensure!(!tried.is_empty(), "{program} timed no setting");
        tried.sort_by(|a, b| a.1.total_cmp(&b.1));
        let ranking = tried.iter().map(|(name, us)| format!("{name} {us:.0}"));
        let ranking = ranking.collect::<Vec<_>>().join(", ");
        eprintln!("{program} {ranks} {bytes}, in µs: {ranking}");
        let best = tried.into_iter().take(FINALISTS);
        peer.finalists = best.map(|(name, _)| (name, Series::default())).collect();
        Ok(peer)
    }

    /// The setting that was fastest in the trial.
    pub fn favourite(&self) -> &str {
        &self.finalists[0].0
    }

    pub fn take_turn(&mut self, iterations: usize) -> Result<()> {
        let timed = self.time(iterations)?;
        for (name, series) in &mut self.finalists {
            let found = timed.iter().find(|(timed, _)| timed == name);
            series.push(found.with_context(|| format!("{name} was not timed"))?.1);
        }
        Ok(())
    }

    /// The setting that was fastest over the rounds, with its times.
    pub fn best(self) -> (String, Series) {
        let finalists = self.finalists.into_iter();
        let best = finalists.min_by(|a, b| a.1.median().total_cmp(&b.1.median()));
        best.expect("the trial timed a setting")
    }

    /// The median time of each finalist, or before the trial of each setting.
    fn time(&self, iterations: usize) -> Result<Vec<(String, f64)>> {
        let mut command = Command::new(&self.program);
        command.current_dir(HOME).args(&self.arguments);
        command.args([self.ranks, self.bytes, iterations].map(|number| number.to_string()));
        command.args(self.finalists.iter().map(|(name, _)| name));
        let parse = |line: &str| {
            let (name, times_us) = line.split_once(' ')?;
            let times_us = times_us.split(' ').map(|word| word.parse().ok());
            let times_us = times_us.collect::<Option<Vec<_>>>()?;
            (times_us.len() == iterations).then(|| (name.to_owned(), median(&times_us)))
        };
        (output(&mut command)?.lines())
            .map(|line| parse(line).with_context(|| format!("{command:?} printed {line:?}")))
            .collect()
    }
}

/// What a command prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("{command:?} did not start"))?;
    let status = output.status;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(String::from_utf8(output.stdout)?)
}
