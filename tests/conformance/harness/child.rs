//! Runs a test in a process of its own, for what other tests would disturb: its environment, its
//! memory and its CPU time.

use std::process::{Command, Output, Stdio};
use std::time::Duration;

use super::skip;

const VARIANT: &str = "ALLFOLD_TEST_CHILD";

/// Calls `test` with each number below `variants`, each in a new process. It must be a closure
/// written in the `#[test]` function itself, whose name it carries.
pub(crate) fn in_children(variants: usize, environment: &[(&str, &str)], test: impl Fn(usize)) {
    in_children_of(&test, variants, |_| environment.to_vec(), &test);
}

/// As [`in_children`], with the name from `closure` and an environment for each child.
pub(crate) fn in_children_of<'a>(
    closure: &impl Sized,
    variants: usize,
    environment: impl Fn(usize) -> Vec<(&'a str, &'a str)>,
    test: impl Fn(usize),
) {
    if let Some(variant) = variant() {
        return test(variant);
    }
    for variant in 0..variants {
        let mut child = command(closure, variant);
        let child = child.envs(environment(variant)).stderr(Stdio::inherit());
        assert_passed(&child.output().unwrap(), variant);
    }
}

/// Which variant of its test this process is, if it is a child.
pub(crate) fn variant() -> Option<usize> {
    Some(std::env::var(VARIANT).ok()?.parse().unwrap())
}

/// What starts a child of the `#[test]` function in which `closure` is written.
pub(crate) fn command(closure: &impl Sized, variant: usize) -> Command {
    let path = std::any::type_name_of_val(closure).trim_end_matches("::{{closure}}");
    let (_crate, name) = path.split_once("::").unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([name, "--exact", "--show-output", "--include-ignored"])
        .arg("--test-threads=2")
        .env(VARIANT, variant.to_string())
        .env_remove("ALLFOLD_DEVICES");
    command
}

#[track_caller]
pub(crate) fn assert_passed(output: &Output, variant: usize) {
    let text = String::from_utf8_lossy(&output.stdout);
    let passed = output.status.success() && text.contains(" 1 passed;");
    assert!(passed, "child {variant}, {}: {text}", output.status);
    println!("{text}");
}

/// Whether this system tells a process what it uses. The test is skipped if not.
pub(crate) fn can_measure() -> bool {
    if !cfg!(target_os = "linux") {
        skip("Linux's /proc");
    }
    cfg!(target_os = "linux")
}

pub(crate) fn status_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    bytes_of(line.unwrap())
}

fn bytes_of(kib: &str) -> usize {
    kib.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

/// How far the resident memory rises at most while `work` runs.
pub(crate) fn peak_growth_bytes<T>(work: impl FnOnce() -> T) -> (usize, T) {
    // Another thread may be freeing memory, which the peak would hold and a later reading lack.
    let resident = status_bytes("VmRSS:");
    // This resets the peak. Where it is not allowed, an earlier peak can only add to the figure.
    let _ = std::fs::write("/proc/self/clear_refs", "5");
    let before = resident - repeated_bytes();
    let value = work();
    let peak = status_bytes("VmHWM:") - repeated_bytes();
    (peak.saturating_sub(before), value)
}

/// Memory that two devices share is resident once, but counted in each one's mapping.
fn repeated_bytes() -> usize {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let (mut is_shared, mut bytes) = (false, 0);
    for line in maps.lines() {
        match line.split_once(':') {
            _ if !line.starts_with(|c: char| c.is_ascii_uppercase()) => {
                is_shared = line.contains(" rw-s ")
            }
            Some(("Rss", value)) if is_shared => bytes += bytes_of(value),
            Some(("Pss", value)) if is_shared => bytes -= bytes_of(value),
            _ => {}
        }
    }
    bytes
}

/// The user and system time of all threads so far.
pub(crate) fn cpu_time() -> Duration {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let ticks = fields.skip(11).take(2).map(|n| n.parse::<u64>().unwrap());
    Duration::from_millis(10 * ticks.sum::<u64>())
}

/// Fails if anything panics while `work` runs, even if it is caught: the user would see its message.
#[cfg(target_os = "linux")]
pub(crate) fn forbid_panics(work: impl FnOnce()) {
    use std::sync::atomic::{AtomicUsize, Ordering};
    static PANICS: AtomicUsize = AtomicUsize::new(0);
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Ordering::Relaxed);
        usual(panic);
    }));
    work();
    assert_eq!(PANICS.load(Ordering::Relaxed), 0, "panics were caught");
}

/// What the process holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    descriptors: usize,
    threads: usize,
    /// Resident, and not the pages of programs and libraries.
    bytes: usize,
}

impl Footprint {
    pub(crate) fn now() -> Self {
        // A thread that has been joined may still be listed for a moment.
        std::thread::sleep(Duration::from_millis(100));
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        #[expect(unsafe_code, reason = "calls the C library")]
        // SAFETY: it only gives free memory back to the system.
        unsafe {
            libc::malloc_trim(0)
        };
        let entries = |folder| std::fs::read_dir(folder).unwrap().count();
        Self {
            descriptors: entries("/proc/self/fd"),
            threads: entries("/proc/self/task"),
            bytes: status_bytes("RssAnon:") + status_bytes("RssShmem:"),
        }
    }

    #[track_caller]
    pub(crate) fn assert_no_growth(self, slack_bytes: usize) {
        let now = Self::now();
        println!("from {self:?} to {now:?}");
        let is_flat = now.descriptors <= self.descriptors
            && now.threads <= self.threads
            && now.bytes <= self.bytes + slack_bytes;
        assert!(is_flat, "the process grew from {self:?} to {now:?}");
    }
}
