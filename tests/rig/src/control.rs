//! The functions that tests call, after opening this library themselves.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use crate::machine::Machine;

thread_local! {
    static NEXT: RefCell<Option<Arc<Machine>>> = const { RefCell::new(None) };
}

/// The machine for an instance that this thread is creating.
pub(crate) fn next_machine() -> Result<Arc<Machine>, String> {
    if let Some(machine) = NEXT.take() {
        return Ok(machine);
    }
    let description = std::env::var("ALLFOLD_RIG").map_err(|e| format!("ALLFOLD_RIG: {e}"))?;
    Machine::new(&description, false).map(Arc::new)
}

pub(crate) fn complain(why: String) {
    eprintln!("allfold rig: {why}");
}

/// Makes the machine that this thread's next instance sees. Null if the description is wrong.
#[unsafe(no_mangle)]
unsafe extern "C" fn allfold_rig_open(description: *const c_char) -> *const Machine {
    let machine = Machine::new(&CStr::from_ptr(description).to_string_lossy(), true);
    let Ok(machine) = machine.map(Arc::new).map_err(complain) else {
        return std::ptr::null();
    };
    NEXT.set(Some(machine.clone()));
    Arc::into_raw(machine)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn allfold_rig_close(machine: *const Machine) {
    drop(Arc::from_raw(machine));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn allfold_rig_set(machine: &Machine, settings: *const c_char) -> bool {
    let settings = CStr::from_ptr(settings).to_string_lossy();
    machine.set(&settings).map_err(complain).is_ok()
}

/// Negative if there is no such card or count.
#[unsafe(no_mangle)]
unsafe extern "C" fn allfold_rig_count(machine: &Machine, card: usize, name: *const c_char) -> i64 {
    let name = CStr::from_ptr(name).to_string_lossy();
    (machine.cards.get(card).and_then(|card| card.count(&name))).unwrap_or(-1)
}

/// Gives `take` the text of each violation so far, and forgets them.
#[unsafe(no_mangle)]
unsafe extern "C" fn allfold_rig_take_violations(
    machine: &Machine,
    take: unsafe extern "C" fn(context: *mut c_void, text: *const u8, bytes: usize),
    context: *mut c_void,
) {
    let violations = machine.violations.iter();
    for text in violations.flat_map(|list| std::mem::take(&mut *list.lock())) {
        take(context, text.as_ptr(), text.len());
    }
}
