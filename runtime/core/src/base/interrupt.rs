//! Lets a program end the waits of one thread, as an interpreter must for Ctrl-C.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

/// How long an interrupt may go unnoticed.
const PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Hook {
    is_interrupted: fn() -> bool,
    /// When to ask next. The first wait sets it, so a call that never waits reads no clock.
    due: Option<Instant>,
    has_fired: bool,
}

thread_local! {
    static HOOK: Cell<Option<Hook>> = const { Cell::new(None) };
}

/// Puts a thread's hook back when it is dropped.
struct Restore(Option<Hook>);

impl Drop for Restore {
    fn drop(&mut self) {
        HOOK.set(self.0);
    }
}

/// Runs `work`, and ends its waits once `is_interrupted` returns `true`. This thread calls that
/// function about ten times a second while it waits. Other threads are not affected.
///
/// An interrupted wait fails with [`Aborted`](ErrorKind::Aborted). If it was for a call, that ends
/// the group, as [`abort`](crate::Group::abort) does. Building, shrinking or closing a group and
/// reading or writing a buffer can be interrupted too.
///
/// ```
/// use std::sync::atomic::{AtomicBool, Ordering};
///
/// // A signal handler would set this.
/// static STOP: AtomicBool = AtomicBool::new(true);
///
/// let group = allfold::Group::builder().devices("cpu,cpu").build()?;
/// let alone = || group.ranks()[0].barrier();
/// let error = allfold::interruptible(|| STOP.load(Ordering::Relaxed), alone).unwrap_err();
/// assert_eq!(error.kind(), allfold::ErrorKind::Aborted);
/// # Ok::<(), allfold::Error>(())
/// ```
pub fn interruptible<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    let _outer = Restore(HOOK.replace(Some(Hook {
        is_interrupted,
        due: None,
        has_fired: false,
    })));
    work()
}

/// When this thread must [`check`] next, if ever.
pub(crate) fn due() -> Option<Instant> {
    let mut hook = HOOK.get()?;
    let due = *hook.due.get_or_insert_with(|| Instant::now() + PERIOD);
    HOOK.set(Some(hook));
    Some(due)
}

/// Whether [`check`] would run the program's code.
pub(crate) fn is_due() -> bool {
    due().is_some_and(|due| due <= Instant::now())
}

/// The end of a sleep that would otherwise last `until` then.
pub(crate) fn limit(until: Instant) -> Instant {
    due().map_or(until, |due| due.min(until))
}

/// Fails if this thread has been interrupted. It may run the program's code, so no lock may be held.
pub(crate) fn check() -> Result<()> {
    if is_due() {
        // The waits of the hook itself are not interrupted.
        let mut own = Restore(HOOK.take());
        let hook = own.0.as_mut().expect("it is due");
        hook.has_fired = hook.has_fired || (hook.is_interrupted)();
        hook.due = Some(Instant::now() + PERIOD);
    }
    match HOOK.get().is_some_and(|hook| hook.has_fired) {
        true => Err(Error::new(ErrorKind::Aborted, "a wait was interrupted")),
        false => Ok(()),
    }
}

/// Cuts a wait into slices with a [`check`] between them. `has_come` sleeps until the time that it
/// is given, or else returns `true`.
pub(crate) fn wait_until(
    until: Instant,
    mut has_come: impl FnMut(Instant) -> Result<bool>,
) -> Result<bool> {
    loop {
        let end = limit(until);
        if has_come(end)? {
            return Ok(true);
        }
        if end == until {
            return Ok(false);
        }
        check()?;
    }
}
