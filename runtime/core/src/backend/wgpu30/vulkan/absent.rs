//! The Vulkan module on systems where wgpu has no Vulkan backend. Its types have no values.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::Instant;

use super::memory::Buffers;
use crate::Result;
use crate::backend::{Block, Export, Pages, Role};

pub(crate) const EXTENSIONS: &[&CStr] = &[];

pub(super) enum Vulkan {}
pub(super) enum Timeline {}
pub(super) enum Exportable {}

macro_rules! unreachable_methods {
    ($type:ty { $(fn $name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        impl $type {$(
            pub(super) fn $name(&self, $(_: $argument),*) -> $result {
                match *self {}
            }
        )*}
    };
}

unreachable_methods!(Vulkan {
    fn host_import() -> Result<(), String>;
    fn export_domain() -> Result<[[u8; 16]; 2], String>;
    fn timeline() -> Result<Option<Timeline>>;
    fn ownership_transfers(&[&Buffers]) -> Result<[wgpu::CommandBuffer; 2]>;
    fn import_pages(&Arc<Pages>, u64, u64, Role) -> Result<wgpu::Buffer>;
    fn allocate_exportable(u64) -> Result<Block>;
    fn timestamp_bits(f32) -> u32;
    fn device_time(f32) -> Option<Result<u64>>;
    fn export(&Buffers) -> Result<Export>;
    fn import(Export) -> Result<Block>;
});

unreachable_methods!(Timeline {
    fn stage_signal(&wgpu::Queue, u64) -> ();
    fn unstage_signal(&wgpu::Queue) -> bool;
    fn value() -> Result<u64>;
    fn wait_until(u64, Instant) -> Result<bool>;
});

impl Vulkan {
    pub(super) fn new(_: &wgpu::Device) -> Option<Self> {
        None
    }
}

pub(super) fn open(
    _: &wgpu::Adapter,
    _: &wgpu::DeviceDescriptor<'_>,
) -> Option<Result<(wgpu::Device, wgpu::Queue)>> {
    None
}

pub(super) fn may_belong_to(_: &wgpu::Device, _: &wgpu::Instance) -> bool {
    true
}

pub(super) fn may_serve(_: &wgpu::Queue, _: &wgpu::Device) -> bool {
    true
}
