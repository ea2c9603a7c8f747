//! Tests on the rig's discrete cards. Each has a machine of its own, so its faults, counts and
//! violations are no other test's.
#![expect(unsafe_code, reason = "calls the rig's C functions")]

use std::ffi::{CString, c_char, c_void};
use std::sync::LazyLock;

use allfold::wgpu30::{BuilderExt, wgpu};
use allfold::{Builder, Group, Result};
use libloading::Library;

use super::drivers::{Driver, TIMEOUT, instance, on_cards};
use super::{layer, skip};

/// The same copy that the Vulkan loader opens.
static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    let path = std::env::var_os("ALLFOLD_RIG_LIBRARY")?;
    // SAFETY: the rig runs nothing when it is loaded.
    Some(unsafe { Library::new(path) }.unwrap())
});

/// Calls one of the functions of `tests/rig/src/control.rs`.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let library = LIBRARY.as_ref().unwrap();
        // SAFETY: each use has the function's signature, a machine that is open, and live strings.
        unsafe {
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            library.get::<Function>(stringify!($name).as_bytes()).unwrap()($($argument),*)
        }
    }};
}

pub(crate) struct Rig {
    /// The address of the rig's own object, which any thread may use.
    machine: usize,
    pub(crate) cards: usize,
    pub(crate) instance: wgpu::Instance,
}

impl Rig {
    fn open(description: &str) -> Self {
        let text = CString::new(description).unwrap();
        let machine = call!(allfold_rig_open(text.as_ptr() => *const c_char) -> usize);
        assert_ne!(machine, 0, "the rig refuses the machine {description:?}");
        Self {
            machine,
            cards: description.split(',').count(),
            instance: instance(wgpu::Backends::VULKAN),
        }
    }

    /// Changes settings from now on, such as `delay-us=100` or, for one card, `1.lose-at-batch=3`.
    pub(crate) fn set(&self, settings: &str) {
        let text = CString::new(settings).unwrap();
        let is_set =
            call!(allfold_rig_set(self.machine => usize, text.as_ptr() => *const c_char) -> bool);
        assert!(is_set, "the rig refuses the settings {settings:?}");
    }

    pub(crate) fn count(&self, card: usize, name: &str) -> u64 {
        let text = CString::new(name).unwrap();
        let count = call!(allfold_rig_count(self.machine => usize, card => usize, text.as_ptr() => *const c_char) -> i64);
        u64::try_from(count).unwrap_or_else(|_| panic!("card {card} has no count {name:?}"))
    }

    /// The violations so far, which then fail no test.
    pub(crate) fn take_violations(&self) -> Vec<String> {
        type Take = unsafe extern "C" fn(*mut c_void, *const u8, usize);
        unsafe extern "C" fn take(list: *mut c_void, text: *const u8, bytes: usize) {
            // SAFETY: these are the list below and one of the rig's strings.
            let (list, text) = unsafe {
                (
                    &mut *list.cast::<Vec<String>>(),
                    std::slice::from_raw_parts(text, bytes),
                )
            };
            list.push(String::from_utf8_lossy(text).into_owned());
        }
        let mut list = Vec::<String>::new();
        let context = (&raw mut list).cast();
        call!(allfold_rig_take_violations(self.machine => usize, take => Take, context => *mut c_void) -> ());
        list
    }

    /// What is still alive on the cards.
    pub(crate) fn leaks(&self) -> Vec<String> {
        let names = ["live devices", "live memory", "live objects"];
        let counts =
            (0..self.cards).flat_map(|card| names.map(|name| (card, name, self.count(card, name))));
        let live = counts.filter(|&(.., count)| count > 0);
        live.map(|(card, name, count)| format!("{count} {name} on card {card}"))
            .collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        call!(allfold_rig_close(self.machine => usize) -> ());
    }
}

/// Runs `test` on a new `machine`, with a builder that chooses its own devices. A validation
/// message, a violation or a leak fails it.
pub(crate) fn on_rig(machine: &str, test: impl FnOnce(&Rig, Builder) -> Result<()>) {
    if LIBRARY.is_none() {
        return skip("the rig, from tests/rig/run");
    }
    layer::forbid_messages(|| {
        let rig = Rig::open(machine);
        let builder =
            allfold::internal::unmeasured(Group::builder().instance(rig.instance.clone()));
        if let Err(error) = test(&rig, builder.timeout(TIMEOUT)) {
            panic!("on {machine:?}: {error:?}");
        }
        let violations = rig.take_violations();
        assert!(
            violations.is_empty(),
            "the rig found {} violations on {machine:?}, which begin:\n{}",
            violations.len(),
            violations[..violations.len().min(3)].join("\n")
        );
        assert_eq!(rig.leaks(), [""; 0], "on {machine:?}");
    });
}

/// [`on`](super::on), with the machine's cards in turn wherever the test asks for lavapipe.
pub(super) fn in_place_of(
    drivers: &[Driver],
    machine: &str,
    test: impl FnOnce(Builder) -> Result<()>,
) {
    let is_other = |driver: &&Driver| !matches!(driver, Driver::Lavapipe | Driver::Cpu);
    if let Some(driver) = drivers.iter().find(is_other) {
        return println!("{driver:?} is hidden by the rig, and tested without it");
    }
    on_rig(machine, |rig, builder| {
        let cards = Vec::from_iter((0..rig.cards).map(|card| format!("rig card {card}")));
        test(on_cards(builder, drivers, &cards))
    });
}
