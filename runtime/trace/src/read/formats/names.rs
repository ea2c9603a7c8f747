//! The formats that people try to open and that are not read.

use std::path::Path;

use crate::Error;

const UNPACK: &str = "unpack it first";
const NSYS: &str = "export it with `nsys export --type sqlite`, and open that";
const ROCPROF: &str = "record with `rocprofv3 --output-format json`, and open that";
const PYTORCH: &str = "record with `torch.profiler` and `export_chrome_trace`, and open that";

/// Something near the start of a file, where it must be if that is fixed, the format, and what to do.
const MARKS: [(&[u8], Option<usize>, &str, &str); 16] = [
    (
        b"NVIDIA Tegra Profiler Report",
        Some(0),
        "an Nsight Systems report",
        NSYS,
    ),
    (
        b"NVR\0",
        Some(0),
        "an Nsight Compute report",
        "record a timeline with Nsight Systems",
    ),
    (b"\x89HDF", Some(0), "an HDF5 file", NSYS),
    (b"PAR1", Some(0), "a Parquet file", NSYS),
    (b"PK\x03\x04", Some(0), "a zip archive", UNPACK),
    (b"ustar", Some(257), "a tar archive", UNPACK),
    (b"\x28\xb5\x2f\xfd", Some(0), "Zstandard data", UNPACK),
    (b"\xfd7zXZ", Some(0), "xz data", UNPACK),
    (b"BZh", Some(0), "bzip2 data", UNPACK),
    (b"\xff\xfe", Some(0), "text in UTF-16", "save it as UTF-8"),
    (b"\xfe\xff", Some(0), "text in UTF-16", "save it as UTF-8"),
    (
        b"\x80",
        Some(0),
        "a Python pickle, such as PyTorch's memory snapshot",
        PYTORCH,
    ),
    (
        b"version https://git-lfs",
        Some(0),
        "a Git LFS pointer",
        "fetch it with `git lfs pull`",
    ),
    (b"\"Kernel_Name\"", None, "rocprofv3's CSV", ROCPROF),
    (b"-chakra", None, "a PyTorch execution trace", PYTORCH),
    (
        b"speedscope.app",
        None,
        "a speedscope profile",
        "export a Chrome trace from the profiler that wrote it",
    ),
];

/// Protocol buffers have no mark, so the file's name must tell.
const ENDINGS: [(&str, &str, &str); 5] = [
    (
        ".xplane.pb",
        "an XSpace of JAX or TensorFlow",
        "open the `.trace.json.gz` beside it",
    ),
    (
        ".pftrace",
        "a Perfetto trace",
        "convert it with `traceconv json`",
    ),
    (
        ".perfetto-trace",
        "a Perfetto trace",
        "convert it with `traceconv json`",
    ),
    (".nsys-rep", "an Nsight Systems report", NSYS),
    (".qdrep", "an Nsight Systems report", NSYS),
];

/// The error for a file that is no trace, if its format is known.
pub(in crate::read) fn refusal(path: &Path, head: &[u8]) -> Option<Error> {
    let marked = MARKS.iter().find(|(mark, place, ..)| {
        let mut places = head.windows(mark.len());
        match *place {
            Some(place) => places.nth(place) == Some(mark),
            None => places.any(|bytes| bytes == *mark),
        }
    });
    let name = path.to_string_lossy();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    let named = ENDINGS.into_iter().find(|ending| name.ends_with(ending.0));
    let (format, advice) = (marked.map(|it| (it.2, it.3))).or(named.map(|it| (it.1, it.2)))?;
    Some(Error::Format {
        path: path.to_owned(),
        problem: not_read(format, advice),
    })
}

/// For an SQLite file that Nsight Systems did not write.
pub(super) fn of_database(tables: &[String]) -> String {
    match tables.iter().any(|table| table.starts_with("rocpd_")) {
        true => not_read("a rocpd database of ROCm", ROCPROF),
        false => not_read(
            "an SQLite database with no table of CUDA or NVTX events",
            NSYS,
        ),
    }
}

fn not_read(format: &str, advice: &str) -> String {
    format!("this is {format}, which allfold does not read: {advice}")
}
