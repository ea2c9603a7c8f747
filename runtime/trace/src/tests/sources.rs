//! Small files in the formats of other profilers.

use std::io::Write;

use serde_json::{Value, json};

use super::agreement::checked;
use super::{event, kinds, of_ranks, parse};
use crate::{Analysis, FindingKind, Follower, Kind, Progress, Span, Trace, load_bytes};

/// Each span of work as its group, kind, name and launch.
fn work(trace: &Trace) -> Vec<String> {
    let work = trace.iter().filter(|(_, span)| span.kind.is_work());
    let describe = |(id, span): (_, &Span)| {
        let launch = trace.launch_of(id).map_or("-", |id| trace.name(id));
        format!(
            "{}: {} {} {launch}",
            trace.owner(id).name,
            span.kind.label(),
            trace.name(id)
        )
    };
    work.map(describe).collect()
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn p12_pytorch_on_gloo_has_compute_collectives_and_a_late_rank() {
    let rank = |load_us: u64| {
        let shapes = json!({"Input type": ["float"], "Input Dims": [[4, 256]]});
        vec![
            event("cpu_op", "aten::zero_", 0..10, json!({})),
            event("user_annotation", "load batch", 10..load_us, json!({})),
            event("cpu_op", "aten::linear", load_us..load_us + 5000, json!({})),
            event(
                "cpu_op",
                "aten::addmm",
                load_us + 1..load_us + 4000,
                json!({}),
            ),
            event(
                "user_annotation",
                "gloo:all_reduce",
                load_us + 5000..25_100,
                shapes,
            ),
        ]
    };
    let trace = of_ranks([rank(100), rank(20_000)]);
    let analysis = Analysis::new(&trace);
    assert_eq!(
        (trace.warnings().len(), kinds(&analysis)),
        (0, vec![FindingKind::LateRank(1)])
    );
    assert!(
        analysis.findings[0]
            .text
            .contains("at all_reduce #0 after 20.0 ms in \"load batch\"")
    );
    assert_eq!(analysis.collectives[0].bytes, Some(4096));
    assert!(analysis.kernels.iter().all(|it| &*it.name != "aten::addmm"));
}

#[test]
fn p12_pytorch_on_other_accelerators_has_kernels_and_launches() {
    for (launch, kernel) in [
        ("xpu_runtime", "kernel"),
        ("mtia_runtime", "mtia_ccp_events"),
        ("privateuse1_driver", "npu_kernel"),
        ("new_call", "new_op"),
    ] {
        let trace = of_ranks([vec![
            event("cpu_op", "aten::mm", 0..9, json!({})),
            event(launch, "enqueue", 1..2, json!({"correlation": 4})),
            event(
                kernel,
                "gemm",
                10..20,
                json!({"correlation": 4, "stream": 1}),
            ),
        ]]);
        assert_eq!(work(&trace), ["rank 0: compute gemm enqueue"], "{kernel}");
    }
}

#[test]
fn p12_a_device_that_is_not_understood_does_not_pass_for_none() {
    let task = json!({"ph": "X", "name": "MatMul", "pid": "Accelerator", "ts": 1, "dur": 5});
    let trace = of_ranks([vec![event("cpu_op", "aten::mm", 0..9, json!({})), task]]);
    assert!(trace.warnings()[0].contains("process \"Accelerator\" are of no known device"));
}

#[test]
fn p12_jax_has_a_rank_for_each_device_and_counts_only_its_streams() {
    let name = |what, pid, tid, name| json!({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}});
    let span = |pid, tid, name, ts, id: &str| json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": 5, "args": {"correlation_id": id}});
    let mut events = vec![
        span(9, 1, "cuLaunchKernel", 0, "17"),
        span(2, 1, "MemcpyH2D", 30, "99"),
    ];
    for (pid, device) in [(2, "/device:GPU:10"), (1, "/device:GPU:2")] {
        events.extend([
            span(pid, 1, "fusion", 10, "17"),
            span(pid, 2, "fusion.1", 10, "17"),
            name("process_name", pid, 0, device),
            name("thread_name", pid, 1, "Stream #13(Compute)"),
            name("thread_name", pid, 2, "XLA Ops"),
        ]);
    }
    events.push(json!({}));
    let trace = parse(&json!({"traceEvents": events}).to_string());
    let expected = [
        "rank 1: copy MemcpyH2D -",
        "rank 1: compute fusion cuLaunchKernel",
        "rank 0: compute fusion cuLaunchKernel",
    ];
    assert_eq!(
        (work(&trace), trace.warnings().len()),
        (expected.map(String::from).into(), 0)
    );
}

#[test]
fn rocprofv3s_json_opens_gzipped_or_not() {
    let record = |kind: u32, id: u32, start: u64, mut more: Value| {
        (more["kind"], more["operation"], more["correlation_id"]) =
            (json!(kind), json!(1), json!({"internal": id}));
        (more["start_timestamp"], more["end_timestamp"]) = (json!(start), json!(start + 500));
        more
    };
    let dispatch = |agent: u32, kernel: u32| json!({"dispatch_info": {"agent_id": {"handle": agent}, "kernel_id": kernel}});
    let file = json!({"rocprofiler-sdk-tool": [{
        "agents": [{"id": {"handle": 7}, "product_name": "Card"}],
        "strings": {
            "buffer_records": [{"operations": ["", "hipLaunchKernel"]}, {"operations": ["", "MEMORY_COPY_HOST_TO_DEVICE"]}],
            "marker_api": [{"key": 9, "value": "forward"}],
        },
        "kernel_symbols": [{"kernel_id": 1, "formatted_kernel_name": "gemm\\n"}, {"kernel_id": 2, "kernel_name": "ncclDevKernel"}],
        "buffer_records": {
            "kernel_dispatch": [record(2, 1, 1000, dispatch(7, 1)), record(2, 2, 1000, dispatch(8, 2))],
            "memory_copy": [record(1, 3, 2000, json!({"dst_agent_id": {"handle": 8}, "bytes": 64}))],
            "hip_api": [record(0, 1, 100, json!({}))],
            "marker_api": [record(3, 9, 0, json!({}))],
        },
    }]});
    let text = format!("{file:#}").into_bytes();
    for bytes in [&text, &gzipped(&text)] {
        let trace = checked(load_bytes("results.json", bytes).unwrap());
        let expected = [
            "rank 0: compute gemm\\n hipLaunchKernel",
            "rank 1: comm ncclDevKernel -",
            "rank 1: copy Memcpy HtoD -",
        ];
        assert_eq!(work(&trace), expected);
        assert_eq!(trace.groups()[0].detail, "Card");
        assert!(
            Analysis::new(&trace)
                .kernels
                .iter()
                .any(|it| it.is_scope && &*it.name == "forward")
        );
    }
    let error = load_bytes("results.json", &text[..200]).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("rocprofv3's JSON, but it can't be read"),
        "{error}"
    );
}

fn database(statements: &str) -> Vec<u8> {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    rusqlite::Connection::open(&path)
        .unwrap()
        .execute_batch(statements)
        .unwrap();
    std::fs::read(path).unwrap()
}

#[test]
fn nsights_export_has_a_rank_for_each_process_and_gpu() {
    let bytes = database(
        "CREATE TABLE StringIds (id, value);
        INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'cudaLaunchKernel'), (3, 'cuLaunchKernelEx');
        CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, correlationId, globalPid, demangledName);
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (50, 90, 1, 7, 5, 10 << 24, 1), (50, 80, 0, 7, 5, 11 << 24, 1);
        CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY (start, end, deviceId, streamId, correlationId, globalPid, bytes, copyKind, srcKind, dstKind);
        INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY VALUES (90, 99, 0, 7, NULL, 11 << 24, 64, 1, 1, 2);
        CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
        INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (10, 20, 10 << 24 | 3, 5, 2), (10, 20, 11 << 24 | 4, 5, 3);
        CREATE TABLE NVTX_EVENTS (start, end, globalTid, text, textId);
        INSERT INTO NVTX_EVENTS VALUES (0, 30, 10 << 24 | 3, 'forward', NULL), (5, NULL, 10 << 24 | 3, 'a mark', NULL);",
    );
    for bytes in [&bytes, &gzipped(&bytes)] {
        let trace = checked(load_bytes("report.sqlite", bytes).unwrap());
        let expected = [
            "rank 1: compute gemm cudaLaunchKernel",
            "rank 0: compute gemm cuLaunchKernelEx",
            "rank 0: copy Memcpy HtoD (Pinned -> Device) -",
        ];
        assert_eq!(work(&trace), expected);
        let scopes = trace
            .iter()
            .filter(|(_, span)| span.kind == Kind::Annotation);
        assert_eq!(
            Vec::from_iter(scopes.map(|(id, _)| (trace.name(id), trace.owner(id).rank))),
            [("forward", Some(1))]
        );
    }
    let error = load_bytes("report.sqlite", &bytes[..5000]).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("SQLite database, but it can't be read"),
        "{error}"
    );
}

#[test]
fn p12_a_file_that_is_not_understood_says_what_it_is() {
    for (name, bytes, words) in [
        (
            "a.bin",
            b"NVIDIA Tegra Profiler Report 2".to_vec(),
            "nsys export --type sqlite",
        ),
        ("a.xplane.pb", b"\n\xc3\x01".to_vec(), "XSpace of JAX"),
        ("a.pftrace.gz", gzipped(b"\n\x05"), "Perfetto"),
        (
            "a.csv",
            br#""Kind","Agent_Id","Kernel_Name""#.to_vec(),
            "rocprofv3's CSV",
        ),
        (
            "a.json",
            br#"{"schema": "1.1.1-chakra.0.0.4", "nodes": []}"#.to_vec(),
            "execution trace",
        ),
        ("a.json", b"\xff\xfe[\0]\0".to_vec(), "UTF-16"),
        ("a.db", database("CREATE TABLE rocpd_op (id)"), "rocpd"),
        (
            "a.db",
            database("CREATE TABLE notes (id)"),
            "SQLite database with no table of CUDA",
        ),
    ] {
        let error = load_bytes(name, &bytes).unwrap_err().to_string();
        assert!(error.starts_with(name) && error.contains(words), "{error}");
    }
    let verdict = Analysis::new(&parse(r#"[{"ph":"X","name":"paint","ts":0,"dur":1}]"#)).verdict();
    assert!(
        verdict.ends_with("in this Chrome Trace Event trace"),
        "{verdict}"
    );
}

/// A file of each format in which thread 7 launches a kernel on stream 7.
fn sevens() -> [(&'static str, Vec<u8>); 2] {
    let nsight = database(
        "CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, correlationId, globalPid, demangledName);
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (50, 90, 0, 7, 5, 1 << 24, 1);
        CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
        INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (10, 20, 1 << 24 | 7, 5, 2);",
    );
    let rocprof = json!({"rocprofiler-sdk-tool": [{"buffer_records": {
        "kernel_dispatch": [{"stream_id": {"handle": 7}, "start_timestamp": 50, "end_timestamp": 90}],
        "hip_api": [{"thread_id": 7, "start_timestamp": 10, "end_timestamp": 20}],
    }}]});
    [("a.sqlite", nsight), ("a.json", rocprof.to_string().into())]
}

#[test]
fn a_thread_and_a_stream_of_one_number_are_two_tracks() {
    for (name, bytes) in sevens() {
        let trace = checked(load_bytes(name, &bytes).unwrap());
        let tracks = trace.groups()[0].tracks.iter();
        let names = Vec::from_iter(tracks.map(|&id| &trace.track(id).name));
        assert_eq!(names, ["stream 7", "thread 7"]);
    }
}

#[test]
fn a_file_that_is_first_seen_half_written_is_read_once_it_is_whole() {
    for (name, plain) in sevens() {
        for bytes in [gzipped(&plain), plain] {
            for length in [0, 8, bytes.len() / 2] {
                let (folder, progress) = (tempfile::tempdir().unwrap(), Progress::default());
                let mut follower = Follower::new(&[folder.path()]);
                std::fs::write(folder.path().join(name), &bytes[..length]).unwrap();
                assert_eq!(follower.poll(&progress).unwrap().unwrap().spans(), []);
                std::fs::write(folder.path().join(name), &bytes).unwrap();
                let trace = follower.poll(&progress).unwrap().unwrap();
                assert_eq!(
                    (trace.spans().len(), trace.warnings()),
                    (2, &[][..]),
                    "{name} {length}"
                );
                assert!(follower.poll(&progress).unwrap().is_none());
            }
        }
    }
}
