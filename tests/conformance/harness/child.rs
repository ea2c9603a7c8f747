//! Runs a test in a process of its own, for what other tests would disturb: its environment, its
//! memory and its CPU time.

use std::process::{Command, Stdio};
use std::time::Duration;

use super::skip;

const VARIANT: &str = "ALLFOLD_TEST_CHILD";

/// Calls `test` with each number below `variants`, each in a new process. It must be a closure
/// written in the `#[test]` function itself, whose name it carries.
pub(crate) fn in_children(variants: usize, environment: &[(&str, &str)], test: impl Fn(usize)) {
    if let Ok(variant) = std::env::var(VARIANT) {
        return test(variant.parse().unwrap());
    }
    let path = std::any::type_name_of_val(&test).trim_end_matches("::{{closure}}");
    let (_crate, name) = path.split_once("::").unwrap();
    for variant in 0..variants {
        let output = Command::new(std::env::current_exe().unwrap())
            .args([name, "--exact", "--show-output", "--test-threads=2"])
            .env(VARIANT, variant.to_string())
            .env_remove("ALLFOLD_DEVICES")
            .envs(environment.iter().copied())
            .stderr(Stdio::inherit())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let passed = output.status.success() && text.contains(" 1 passed;");
        assert!(passed, "child {variant}, {}: {text}", output.status);
        println!("{text}");
    }
}

/// Whether this system tells a process what it uses. The test is skipped if not.
pub(crate) fn can_measure() -> bool {
    if !cfg!(target_os = "linux") {
        skip("Linux's /proc");
    }
    cfg!(target_os = "linux")
}

fn status_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kib = line.unwrap().trim().trim_end_matches(" kB");
    kib.parse::<usize>().unwrap() << 10
}

/// How far the resident memory rises at most while `work` runs.
pub(crate) fn peak_growth_bytes<T>(work: impl FnOnce() -> T) -> (usize, T) {
    // This resets the peak. Where it is not allowed, an earlier peak can only add to the figure.
    let _ = std::fs::write("/proc/self/clear_refs", "5");
    let before = status_bytes("VmRSS:");
    let value = work();
    (status_bytes("VmHWM:").saturating_sub(before), value)
}

/// The user and system time of all threads so far.
pub(crate) fn cpu_time() -> Duration {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let ticks = fields.skip(11).take(2).map(|n| n.parse::<u64>().unwrap());
    Duration::from_millis(10 * ticks.sum::<u64>())
}
