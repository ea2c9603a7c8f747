//! `allfold run`: a collective on files, one for each rank.

mod arithmetic;
mod destination;
mod fold;
mod inputs;
mod interrupt;
mod order;
mod rank_counts;
mod results;
mod routes;
mod splits;
mod stream;
mod trace;
mod type_rules;

use std::path::PathBuf;
use std::time::Instant;

use allfold::{Engine, Group, Op, Wire};
use allfold_plan::DType;
use serde::Serialize;

use self::arithmetic::Arithmetic;
use self::destination::Destination;
use self::inputs::Inputs;
use self::interrupt::Interrupt;
use self::rank_counts::RankCounts;
use self::results::Results;
use self::routes::Routing;
use self::splits::Splits;
use self::stream::Stream;
use crate::base::collective::{Collective, collective_or};
use crate::base::element::with_element;
use crate::base::error::{Result, usage};
use crate::base::size;
use crate::files::{Contents, CreatedFolders, FirstAxis, check_agreement, resolve};
use crate::group::{GroupOptions, Reports};
use crate::job;
use crate::terminal::{progress, say};

collective_or! {
    Task {
        Fold = "fold": "A reduction of an array whose shards are the files",
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// What to run
    #[arg(value_name = "COLLECTIVE")]
    task: Task,
    /// One input for each rank of all processes, in order: a .npy or .safetensors file, or a model's
    /// folder or index. A folder of rank0.npy and so on stands for those
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The folder that gets rank0.npy and so on, or the model; for one result also a file, such as
    /// merged.safetensors
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    /// sum, prod, min, max, avg, and, or, xor; for fold: sum, prod, min, max, mean, argmin, argmax,
    /// dot, norm, var, std, logsumexp, cumsum, top-k [default: sum]
    #[arg(long)]
    op: Option<String>,
    /// A weight for each input of a sum or an avg, such as 0.7,0.3. An avg divides by their total
    #[arg(
        long,
        value_name = "W,W",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    weights: Vec<f64>,
    /// Have f32 data travel as bf16 or f16, which rounds it to that type
    #[arg(long, value_name = "TYPE")]
    wire: Option<Wire>,
    /// The root rank of reduce, broadcast, gather and scatter [default: 0]
    #[arg(long, value_name = "RANK")]
    root: Option<usize>,
    /// A JSON matrix whose entry i, j is the number of rows that go from rank i to rank j
    #[arg(long, value_name = "FILE")]
    splits: Option<PathBuf>,
    /// Print what ran as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fold: fold::FoldOptions,
    #[command(flatten)]
    group: GroupOptions,
}

#[derive(Serialize)]
struct Summary {
    #[serde(flatten)]
    ran: Reports,
    outputs: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    match options.task {
        Task::Collective(collective) => run_collective(collective, options),
        Task::Fold if options.wire.is_some() || !options.weights.is_empty() => Err(usage!(
            "--weights and --wire are for collectives, not for fold"
        )),
        Task::Fold => fold::run(options),
    }
}

fn run_collective(collective: Collective, options: &Options) -> Result<()> {
    let start = Instant::now();
    let Some(out) = options.out.as_deref() else {
        return Err(usage!(
            "{collective} needs --out PATH, the folder or the file for its results"
        ));
    };
    options.fold.check_unused()?;
    let paths = order::expand(&options.files)?;
    let is_lone_root = paths.len() == 1 && reads_only_root(collective);
    let rank_counts = options.rank_counts(paths.len(), is_lone_root)?;
    let (own, size) = (rank_counts.own(), rank_counts.total());
    let (op, root) = options.op_and_root(collective, size)?;
    let arithmetic = Arithmetic {
        op,
        weights: &options.weights,
        wire: options.wire,
    };
    arithmetic.check_weights(collective, size)?;
    // Without weights, the order changes no more than a reduction's rounding. It can't move the
    // first input.
    let is_even_reduction = collective.reduces() && !arithmetic.is_weighted();
    if !(is_even_reduction || (reads_only_root(collective) && root == 0)) {
        order::check(&options.files)?;
    }
    let splits = Splits::read(options.splits.as_deref(), collective, size)?;
    let mut inputs = match is_lone_root {
        true => Inputs::open_root(&paths[0], root, own.clone(), size)?,
        false => Inputs::open(&paths, own.clone())?,
    };
    let contents = inputs.contents.clone();
    check_inputs(collective, arithmetic, &contents)?;
    arithmetic.check_wire(&contents[root])?;
    let routing = routes::route(collective, root, &contents, &splits)?;
    let bytes = routing.bytes();
    let destination = Destination::new(
        out,
        &contents,
        routing.readers.clone(),
        routing.writers.clone(),
    )?;
    destination.check_not_forgotten(out, &options.files)?;
    destination.check()?;

    // Processes can share the folder, which is not empty again until all have cleaned up.
    let mut folders = CreatedFolders::default();
    if let Some(path) = &options.group.trace {
        let inputs = contents.iter().flat_map(Contents::paths);
        trace::check(
            path,
            &options.files,
            inputs.chain(options.splits.clone()),
            destination.paths(),
        )?;
        // The trace may go there too, and it begins with the group.
        if resolve(path).starts_with(resolve(destination.folder)) {
            folders.add(destination.folder)?;
        }
    }
    let group = options.group.open(Some(own.len()))?;
    let interrupt = Interrupt::watch()?;
    folders.add(destination.folder)?;
    let summary = job::finish(write_results(
        group,
        (collective, arithmetic, root),
        &mut inputs,
        &routing,
        (&destination, options.group.engine),
        &interrupt,
    ))?;
    if options.json {
        let json = serde_json::to_string(&summary);
        return say!("{}", json.expect("it is only text"));
    }
    show(collective, op, size, &summary)?;
    say!(
        "{} in {:.2} s",
        size::text(bytes),
        start.elapsed().as_secs_f64()
    )
}

/// Writes the files of this process's ranks, and publishes them if every process has done so.
fn write_results(
    group: Group,
    (collective, arithmetic, root): (Collective, Arithmetic<'_>, usize),
    inputs: &mut Inputs,
    routing: &Routing,
    (destination, engine): (&Destination<'_>, Engine),
    interrupt: &Interrupt,
) -> Result<Summary> {
    let mut results =
        interrupt.guard(&group, &[], || Results::start(&group, destination, routing))?;
    let progress = progress(collective.to_string(), routing.bytes());
    let ran = interrupt.guard(&group, &results.outputs.hidden_folders(), || {
        let stream = Stream {
            group: &group,
            collective,
            arithmetic,
            root,
            inputs,
            results: &mut results,
            progress: &progress,
        };
        let ran = stream_each_type(stream, routing, engine)?;
        results.outputs.finish()?;
        Ok(ran)
    })?;
    let paths = (results.outputs).commit(|| interrupt.check().and_then(|()| job::barrier()))?;
    Ok(Summary {
        ran: ran.everywhere()?,
        outputs: job::concat(paths.iter().map(|path| path.display().to_string()))?,
    })
}

impl Options {
    fn op_and_root(&self, collective: Collective, ranks: usize) -> Result<(Op, usize)> {
        let op = match self.op.as_deref().map(str::to_ascii_lowercase).as_deref() {
            None => Op::Sum,
            Some("mean" | "average") => Op::Avg,
            Some("product") => Op::Prod,
            Some(name) => name.parse()?,
        };
        let root = self.root.unwrap_or(0);
        if root >= ranks {
            return Err(usage!(
                "--root is {root}, but the ranks are 0 to {}",
                ranks - 1
            ));
        }
        if self.op.is_some() && !collective.reduces() {
            log::warn!("{collective} does no arithmetic, so --op has no effect");
        }
        if self.root.is_some() && !collective.has_root() {
            log::warn!("{collective} has no root, so --root has no effect");
        }
        Ok((op, root))
    }

    /// A rank for each of the `files`, unless there is only the root's.
    fn rank_counts(&self, files: usize, is_lone_root: bool) -> Result<RankCounts> {
        let rank_counts = RankCounts::deal(&self.group, files)?;
        let asked = match (rank_counts.total(), &rank_counts.0[..], self.group.ranks) {
            (total, ..) if total == files || is_lone_root => return Ok(rank_counts),
            (total, [_], Some(_)) => format!("-g asks for {total}"),
            (total, [_], None) => format!("--devices lists {total}"),
            (total, each, _) => format!("the {} processes have {total}: {each:?}", each.len()),
        };
        Err(usage!(
            "each file is one rank, which makes {files}, but {asked}"
        ))
    }
}

fn reads_only_root(collective: Collective) -> bool {
    matches!(collective, Collective::Broadcast | Collective::Scatter)
}

fn check_inputs(
    collective: Collective,
    arithmetic: Arithmetic<'_>,
    files: &[Contents],
) -> Result<()> {
    if reads_only_root(collective) {
        return Ok(());
    }
    if !collective.reduces() {
        return Ok(check_agreement(files, FirstAxis::MayDiffer)?);
    }
    check_agreement(files, FirstAxis::MustMatch)?;
    type_rules::check(&files[0], arithmetic)
}

/// A call has one type, so the tensors of each type are streamed together. Those that must be equal
/// come first, so that a difference is found before the work.
fn stream_each_type(mut stream: Stream<'_>, routing: &Routing, engine: Engine) -> Result<Reports> {
    let mut all = Reports::default();
    let kinds = [true, false].map(|are_kept| DType::ALL.map(|word| (word, are_kept)));
    for (word, are_kept) in kinds.concat() {
        let belongs = |tensor: usize| {
            let element_type = &routing.outputs[0][tensor].element_type;
            let is_kept =
                stream.collective.reduces() && type_rules::is_kept(element_type, stream.arithmetic);
            (element_type.word(), is_kept) == (word, are_kept)
        };
        let routes = Vec::from_iter(routing.routes.iter().map(|route| route.filtered(belongs)));
        let ran = with_element!(word, T => stream.run::<T>(routes, word, are_kept))?;
        if engine == Engine::Device && ran.engine().is_some_and(|engine| engine != "device") {
            log::warn!(
                "the host engine folded {word} data, as not every rank has an exact kernel for its \
                 {}; the result is the same",
                stream.arithmetic.op
            );
        }
        all.merge(&ran);
    }
    Ok(all)
}

fn show(collective: Collective, op: Op, ranks: usize, summary: &Summary) -> Result<()> {
    let op = if collective.reduces() {
        format!(" ({op})")
    } else {
        String::new()
    };
    let plural = if ranks == 1 { "" } else { "s" };
    say!("{collective}{op} on {ranks} rank{plural}: {}", summary.ran)?;
    summary
        .outputs
        .iter()
        .try_for_each(|path| say!("wrote {path}"))
}
