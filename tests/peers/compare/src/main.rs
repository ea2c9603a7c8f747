//! Times the peers beside allfold, and writes the tables. `tests/peers/run` sets it up.

mod allfold;
mod document;
mod machine;
mod memcpy;
mod parts;
mod peer;
mod plot;
mod series;
mod table;

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Options {
    /// The tables to take [default: all]
    parts: Vec<Part>,
    /// Put the tables and the plot into docs/
    #[arg(long)]
    write: bool,
    /// Take one round
    #[arg(long, conflicts_with = "write")]
    quick: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Own,
    Plain,
    Sum,
    Lines,
    Scaling,
    Small,
    Baselines,
    Processes,
}

/// The folder `tests/peers`.
const HOME: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn main() -> Result<()> {
    let options = Options::parse();
    let rounds = if options.quick { 1 } else { 5 };
    let parts = match &options.parts[..] {
        [] => Part::value_variants(),
        parts => parts,
    };
    let (machine, docs) = (machine::describe()?, Path::new(HOME).join("../../docs"));
    for part in parts {
        let start = Instant::now();
        let (name, (table, plot)) = match part {
            Part::Own => ("own", (parts::own::take(rounds)?, None)),
            Part::Plain => {
                let (table, plot) = parts::plain::take(rounds)?;
                ("plain", (table, Some(plot)))
            }
            Part::Sum => ("sum", (parts::sum::take(rounds)?, None)),
            Part::Lines => ("lines", (parts::lines::take(rounds)?, None)),
            Part::Scaling => ("scaling", (parts::scaling::take(rounds)?, None)),
            Part::Small => ("small", (parts::small::take(rounds)?, None)),
            Part::Baselines => ("baselines", (parts::baselines::take(rounds)?, None)),
            Part::Processes => ("processes", (parts::processes::take(rounds)?, None)),
        };
        eprintln!("{name} took {:.0?}", start.elapsed());
        let text = format!("{table}\nRounds: {rounds}, on {machine}.\n");
        println!("{text}");
        if options.write {
            document::replace(&docs.join("performance.md"), name, &text)?;
            if let Some(svg) = plot {
                fs::write(docs.join("peers.svg"), svg).context("writing docs/peers.svg")?;
            }
        }
    }
    Ok(())
}
