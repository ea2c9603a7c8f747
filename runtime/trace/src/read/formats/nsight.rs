//! What `nsys export --type sqlite` writes. Each GPU of each process that did something is a rank.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::io::{self, Read};

use foldhash::HashMap;
use rusqlite::{Connection, OpenFlags, Row};

use super::{Spans, names};
use crate::read::categories::{COPY, FILL, KERNEL, LAUNCH, OPERATOR, OVERHEAD, SCOPE};
use crate::read::file::Format;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
const COPIES: &str = "CUPTI_ACTIVITY_KIND_MEMCPY";
const FILLS: &str = "CUPTI_ACTIVITY_KIND_MEMSET";
const GRAPHS: &str = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE";
const CALLS: &str = "CUPTI_ACTIVITY_KIND_RUNTIME";
const OWN_WORK: &str = "CUPTI_ACTIVITY_KIND_OVERHEAD";
const RANGES: &str = "NVTX_EVENTS";

/// By `copyKind`, as PyTorch names them. The last three move managed memory.
const DIRECTIONS: [&str; 14] = [
    "", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP", "HtoD",
    "DtoH", "DtoD",
];
/// By `srcKind` and `dstKind`.
const MEMORIES: [&str; 5] = ["Pageable", "Pinned", "Device", "Array", "Managed"];
/// A global id has the thread in its lowest bits, and the process in as many above those.
const ID_BITS: u32 = 24;
const ID_MASK: i64 = (1 << ID_BITS) - 1;

pub(super) fn read(
    source: &mut dyn Read,
    spans: &mut Spans<'_>,
) -> std::result::Result<(), String> {
    let damaged = |error| format!("this is an SQLite database, but it can't be read: {error}");
    // SQLite must seek, so what is gzipped or comes from a pipe needs a copy.
    let mut copy = || -> Result<_> {
        let mut copy = tempfile::NamedTempFile::new()?;
        io::copy(source, &mut copy)?;
        Ok(copy.into_temp_path())
    };
    let copied;
    let path = match spans.place {
        Some(path) => path,
        None => {
            copied = copy().map_err(damaged)?;
            &copied
        }
    };
    let export = Export::open(path).map_err(damaged)?;
    if ![KERNELS, COPIES, GRAPHS, CALLS, RANGES]
        .iter()
        .any(|table| export.has(table))
    {
        return Err(names::of_database(&export.tables));
    }
    spans.file().format = Format::Nsight;
    export.add_to(spans).map_err(damaged)
}

struct Export {
    database: Connection,
    tables: Vec<String>,
}

/// The pid of each device's tracks, by its process and its number there.
type Devices = BTreeMap<(i64, i64), String>;

impl Export {
    fn open(path: &std::path::Path) -> Result<Self> {
        // As `immutable`, it takes no lock from a writer, and makes no file beside the export.
        let bytes = path.as_os_str().as_encoded_bytes().iter();
        let escaped = String::from_iter(bytes.map(|byte| format!("%{byte:02x}")));
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let database = Connection::open_with_flags(format!("file:{escaped}?immutable=1"), flags)?;
        // Views are left out: one could run for ever.
        let tables = (database.prepare("SELECT name FROM sqlite_master WHERE type = 'table'")?)
            .query_map([], |row| row.get(0))?
            .collect::<rusqlite::Result<_>>()?;
        Ok(Self { database, tables })
    }

    fn has(&self, table: &str) -> bool {
        self.tables.iter().any(|name| name == table)
    }

    /// An export has only the tables that it has rows for.
    fn each(
        &self,
        table: &str,
        columns: &str,
        mut visit: impl FnMut(&Row<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.has(table) {
            let mut query = self
                .database
                .prepare(&format!("SELECT {columns} FROM {table}"))?;
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()? {
                visit(row)?;
            }
        }
        Ok(())
    }

    /// A table's texts by their ids.
    fn texts(&self, table: &str, columns: &str) -> Result<HashMap<i64, String>> {
        let mut texts = HashMap::default();
        self.each(table, columns, |row| {
            texts.insert(row.get(0)?, text(row, 1).unwrap_or_default());
            Ok(())
        })?;
        Ok(texts)
    }

    fn add_to(&self, spans: &mut Spans<'_>) -> Result<()> {
        self.each("TARGET_INFO_SESSION_START_TIME", "utcEpochNs", |row| {
            spans.file().origin_ns = number(row, 0).unwrap_or(0);
            Ok(())
        })?;
        let (strings, devices) = (self.texts("StringIds", "id, value")?, self.devices(spans)?);
        self.add_work(spans, &strings, &devices)?;
        self.add_host_code(spans, &strings, &devices)
    }

    fn devices(&self, spans: &mut Spans<'_>) -> Result<Devices> {
        let mut used = BTreeSet::new();
        for table in [KERNELS, COPIES, FILLS, GRAPHS] {
            self.each(table, "DISTINCT deviceId, globalPid", |row| {
                used.insert((row.get::<_, i64>(0)?, process(row, 1)));
                Ok(())
            })?;
        }
        // Each process of a job has its own GPU, so the GPUs' order is that of the ranks.
        let models = self
            .texts("TARGET_INFO_GPU", "id, name")
            .unwrap_or_default();
        let add = |(device, process)| {
            let name = models.get(&device).cloned();
            let pid = spans.add_device(&name.unwrap_or_else(|| format!("GPU {device}")));
            ((process, device), pid)
        };
        Ok(used.into_iter().map(add).collect())
    }

    fn add_work(
        &self,
        spans: &mut Spans<'_>,
        strings: &HashMap<i64, String>,
        devices: &Devices,
    ) -> Result<()> {
        for (table, more, class) in [
            (KERNELS, "NULL, demangledName", KERNEL),
            (COPIES, "bytes, copyKind, srcKind, dstKind", COPY),
            (FILLS, "bytes", FILL),
            (GRAPHS, "NULL", KERNEL),
        ] {
            let columns =
                format!("start, \"end\", globalPid, correlationId, deviceId, streamId, {more}");
            self.each(table, &columns, |row| {
                let word = |words: &[&'static str], column| {
                    let word = number(row, column).and_then(|index| words.get(index as usize));
                    word.copied().unwrap_or("Unknown")
                };
                let name = match table {
                    KERNELS => string(strings, row, 7).unwrap_or("unnamed kernel"),
                    COPIES => {
                        let (from, to) = (word(&MEMORIES, 8), word(&MEMORIES, 9));
                        &format!("Memcpy {} ({from} -> {to})", word(&DIRECTIONS, 7))
                    }
                    FILLS => "Memset",
                    _ => "CUDA graph",
                };
                let pid = devices.get(&(process(row, 2), row.get(4)?));
                let track = spans.stream(pid.ok_or("a table changed")?, row.get::<_, i64>(5)?);
                let args = [("correlation", correlation(row)), ("bytes", number(row, 6))];
                Ok(spans.add(track, name, class, row.get(0)?..row.get(1)?, &args)?)
            })?;
        }
        Ok(())
    }

    fn add_host_code(
        &self,
        spans: &mut Spans<'_>,
        strings: &HashMap<i64, String>,
        devices: &Devices,
    ) -> Result<()> {
        for (table, more) in [
            (CALLS, "correlationId, nameId, NULL"),
            (OWN_WORK, "NULL, nameId, NULL"),
            (RANGES, "NULL, textId, text"),
        ] {
            self.each(
                table,
                &format!("start, \"end\", globalTid, {more}"),
                |row| {
                    // A mark, or the name of a domain, has no end.
                    let Some(end_ns) = row.get(1)? else {
                        return Ok(());
                    };
                    let own = text(row, 5);
                    let name = own
                        .as_deref()
                        .or(string(strings, row, 4))
                        .unwrap_or("unnamed");
                    // PyTorch's `emit_nvtx` numbers each operator in its name.
                    let operator = [", seq = ", ", op_id = "]
                        .iter()
                        .find_map(|it| name.split_once(it));
                    let (name, class) = match (table, operator) {
                        (CALLS, _) => (name, LAUNCH),
                        (OWN_WORK, _) => (name, OVERHEAD),
                        (_, Some((name, _)))
                            if name.contains("aten::") || name.contains("Backward") =>
                        {
                            (name, OPERATOR)
                        }
                        (_, Some((name, _))) => (name, SCOPE),
                        _ if name.starts_with("nccl") => (name, OPERATOR),
                        _ => (name, SCOPE),
                    };
                    // The threads of a process with one GPU are part of that rank.
                    let process = process(row, 2);
                    let mut own = devices.range((process, i64::MIN)..=(process, i64::MAX));
                    let pid = match (own.next(), own.next()) {
                        (Some((_, pid)), None) => pid,
                        _ => &process.to_string(),
                    };
                    let track = spans.track(pid, row.get(2).unwrap_or(0) & ID_MASK);
                    let args = [("correlation", correlation(row))];
                    Ok(spans.add(track, name, class, row.get(0)?..end_ns, &args)?)
                },
            )?;
        }
        Ok(())
    }
}

fn number(row: &Row<'_>, column: usize) -> Option<u64> {
    row.get::<_, i64>(column).ok()?.try_into().ok()
}

fn text(row: &Row<'_>, column: usize) -> Option<String> {
    let bytes = row.get_ref(column).ok()?.as_bytes().ok()?;
    Some(String::from_utf8_lossy(bytes).into_owned())
}

fn string<'a>(strings: &'a HashMap<i64, String>, row: &Row<'_>, column: usize) -> Option<&'a str> {
    strings.get(&row.get(column).ok()?).map(String::as_str)
}

/// From a column with a global id of a process or of a thread.
fn process(row: &Row<'_>, column: usize) -> i64 {
    row.get(column).unwrap_or(0) >> ID_BITS & ID_MASK
}

/// From a row whose third column is a global id and whose fourth is a correlation id. Each process
/// numbers its own.
fn correlation(row: &Row<'_>) -> Option<u64> {
    Some(number(row, 3)? ^ (process(row, 2) as u64) << 32)
}
