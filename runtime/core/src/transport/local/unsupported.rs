//! In place of `system` where processes can't share a machine's memory. Each then counts as a
//! machine of its own, and no handle is ever made.

use std::io;
use std::time::{Duration, Instant};

use super::ExportShape;
use crate::device::backend::{Export, Pages, TimelineExport};

pub(super) enum Handle {}

fn unsupported<T>() -> io::Result<T> {
    let why = "processes meet without MPI only on Linux";
    Err(io::Error::new(io::ErrorKind::Unsupported, why))
}

macro_rules! refused {
    ($(fn $name:ident($($kind:ty),*) -> $value:ty;)*) => {$(
        pub(super) fn $name($(_: $kind),*) -> io::Result<$value> {
            unsupported()
        }
    )*};
}

macro_rules! with_a_handle {
    ($(fn $name:ident($($kind:ty),*) -> $value:ty;)*) => {$(
        pub(super) fn $name(handle: &Handle, $(_: $kind),*) -> $value {
            match *handle {}
        }
    )*};
}

refused! {
    fn memory() -> Handle;
    fn map_over(&mut Pages, &Handle, u64) -> ();
    fn life() -> Handle;
    fn bell() -> [Handle; 2];
    fn hold(&str) -> Handle;
    fn listen(&str) -> Handle;
    fn connect(&str) -> Option<Handle>;
}

with_a_handle! {
    fn lasting_len() -> io::Result<u64>;
    fn free(u64, u64) -> ();
    fn duplicate() -> io::Result<Handle>;
    fn ring() -> ();
    fn pass([u64; 2], &Handle) -> io::Result<bool>;
    fn answer() -> Option<Option<([u64; 2], Handle)>>;
    fn sleep(&[&Handle], Option<Duration>) -> Vec<usize>;
    fn is_ready(Instant) -> bool;
    fn stop_listening(&str) -> ();
    fn accept() -> io::Result<Handle>;
    fn user_of_peer() -> io::Result<u32>;
    fn send(&[u8], &[&Handle]) -> io::Result<()>;
    fn receive(&mut [u8]) -> io::Result<(usize, Vec<Handle>)>;
}

pub(in crate::transport) fn machine_id() -> Option<String> {
    None
}

pub(in crate::transport) fn forks() -> u32 {
    0
}

pub(super) fn page_bytes() -> u64 {
    Pages::ALIGNMENT
}

#[expect(unsafe_code, reason = "stands in for an unsafe function")]
pub(super) unsafe fn make_private(_: *mut u8, _: usize) -> bool {
    false
}

pub(super) fn user() -> u32 {
    0
}

pub(super) fn cores() -> Vec<u16> {
    Vec::new()
}

pub(super) fn is_shortage(_: &io::Error) -> bool {
    false
}

pub(super) fn handle_of(_: &Export) -> &Handle {
    unreachable!("there are no neighbours")
}

pub(super) fn shape_of(_: &Export) -> ExportShape {
    unreachable!("there are no neighbours")
}

pub(super) fn export_of(handle: Handle, _: ExportShape) -> Export {
    match handle {}
}

pub(super) fn handles_of(_: &TimelineExport) -> &[Handle; 2] {
    unreachable!("there are no neighbours")
}

pub(super) fn timelines_of([handle, _]: [Handle; 2]) -> TimelineExport {
    match handle {}
}
