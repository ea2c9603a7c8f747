//! Vulkan's calling conventions: counted arrays, structure chains and dispatchable handles.

use std::ffi::c_void;

use ash::vk::{self, Handle, TaggedStructure};

/// An array that may be null when it is empty.
pub(crate) unsafe fn array<'a, T>(first: *const T, count: u32) -> &'a [T] {
    match count {
        0 => &[],
        _ => std::slice::from_raw_parts(first, count as usize),
    }
}

/// Every `T` in a chain. Only those of an output chain may be written to.
pub(crate) unsafe fn chained<T: TaggedStructure>(
    chain: *const c_void,
) -> impl Iterator<Item = *mut T> {
    let link = |at: *mut vk::BaseOutStructure<'static>| (!at.is_null()).then_some(at);
    std::iter::successors(link(chain.cast_mut().cast()), move |&at| link((*at).p_next))
        .filter(|&at| (*at).s_type == T::STRUCTURE_TYPE)
        .map(|at| at.cast())
}

pub(crate) unsafe fn find<'a, T: TaggedStructure>(chain: *const c_void) -> Option<&'a T> {
    chained::<T>(chain).next().map(|found| &*found)
}

pub(crate) unsafe fn find_mut<'a, T: TaggedStructure>(chain: *mut c_void) -> Option<&'a mut T> {
    chained::<T>(chain).next().map(|found| &mut *found)
}

/// Answers a call that asks either for the number of `items` or for as many as fit.
pub(crate) unsafe fn enumerate<T: Copy, Out>(
    items: &[T],
    count: *mut u32,
    out: *mut Out,
    put: impl Fn(&mut Out, T),
) -> vk::Result {
    if out.is_null() {
        *count = items.len() as u32;
        return vk::Result::SUCCESS;
    }
    *count = (*count).min(items.len() as u32);
    for (index, &item) in items[..*count as usize].iter().enumerate() {
        put(&mut *out.add(index), item);
    }
    match *count as usize == items.len() {
        true => vk::Result::SUCCESS,
        false => vk::Result::INCOMPLETE,
    }
}

/// The loader's table, which is the first word of a dispatchable object. An instance shares it
/// with its physical devices, and a device with its queues and command buffers.
pub(crate) unsafe fn dispatch_key(handle: impl Handle) -> usize {
    *(handle.as_raw() as *const usize)
}

pub(crate) fn status(work: impl FnOnce() -> Result<(), vk::Result>) -> vk::Result {
    work().err().unwrap_or(vk::Result::SUCCESS)
}

/// Defines `hook`, which finds a module's functions by the name of their command. The compiler
/// checks each against the command's signature.
macro_rules! hooks {
    ($($command:ident => $function:expr,)*) => {
        pub(crate) unsafe fn hook(name: &str) -> ash::vk::PFN_vkVoidFunction {
            $(if stringify!($command).strip_prefix("PFN_") == Some(name) {
                return std::mem::transmute::<ash::vk::$command, ash::vk::PFN_vkVoidFunction>($function);
            })*
            None
        }
    };
}

pub(crate) use hooks;
