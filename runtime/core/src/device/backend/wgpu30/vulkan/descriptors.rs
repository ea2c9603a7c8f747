//! The file descriptors that carry memory and timelines between devices.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;

use parking_lot::Mutex;

use crate::{Error, ErrorKind, Result};

/// The numbers under which any device has exported something.
///
/// The Khronos validation layer remembers a device's until that same device imports one, and so
/// takes a later descriptor of the same number for the old export. A device may outlive its group.
static EXPORTED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

/// # Safety
/// `exported` is the result of an export, and its descriptor has no other owner.
pub(super) unsafe fn own(exported: Result<RawFd>) -> Result<OwnedFd> {
    let fd = exported.map_err(cause)?;
    // lavapipe reports success with -1.
    if fd < 0 {
        return Err(none_left());
    }
    EXPORTED.lock().insert(fd);
    // SAFETY: as the caller promises.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// `fd`, under a number that was never exported, if one is to be had.
pub(super) fn renumber(mut fd: OwnedFd) -> OwnedFd {
    let mut held = Vec::new();
    while EXPORTED.lock().contains(&fd.as_raw_fd())
        && let Ok(other) = fd.try_clone()
    {
        held.push(std::mem::replace(&mut fd, other));
    }
    fd
}

/// `fd` with a position of its own, if it is a file with no name. lavapipe seeks and reads in such a file
/// to import it, so two processes that shared a position would take each other's bytes.
pub(super) fn reopen(fd: OwnedFd) -> OwnedFd {
    let file = File::from(fd);
    let is_nameless = (file.metadata()).is_ok_and(|it| it.is_file() && it.nlink() == 0);
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let own = is_nameless.then(|| File::options().read(true).write(true).open(path).ok());
    own.flatten().unwrap_or(file).into()
}

/// A driver that can't open a descriptor reports a lack of memory, too many objects or a bad handle.
pub(super) fn cause(symptom: Error) -> Error {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    let refusal = std::io::stderr().as_fd().try_clone_to_owned().err();
    match refusal.and_then(|error| error.raw_os_error()) {
        Some(ENFILE | EMFILE) => none_left().context(symptom),
        _ => symptom,
    }
}

fn none_left() -> Error {
    let message = "the process has no file descriptors left; raise `ulimit -n`";
    Error::new(ErrorKind::OutOfMemory, message)
}

#[cfg(test)]
mod tests {
    use std::os::fd::IntoRawFd;

    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn two_importers_of_one_file_each_read_its_start() {
        use std::io::{Read, Write};
        let memory = rustix::fs::memfd_create("export", rustix::fs::MemfdFlags::CLOEXEC);
        let mut export = File::from(memory.unwrap());
        export.write_all(b"header").unwrap();
        for _ in 0..2 {
            let (import, mut text) = (export.try_clone().unwrap().into(), String::new());
            File::from(reopen(import))
                .read_to_string(&mut text)
                .unwrap();
            assert_eq!(text, "header");
        }
    }

    #[test]
    fn an_import_never_has_the_number_of_an_export() {
        let file = std::fs::File::open(".").unwrap();
        // SAFETY: the file has given its descriptor up.
        let exported = unsafe { own(Ok(file.into_raw_fd())) }.unwrap();
        let number = exported.as_raw_fd();
        assert_ne!(renumber(exported).as_raw_fd(), number);
    }
}
