//! What a launcher needs of Linux: signals as events, and a hold on every descendant.
#![expect(unsafe_code, reason = "forks, and waits for signals")]

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr::{from_ref, null, null_mut};
use std::time::Duration;
use std::{fs, io, mem, thread};

use rustix::process::{self, Pid, Signal, WaitOptions};

/// Signals that are blocked, so that they wait to be asked for. New threads inherit that.
pub(super) struct Signals {
    blocked: libc::sigset_t,
    before: libc::sigset_t,
}

impl Signals {
    /// Blocks `signals` and `SIGCHLD`.
    pub(super) fn block(signals: &[Signal]) -> Self {
        // SAFETY: all zeros are a valid set, each pointer is to one, and no handler is installed.
        unsafe {
            let (mut blocked, mut before) = mem::zeroed();
            libc::sigemptyset(&mut blocked);
            for signal in signals.iter().chain([&Signal::CHILD]) {
                libc::sigaddset(&mut blocked, signal.as_raw());
            }
            // A parent may have left it ignored, and then no child's status would be kept.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
            Self { blocked, before }
        }
    }

    /// The next signal, and who caused it. If several children have ended, that is the first.
    pub(super) fn next(&self, timeout: Option<Duration>) -> Option<(Signal, Option<Pid>)> {
        // SAFETY: all zeros are valid for both structs. The timeout is null or outlives the call.
        let (signal, sender) = unsafe {
            let timeout = timeout.map(|timeout| {
                let mut time: libc::timespec = mem::zeroed();
                (time.tv_sec, time.tv_nsec) = (timeout.as_secs() as _, timeout.subsec_nanos() as _);
                time
            });
            let (mut info, timeout) = (mem::zeroed(), timeout.as_ref().map_or(null(), from_ref));
            let signal = libc::sigtimedwait(&self.blocked, &mut info, timeout);
            (signal, info.si_pid())
        };
        Some((
            Signal::from_named_raw(signal)?,
            Pid::from_raw(sender.max(0)),
        ))
    }

    /// Starts a process with a group of its own and no signal blocked by us. It dies with this thread.
    pub(super) fn spawn(&self, mut command: Command) -> io::Result<Pid> {
        let (before, parent) = (self.before, process::getpid());
        let prepare = move || {
            // SAFETY: the set is valid, and the old one is not asked for.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut()) };
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            match process::getppid() == Some(parent) {
                true => Ok(()),
                false => Err(rustix::io::Errno::SRCH.into()),
            }
        };
        // SAFETY: `prepare` only makes system calls, and neither allocates nor locks.
        let child = unsafe { command.process_group(0).pre_exec(prepare) }.spawn()?;
        Ok(Pid::from_child(&child))
    }
}

/// Returns the child in the parent, and `None` in the child. Both adopt their orphaned descendants.
/// The child leads a new session, and gets `SIGCHLD` when its parent dies.
pub(super) fn fork_supervisor() -> io::Result<Option<Pid>> {
    let own = process::getpid();
    if !fs::read_link("/proc/self").is_ok_and(|it| it.as_os_str() == own.to_string().as_str()) {
        return Err(io::Error::other("/proc does not show this process"));
    }
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("a preloaded library has started a thread"));
    }
    process::set_child_subreaper(Some(own))?;
    // SAFETY: there is no other thread, so the child finds no lock held.
    match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()),
        0 => {}
        child => return Ok(Pid::from_raw(child)),
    }
    process::setsid()?;
    process::set_child_subreaper(Some(own))?;
    process::set_parent_process_death_signal(Some(Signal::CHILD))?;
    // Under this name it outlives `killall -9 allfold`, and can clear up.
    let _ = fs::write("/proc/self/comm", "job-supervisor");
    Ok(None)
}

/// A child that has ended, or that one only. It is an error if there is no such child at all.
pub(super) fn reap(only: Option<Pid>) -> io::Result<Option<(Pid, ExitStatus)>> {
    let ended = match only {
        Some(_) => process::waitpid(only, WaitOptions::NOHANG)?,
        None => process::wait(WaitOptions::NOHANG)?,
    };
    Ok(ended.map(|(id, status)| (id, ExitStatus::from_raw(status.as_raw()))))
}

/// All processes below this one, but for those in `spared` and below them.
pub(super) fn descendants(spared: &[Pid]) -> Vec<Pid> {
    let with_parent = |entry: fs::DirEntry| {
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
        Some((id, Pid::from_raw(parent.parse().ok()?)?))
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut rest = Vec::from_iter(entries.filter_map(with_parent));
    rest.retain(|(id, _)| !spared.contains(id));
    let (mut found, mut next) = (vec![process::getpid()], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(rest.extract_if(.., |it| it.1 == parent).map(|it| it.0));
        next += 1;
    }
    found.split_off(1)
}

/// Returns when no descendant is left that this user may kill. One may fork meanwhile.
pub(super) fn kill_descendants(spared: &[Pid]) {
    let kill = |id: &Pid| process::kill_process(*id, Signal::KILL).is_ok();
    while descendants(spared).into_iter().filter(kill).count() > 0 {
        thread::sleep(Duration::from_millis(5));
        while let Ok(Some(_)) = reap(None) {}
    }
}
