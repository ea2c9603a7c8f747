//! A pseudo-terminal for the command to run in.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::ptr::null_mut;

/// The end that a window would hold, and the end that a program gets.
#[expect(unsafe_code, reason = "opens a terminal")]
pub(crate) fn open() -> [File; 2] {
    let mut ends = [0; 2];
    let [window, terminal] = &mut ends;
    // SAFETY: the call fills in two new descriptors that nothing else owns. The rest may be null.
    let ends = unsafe {
        let opened = libc::openpty(window, terminal, null_mut(), null_mut(), null_mut());
        assert_eq!(opened, 0);
        ends.map(|end| File::from_raw_fd(end))
    };
    // Unlike these, their copies are not inherited.
    ends.map(|end| end.try_clone().unwrap())
}
