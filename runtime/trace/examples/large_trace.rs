//! Measures the reader on a large trace.
//!
//! ```sh
//! cargo run --release -p allfold-trace --example large_trace -- write big.json 10000000
//! cargo run --release -p allfold-trace --example large_trace -- read big.json
//! ```
//!
//! `write` makes up a run of 8 ranks through the real writer. `read` takes any trace. `follow` lets
//! a copy of one grow, and times the updates.

use std::error::Error;
use std::fs::File;
use std::hint::black_box;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use allfold_trace::write::{
    Action, Batch, Call, CallName, Compute, Event, Header, Lane, Place, Rank, Relay, Site, Step,
    Timing, Writer,
};
use allfold_trace::{Analysis, Follower, Progress, Trace, load};

const RANKS: u32 = 8;
const CHUNKS: u32 = 8;
const CHUNK_BYTES: u64 = 1 << 20;
const PIXELS: i64 = 1920;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [verb, path, spans] if verb == "write" => write(path.as_ref(), spans.parse()?),
        [verb, path] if verb == "read" => read(path.as_ref()),
        [verb, path] if verb == "follow" => follow(path.as_ref()),
        _ => Err("usage: large_trace write FILE SPANS, or large_trace read|follow FILE".into()),
    }
}

struct Run {
    writer: Writer,
    spans: u64,
    batch: u64,
    /// When each rank's queue is free, and last the host.
    free_ns: [u64; RANKS as usize + 1],
}

impl Run {
    fn add(&mut self, event: Event) -> Result {
        self.spans += 1;
        Ok(self.writer.write(&event)?)
    }

    /// Takes the next stretch of a lane, with some jitter.
    fn occupy(&mut self, lane: Lane, from_ns: u64, length_ns: u64) -> Range<u64> {
        let free_ns = match lane {
            Lane::Queue(rank) => &mut self.free_ns[rank as usize],
            _ => &mut self.free_ns[RANKS as usize],
        };
        let jitter_ns = self.spans.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52;
        let start_ns = from_ns.max(*free_ns) + 2000 + jitter_ns;
        *free_ns = start_ns + length_ns + jitter_ns;
        start_ns..*free_ns
    }

    /// Returns the step's id and its end.
    fn step(
        &mut self,
        lane: Lane,
        action: Action,
        chunk: u32,
        after: &[u64],
        submit_ns: u64,
    ) -> Result<(u64, u64)> {
        let time_ns = self.occupy(lane, submit_ns, 80_000);
        let (id, end_ns) = (self.spans, time_ns.end);
        self.add(Event::Step(Step {
            id,
            batch: self.batch,
            lane,
            action,
            chunk,
            after: after.into(),
            submit_ns,
            time_ns,
            timing: if lane == Lane::Host {
                Timing::Host
            } else {
                Timing::Device
            },
        }))?;
        Ok((id, end_ns))
    }

    fn chunk(&mut self, chunk: u32, start_ns: u64) -> Result<u64> {
        let (bytes, link) = (CHUNK_BYTES, Some("host-import"));
        let copy = |from, to| Action::Copy {
            from,
            to,
            bytes,
            link,
        };
        let (mut downloads, mut last) = (Vec::new(), (0, 0, 0));
        for rank in 0..RANKS {
            let download = copy(Place::Rank(rank), Place::Host);
            let (id, end_ns) = self.step(Lane::Queue(rank), download, chunk, &[], start_ns)?;
            downloads.push(id);
            last = last.max((end_ns, id, rank));
        }
        let (fold, end_ns) = self.step(
            Lane::Host,
            Action::Reduce { bytes },
            chunk,
            &downloads,
            last.0,
        )?;
        self.add(Event::Relay(Relay {
            batch: self.batch,
            rank: last.2,
            awaited: Some(last.1),
            released: Some(fold),
            time_ns: start_ns..last.0 + 1000,
        }))?;
        for rank in 0..RANKS {
            let upload = copy(Place::Host, Place::Rank(rank));
            self.step(Lane::Queue(rank), upload, chunk, &[fold], end_ns)?;
        }
        Ok(end_ns)
    }

    fn all_reduce(&mut self, start_ns: u64) -> Result<u64> {
        for lane in (0..RANKS).map(Lane::Queue) {
            let time_ns = self.occupy(lane, start_ns, 500_000);
            self.add(Event::Compute(Compute {
                name: "backward".into(),
                site: Site::Kernel(lane),
                submit_ns: start_ns,
                time_ns,
                timing: Timing::Device,
            }))?;
            self.step(lane, Action::Marker, 0, &[], start_ns)?;
        }
        let end_ns = (0..CHUNKS).try_fold(start_ns, |at_ns, chunk| self.chunk(chunk, at_ns))?;
        for rank in 0..RANKS {
            self.add(Event::Call(Call {
                rank,
                collective: "all_reduce",
                name: CallName::Number(self.batch),
                turn: Some(self.batch),
                batch: Some(self.batch),
                dtype: Some("f32"),
                op: Some("sum"),
                bytes: u64::from(CHUNKS) * CHUNK_BYTES,
                time_ns: start_ns..end_ns,
                error: None,
            }))?;
        }
        self.add(Event::Batch(Batch {
            id: self.batch,
            algorithm: "hub",
            engine: "host",
            chunk_bytes: CHUNK_BYTES,
            time_ns: start_ns..end_ns,
        }))?;
        self.batch += 1;
        Ok(end_ns)
    }
}

fn write(path: &Path, spans: u64) -> Result {
    let rank = |index| Rank {
        index,
        name: "made up".into(),
        backend: "none".into(),
    };
    let header = Header {
        ranks: (0..RANKS).map(rank).collect(),
        ..Header::default()
    };
    let mut run = Run {
        writer: Writer::create(path, &header)?,
        spans: 0,
        batch: 0,
        free_ns: Default::default(),
    };
    let mut now_ns = 0;
    while run.spans < spans {
        now_ns = run.all_reduce(now_ns + 10_000)?;
    }
    Ok(run.writer.finish()?)
}

fn read(path: &Path) -> Result {
    let megabytes = std::fs::metadata(path)?.len() as f64 / 1e6;
    let start = Instant::now();
    let trace = load(&[path], &Progress::default())?;
    let (seconds, spans) = (start.elapsed().as_secs_f64(), trace.spans().len().max(1));
    let speed = megabytes / seconds;
    println!("{spans} spans, {megabytes:.0} MB in {seconds:.2} s: {speed:.0} MB/s");
    let held = trace.heap_bytes() / spans;
    println!("bytes a span: {held} in the trace{}", resident(spans));

    let start = Instant::now();
    let analysis = black_box(Analysis::new(&trace));
    println!("analysis: {:.2?}{}", start.elapsed(), resident(spans));

    let lengths = std::iter::successors(Some(trace.time_ns().end), |ns| Some(ns / 2));
    let frames = lengths.take_while(|&ns| ns > PIXELS).map(|length_ns| {
        let start_ns = (trace.time_ns().end - length_ns) / 2;
        let frame = |number| {
            let (start, start_ns) = (Instant::now(), start_ns + number * (length_ns / 100));
            query_frame(&trace, &analysis, start_ns..start_ns + length_ns);
            start.elapsed()
        };
        let mut panning: Vec<_> = (0..9).map(frame).collect();
        panning.sort();
        panning[4]
    });
    let slowest = frames.max().unwrap_or_default();
    println!("all rows and strips at {PIXELS} pixels, median at the slowest zoom: {slowest:.2?}");
    Ok(())
}

/// At each quarter of the file, appends a megabyte at a time.
fn follow(path: &Path) -> Result {
    let (mut source, mut copy) = (File::open(path)?, tempfile::NamedTempFile::new()?);
    let (quarter_bytes, mut follower) =
        (source.metadata()?.len() / 4, Follower::new(&[copy.path()]));
    let mut update = |bytes| -> Result<_> {
        io::copy(&mut (&mut source).take(bytes), &mut copy)?;
        let start = Instant::now();
        let trace = follower
            .poll(&Progress::default())?
            .ok_or("the file is too short")?;
        black_box(Analysis::new(&trace));
        Ok((start.elapsed(), trace.earlier_spans() + trace.spans().len()))
    };
    for _ in 0..4 {
        update(quarter_bytes.saturating_sub(10_000_000))?;
        let mut updates = (0..9)
            .map(|_| update(1_000_000))
            .collect::<Result<Vec<_>>>()?;
        updates.sort();
        println!(
            "at {} spans, the median update with its analysis: {:.2?}",
            updates[4].1, updates[4].0
        );
    }
    Ok(())
}

fn query_frame(trace: &Trace, analysis: &Analysis, time_ns: Range<i64>) {
    let pixel_ns = (time_ns.end - time_ns.start) / PIXELS;
    for row in trace.tracks().iter().flat_map(|track| &track.rows) {
        trace.blocks(row, time_ns.clone(), pixel_ns, |block| {
            _ = black_box(trace.span(block.span).kind)
        });
    }
    for overlap in analysis.activities.iter().map(|activity| &activity.overlap) {
        for intervals in [&overlap.hidden, &overlap.exposed] {
            black_box(intervals.coverage(time_ns.clone(), PIXELS as usize));
        }
    }
}

/// The whole process's memory for each span, where Linux tells it.
fn resident(spans: usize) -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = |name| {
        let kibibytes = status.split_once(name)?.1.split_whitespace().next()?;
        Some(kibibytes.parse::<usize>().ok()? * 1024 / spans)
    };
    match field("VmRSS:").zip(field("VmHWM:")) {
        Some((now, peak)) => format!("; the process holds {now} a span, and held {peak} at most"),
        None => String::new(),
    }
}
