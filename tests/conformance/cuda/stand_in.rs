//! Runs a test on the stand-in, and calls the functions of `tests/cuda-rig/src/control.rs`.

use std::ffi::{CString, c_char, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use allfold::cuda::{BufferExt, RankExt};
use allfold::{Buffer, Builder, Engine, Link, Rank, Result};
use cudarc::driver::sys::{self, CUresult};

use crate::harness::child::{forbid_panics, in_children_of};
use crate::harness::cuda::{Card, check};
use crate::harness::{skip, under_validation};

/// Every way in which data passes between two cards with peer access.
pub(super) const PATHS: [(Link, Engine); 6] = [
    (Link::Peer, Engine::Device),
    (Link::Peer, Engine::Host),
    (Link::HostImport, Engine::Device),
    (Link::HostImport, Engine::Host),
    (Link::Staged, Engine::Device),
    (Link::Staged, Engine::Host),
];

/// Large enough for the copy streams.
pub(super) const LARGE: usize = 100_003;

macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: each use has the function's signature, live handles and live strings.
        unsafe {
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            sys::culib().get::<Function>(stringify!($name).as_bytes()).unwrap()($($argument),*)
        }
    };
}

/// Runs `test` on each of `machines`, with its number and a builder that has a rank on each card.
/// It must be a closure written in the `#[test]` function. A panic that is caught fails it, and so
/// do a leak and a synchronisation of the device.
pub(super) fn on_stand_in(machines: &[&str], test: impl Fn(usize, Builder) -> Result<()>) {
    if std::env::var_os("ALLFOLD_CUDA_RIG_LIBRARY").is_none() {
        return skip("the stand-in, from tests/cuda-rig/run");
    }
    let environment = |variant: usize| vec![("ALLFOLD_CUDA_RIG", machines[variant])];
    in_children_of(&test, machines.len(), environment, |variant| {
        on_own_stand_in(|builder| test(variant, builder));
    });
}

/// The same in this process, which must run no other test, on the machine that it was given.
pub(super) fn on_own_stand_in(test: impl FnOnce(Builder) -> Result<()>) {
    let Ok(machine) = std::env::var("ALLFOLD_CUDA_RIG") else {
        return skip("the stand-in, from tests/cuda-rig/run");
    };
    let cards: usize = machine[..1].parse().unwrap();
    let list: Vec<_> = (0..cards.max(1)).map(|n| format!("cuda:{n}")).collect();
    forbid_panics(|| under_validation(|builder| test(builder.devices(list.join(",")))));
    let live = ["live contexts", "live memory", "live objects"];
    let names = live.into_iter().chain(["device syncs", "blocking streams"]);
    for name in names.filter(|name| !EXCUSED.get().is_some_and(|it| name.starts_with(it))) {
        let counts: Vec<_> = (0..cards).map(|card| count(card, name)).collect();
        assert_eq!(counts, vec![0; cards], "{name} on {machine:?}");
    }
}

static EXCUSED: OnceLock<&str> = OnceLock::new();

/// Lets this test end with counts above 0 if their names begin with `prefix`.
pub(super) fn excuse(prefix: &'static str) {
    EXCUSED.set(prefix).unwrap();
}

pub(super) fn set(settings: &str) {
    let text = CString::new(settings).unwrap();
    let is_set = call!(allfold_cuda_rig_set(text.as_ptr() => *const c_char) -> bool);
    assert!(is_set, "the stand-in refuses the settings {settings:?}");
}

pub(super) fn count(card: usize, name: &str) -> u64 {
    let text = CString::new(name).unwrap();
    let count = call!(allfold_cuda_rig_count(card => usize, text.as_ptr() => *const c_char) -> i64);
    u64::try_from(count).unwrap_or_else(|_| panic!("card {card} has no count {name:?}"))
}

/// Runs `launch` with the rank's stream, as a user would.
fn launch(rank: &Rank, launch: impl FnOnce(*mut c_void) -> CUresult) -> Result<()> {
    let stream = rank.stream()?;
    check(Card::new(rank.ordinal()?).with(|| launch(stream)));
    Ok(())
}

/// A kernel of the user's that only takes time.
pub(super) fn delay(rank: &Rank, micros: u64) -> Result<()> {
    launch(
        rank,
        |stream| call!(allfold_cuda_rig_delay(stream => *mut c_void, micros => u64) -> CUresult),
    )
}

/// A kernel of the user's that adds to each element.
pub(super) fn add(rank: &Rank, x: &Buffer<u32>, addend: u32) -> Result<()> {
    let (address, len) = (x.device_ptr()?, x.len() as u64);
    launch(
        rank,
        |stream| call!(allfold_cuda_rig_add(stream => *mut c_void, address => u64, len => u64, addend => u32) -> CUresult),
    )
}

/// A kernel of the user's that runs until this is dropped.
pub(super) struct Stall(u64);

impl Stall {
    pub(super) fn new(rank: &Rank) -> Result<Self> {
        static GATES: AtomicU64 = AtomicU64::new(0);
        let gate = GATES.fetch_add(1, Ordering::Relaxed);
        launch(
            rank,
            |stream| call!(allfold_cuda_rig_stall(stream => *mut c_void, gate => u64) -> CUresult),
        )?;
        Ok(Self(gate))
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        let gate = self.0;
        call!(allfold_cuda_rig_release(gate => u64) -> ());
    }
}
