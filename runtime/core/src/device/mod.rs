//! GPUs: what there is, how each API drives one, how two of them share memory, and how fast they are.

#[cfg_attr(
    not(feature = "wgpu-30"),
    expect(dead_code, reason = "only the wgpu backend uses all of it")
)]
pub(crate) mod backend;
pub(crate) mod info;
pub(crate) mod links;
pub(crate) mod rates;
