//! Made-up runs in the formats of other profilers.

use std::fs;
use std::ops::Range;

use allfold_profiler::{App, Source};
use allfold_trace::Kind;
use egui::Key;
use serde_json::{Value, json};

use crate::driver::{Driver, MS};

const GEMM: &str = "void gemm<half, tile<128, 64>, stages<3>, layout::row_major, layout::column_major, epilogue::bias_and_gelu, split_k<2>>(arguments const*, workspace*)";
const NAMES: [&str; 3] = [
    GEMM,
    "shuffle_tokens",
    "ncclDevKernel_AllReduce_Sum_f32_RING_LL",
];

/// The device, the index of the name and the microseconds of each kernel. In each of four rounds
/// device 1 computes for 3 ms longer, and device 0 waits for it in the all-reduce.
fn kernels() -> impl Iterator<Item = (i64, usize, Range<i64>)> {
    let of = |round: i64, device: i64| {
        let (start, computed) = (1000 + round * 10_000, 4000 + device * 3000);
        let times = [
            0..computed,
            computed..computed + 1000,
            computed + 1000..9500,
        ];
        (times.into_iter().enumerate())
            .map(move |(name, us)| (device, name, start + us.start..start + us.end))
    };
    (0..4).flat_map(move |round| of(round, 0).chain(of(round, 1)))
}

fn open(name: &str, write: impl FnOnce(&std::path::Path)) -> Driver {
    let mut driver = Driver::new(App::default());
    let path = driver.path(name);
    write(&path);
    driver.open(Source::Files(vec![path]));
    assert_eq!(driver.app().error(), None);
    driver
}

fn open_json(name: &str, json: Value) -> Driver {
    open(name, |path| fs::write(path, json.to_string()).unwrap())
}

fn jax() -> Driver {
    let mut events = Vec::new();
    for pid in 1..3 {
        let name = |of, name: &str| json!({"ph": "M", "name": of, "pid": pid, "tid": 1, "args": {"name": name}});
        events.push(name("process_name", &format!("/device:GPU:{}", pid - 1)));
        events.push(name("thread_name", "Stream #1(Kernel)"));
    }
    events.extend(kernels().map(|(device, name, us)| {
        json!({"ph": "X", "name": NAMES[name], "pid": device + 1, "tid": 1, "ts": us.start, "dur": us.end - us.start})
    }));
    open_json("jax.json", json!({"traceEvents": events}))
}

#[test]
fn a_trace_of_jax_opens() {
    jax().snapshot("jax");
}

#[test]
fn a_trace_of_rocprofv3_opens() {
    let agent = |id: i64| json!({"id": {"handle": id}, "product_name": "made up"});
    let symbol = |id: usize| json!({"kernel_id": id, "formatted_kernel_name": NAMES[id]});
    let dispatch = |(device, name, us): (i64, usize, Range<i64>)| {
        json!({
            "start_timestamp": us.start * 1000, "end_timestamp": us.end * 1000, "stream_id": {"handle": 1},
            "correlation_id": {"internal": us.start + device},
            "dispatch_info": {"agent_id": {"handle": device}, "kernel_id": name}
        })
    };
    let process = json!({
        "agents": [agent(0), agent(1)],
        "kernel_symbols": [symbol(0), symbol(1), symbol(2)],
        "buffer_records": {"kernel_dispatch": Value::from_iter(kernels().map(dispatch))}
    });
    let mut driver = open_json("rocprof.json", json!({"rocprofiler-sdk-tool": [process]}));
    driver.click("Kernels");
    driver.snapshot("rocprof");
}

#[test]
fn an_export_of_nsight_systems_opens() {
    let mut driver = open("nsight.sqlite", |path| {
        let mut sql =
            "BEGIN; CREATE TABLE StringIds (id, value); CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL \
            (start, \"end\", globalPid, correlationId, deviceId, streamId, demangledName);"
                .to_owned();
        for (id, name) in NAMES.iter().enumerate() {
            sql += &format!("INSERT INTO StringIds VALUES ({id}, '{name}');");
        }
        for (id, (device, name, us)) in kernels().enumerate() {
            let row = format!(
                "{}, {}, 0, {id}, {device}, 7, {name}",
                us.start * 1000,
                us.end * 1000
            );
            sql += &format!("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES ({row});");
        }
        let database = rusqlite::Connection::open(path).unwrap();
        database.execute_batch(&(sql + "COMMIT;")).unwrap();
    });
    driver.click("Findings");
    driver.snapshot("nsight");
}

#[test]
fn traces_of_pytorch_on_gloo_open() {
    let mut driver = open("gloo", |folder| {
        fs::create_dir(folder).unwrap();
        for rank in 0..2 {
            let own = kernels().filter(|kernel| kernel.0 == rank);
            let events = own.map(|(_, name, us)| {
                let (cat, name, tid) = [
                    ("user_annotation", "load batch", 1),
                    ("cpu_op", "aten::addmm", 1),
                    ("user_annotation", "gloo:all_reduce", 2),
                ][name];
                json!({"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": tid, "ts": us.start, "dur": us.end - us.start})
            });
            let info = json!({"backend": "gloo", "rank": rank, "world_size": 2});
            let trace = json!({"distributedInfo": info, "traceEvents": Value::from_iter(events)});
            fs::write(folder.join(format!("{rank}.json")), trace.to_string()).unwrap();
        }
    });
    driver.snapshot("gloo");
}

#[test]
fn a_typed_pattern_makes_kernels_communication_and_a_wrong_one_is_explained() {
    let mut driver = jax();
    let kind = |driver: &Driver| {
        let (trace, id) = (
            driver.document().trace(),
            driver.span("rank 0", NAMES[1], 9 * MS / 2),
        );
        trace.span(id).kind
    };
    assert_eq!(kind(&driver), Kind::Compute);
    driver.click("Kernels");
    driver.click("Communication");
    driver.type_text("^shuf(fle");
    driver.press(Key::Enter);
    assert!(
        driver
            .app()
            .error()
            .unwrap()
            .contains("not a regular expression")
    );
    driver.click("Communication");
    driver.press(Key::End);
    driver.type_text(")");
    driver.press(Key::Enter);
    assert_eq!((kind(&driver), driver.app().error()), (Kind::Comm, None));
    driver.assert_says("shuffle_tokens | comm");
}

#[test]
fn a_long_name_is_whole_under_the_pointer() {
    use egui_kittest::kittest::Queryable;

    let mut driver = jax();
    driver.click("Kernels");
    assert!(!driver.shows("workspace*)"));
    driver
        .harness
        .get_all_by_label_contains("gemm<half")
        .last()
        .unwrap()
        .hover();
    driver.harness.run_steps(60);
    assert!(driver.shows("workspace*)"));
}
