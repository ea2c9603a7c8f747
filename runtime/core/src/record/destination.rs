//! Gives each group a trace file of its own, and replaces nothing but a finished trace.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::transport::Processes;

/// A path that the user named, and the groups that have been recorded there.
pub(crate) struct Destination {
    path: PathBuf,
    series: Mutex<Series>,
}

// A builder holds one, and may cross `catch_unwind`. A panic can at worst skip a number.
impl std::panic::RefUnwindSafe for Destination {}

struct Series {
    /// The path, with this process's id added if another writer had it.
    path: PathBuf,
    groups: u32,
    /// Its lock tells other processes that these names are taken, also between two groups.
    first: Option<File>,
}

impl Destination {
    pub(crate) fn new(path: PathBuf) -> Arc<Self> {
        let series = Mutex::new(Series {
            path: path.clone(),
            groups: 0,
            first: None,
        });
        Arc::new(Self { path, series })
    }

    /// The one that `ALLFOLD_TRACE` names, which all groups of the process share.
    pub(crate) fn from_environment() -> Option<Arc<Self>> {
        static LAST: Mutex<Option<Arc<Destination>>> = Mutex::new(None);
        let path = PathBuf::from(std::env::var_os("ALLFOLD_TRACE").filter(|it| !it.is_empty())?);
        let mut last = LAST.lock();
        last.take_if(|last| last.path != path);
        Some(last.get_or_insert_with(|| Self::new(path)).clone())
    }

    /// The empty file for the next group, which may span `processes`.
    pub(super) fn next_file(&self, processes: Option<&Processes>) -> (PathBuf, io::Result<File>) {
        let process = processes.map(|it| it.network.here);
        let own = |path: PathBuf| match process {
            Some(process) => suffixed(&path, &format!(".p{process}")),
            None => path,
        };
        let (mut series, id) = (self.series.lock(), std::process::id());
        let kind = self.path.metadata().map(|it| it.file_type());
        if kind.as_ref().is_ok_and(|kind| kind.is_dir()) {
            // In containers, every run has the same id.
            loop {
                series.groups += 1;
                let path = own(self
                    .path
                    .join(format!("allfold-{id}-{}.json", series.groups)));
                match File::create_new(&path) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    file => return (path, file),
                }
            }
        }
        if kind.is_ok_and(|kind| !kind.is_file()) && process.is_none() {
            // A pipe or a device holds nothing that could be lost.
            return (self.path.clone(), File::create(&self.path));
        }
        // The files of a job must share a name, by which they open as one run.
        let writer = match processes {
            Some(processes) => format!("-job{:08x}", processes.timebase.group as u32),
            None => format!("-pid{id}"),
        };
        loop {
            let path = own(numbered(&series.path, series.groups + 1));
            match open_unless_in_use(&path).transpose() {
                None => series.path = suffixed(&series.path, &writer),
                Some(file) => {
                    let file = file.and_then(|file| series.begin(file, &path));
                    return (path, file);
                }
            }
        }
    }
}

impl Series {
    fn begin(&mut self, file: File, path: &Path) -> io::Result<File> {
        if file.metadata()?.len() > 0 && !allfold_trace::is_recording(path) {
            let why = "the file exists and is not a trace of allfold's, so it is left as it is";
            return Err(io::Error::other(why));
        }
        file.set_len(0)?;
        if self.first.is_none() {
            self.first = Some(file.try_clone()?);
        }
        self.groups += 1;
        Ok(file)
    }
}

impl Drop for Series {
    fn drop(&mut self) {
        // Closing would not be enough while a child that is being started shares the descriptor.
        let _ = self.first.as_ref().map(File::unlock);
    }
}

fn for_writing() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(false);
    options
}

#[cfg(not(windows))]
fn open_unless_in_use(path: &Path) -> io::Result<Option<File>> {
    let file = for_writing().open(path)?;
    // Some network file systems have no locks, and that must not stop a recording.
    let is_in_use = matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock));
    Ok((!is_in_use).then_some(file))
}

/// A lock on Windows would keep the profiler from reading the file while it grows.
#[cfg(windows)]
fn open_unless_in_use(path: &Path) -> io::Result<Option<File>> {
    use std::os::windows::fs::OpenOptionsExt;
    const SHARE_READ_AND_DELETE: u32 = 1 | 4;
    const SHARING_VIOLATION: i32 = 32;
    match for_writing().share_mode(SHARE_READ_AND_DELETE).open(path) {
        Err(error) if error.raw_os_error() == Some(SHARING_VIOLATION) => Ok(None),
        file => file.map(Some),
    }
}

/// `run.json.gz` for the first group, and `run-2.json.gz` for the second.
fn numbered(path: &Path, number: u32) -> PathBuf {
    match number {
        1 => path.to_owned(),
        _ => suffixed(path, &format!("-{number}")),
    }
}

/// `path` with `suffix` before its extensions.
fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let (Some(mut name), Some(whole)) =
        (path.file_prefix().map(ToOwned::to_owned), path.file_name())
    else {
        return path.to_owned();
    };
    let extensions = String::from_utf8_lossy(&whole.as_encoded_bytes()[name.len()..]).into_owned();
    name.push(format!("{suffix}{extensions}"));
    path.with_file_name(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_groups_are_numbered_before_the_extensions() {
        for (path, number, expected) in [
            ("a.b/run.json.gz", 1, "a.b/run.json.gz"),
            ("a.b/run.json.gz", 2, "a.b/run-2.json.gz"),
            ("trace", 10, "trace-10"),
        ] {
            assert_eq!(numbered(Path::new(path), number), Path::new(expected));
        }
    }
}
