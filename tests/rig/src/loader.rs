//! The layer's side of the loader's interface, version 2, and its instances.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use ash::vk;
use parking_lot::RwLock;

use crate::abi::{chained, dispatch_key, enumerate, hooks, status};
use crate::device::{self, Device};
use crate::machine::{Card, Machine};
use crate::{control, kernels, memory, physical, queries, queue, record, sync};

#[repr(C)]
struct Negotiation {
    s_type: u32,
    next: *mut c_void,
    version: u32,
    get_instance_proc_addr: Option<vk::PFN_vkGetInstanceProcAddr>,
    get_device_proc_addr: Option<vk::PFN_vkGetDeviceProcAddr>,
    get_physical_device_proc_addr: vk::PFN_vkVoidFunction,
}

/// How a layer reaches the one below it.
#[repr(C)]
pub(crate) struct Link {
    next: *const Link,
    pub(crate) get_instance_proc_addr: vk::PFN_vkGetInstanceProcAddr,
    /// In an instance's chain this word is another function, which the rig does not use.
    pub(crate) get_device_proc_addr: Option<vk::PFN_vkGetDeviceProcAddr>,
}

/// What the loader adds to the chain of a create-info. `TYPE` tells instances from devices.
#[repr(C)]
struct LoaderInfo<const TYPE: i32> {
    s_type: vk::StructureType,
    next: *const c_void,
    function: u32,
    link: *const Link,
}

// SAFETY: it begins with a structure type and a chain.
unsafe impl<const TYPE: i32> vk::TaggedStructure for LoaderInfo<TYPE> {
    const STRUCTURE_TYPE: vk::StructureType = vk::StructureType::from_raw(TYPE);
}

const INSTANCE_INFO: i32 = vk::StructureType::LOADER_INSTANCE_CREATE_INFO.as_raw();
pub(crate) const DEVICE_INFO: i32 = vk::StructureType::LOADER_DEVICE_CREATE_INFO.as_raw();

/// Takes this layer's link off the list, as each layer must before it calls down.
pub(crate) unsafe fn take_link<'a, const TYPE: i32>(chain: *const c_void) -> &'a Link {
    const LINK_INFO: u32 = 0;
    let info = chained::<LoaderInfo<TYPE>>(chain).find(|&info| (*info).function == LINK_INFO);
    let info = info.expect("the loader links every layer");
    let link = &*(*info).link;
    (*info).link = link.next;
    link
}

pub(crate) struct Instance {
    pub(crate) below: ash::Instance,
    get_proc_addr: vk::PFN_vkGetInstanceProcAddr,
    pub(crate) machine: Arc<Machine>,
    /// The lavapipe behind each card.
    physical: Vec<vk::PhysicalDevice>,
}

static INSTANCES: RwLock<BTreeMap<usize, Arc<Instance>>> = RwLock::new(BTreeMap::new());

impl Instance {
    pub(crate) unsafe fn of(handle: impl vk::Handle) -> Arc<Self> {
        INSTANCES.read()[&dispatch_key(handle)].clone()
    }

    pub(crate) fn card(&self, physical: vk::PhysicalDevice) -> &Arc<Card> {
        let index = self.physical.iter().position(|&known| known == physical);
        &self.machine.cards[index.expect("a device from vkEnumeratePhysicalDevices")]
    }
}

#[unsafe(export_name = "vkNegotiateLoaderLayerInterfaceVersion")]
extern "system" fn negotiate(negotiation: &mut Negotiation) -> vk::Result {
    if negotiation.version < 2 {
        return vk::Result::ERROR_INITIALIZATION_FAILED;
    }
    negotiation.version = 2;
    negotiation.get_instance_proc_addr = Some(get_instance_proc_addr);
    negotiation.get_device_proc_addr = Some(get_device_proc_addr);
    negotiation.get_physical_device_proc_addr = None;
    vk::Result::SUCCESS
}

hooks! {
    PFN_vkGetInstanceProcAddr => get_instance_proc_addr,
    PFN_vkGetDeviceProcAddr => get_device_proc_addr,
    PFN_vkCreateInstance => create_instance,
    PFN_vkDestroyInstance => destroy_instance,
    PFN_vkEnumeratePhysicalDevices => enumerate_physical_devices,
}

/// The rig's function for a command, under any of the command's names.
unsafe fn any_hook(name: &str) -> vk::PFN_vkVoidFunction {
    let modules = [
        hook,
        physical::hook,
        device::hook,
        memory::hook,
        sync::hook,
        queue::hook,
        record::hook,
        kernels::hook,
        queries::hook,
    ];
    let core = name.trim_end_matches("KHR").trim_end_matches("EXT");
    let names = [name, core, &format!("{core}KHR")];
    modules
        .iter()
        .find_map(|hook| names.iter().find_map(|name| hook(name)))
}

unsafe extern "system" fn get_instance_proc_addr(
    instance: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    any_hook(&CStr::from_ptr(name).to_string_lossy()).or_else(|| {
        let known = (instance != vk::Instance::null()).then(|| Instance::of(instance))?;
        (known.get_proc_addr)(instance, name)
    })
}

unsafe extern "system" fn get_device_proc_addr(
    device: vk::Device,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    let text = CStr::from_ptr(name).to_string_lossy();
    any_hook(&text).or_else(|| {
        let below = (Device::of(device).get_proc_addr)(device, name)?;
        // lavapipe never sees the program's queues or commands, so these can't be passed on.
        Some(
            match text.starts_with("vkCmd") || text.starts_with("vkQueue") {
                true => device::stand_in(&text),
                false => below,
            },
        )
    })
}

unsafe extern "system" fn create_instance(
    info: *const vk::InstanceCreateInfo<'_>,
    allocator: *const vk::AllocationCallbacks<'_>,
    out: *mut vk::Instance,
) -> vk::Result {
    let refuse = |why| {
        control::complain(why);
        vk::Result::ERROR_INITIALIZATION_FAILED
    };
    status(|| {
        let machine = control::next_machine().map_err(refuse)?;
        let get_proc_addr = take_link::<INSTANCE_INFO>((*info).p_next).get_instance_proc_addr;
        let create = get_proc_addr(vk::Instance::null(), c"vkCreateInstance".as_ptr());
        let create: Option<vk::PFN_vkCreateInstance> = std::mem::transmute(create);
        create.expect("the loader's own function")(info, allocator, out).result()?;
        let functions = ash::StaticFn {
            get_instance_proc_addr: get_proc_addr,
        };
        let below = ash::Instance::load(&functions, *out);
        let mut physical = below.enumerate_physical_devices().unwrap_or_default();
        let (wanted, found) = (machine.cards.len(), physical.len());
        if found < wanted {
            below.destroy_instance(allocator.as_ref());
            return Err(refuse(format!(
                "{wanted} cards need a lavapipe each, and there are {found}"
            )));
        }
        physical.truncate(wanted);
        let instance = Instance {
            below,
            get_proc_addr,
            machine,
            physical,
        };
        INSTANCES
            .write()
            .insert(dispatch_key(*out), Arc::new(instance));
        Ok(())
    })
}

unsafe extern "system" fn destroy_instance(
    instance: vk::Instance,
    allocator: *const vk::AllocationCallbacks<'_>,
) {
    let known = INSTANCES.write().remove(&dispatch_key(instance));
    if let Some(known) = known {
        known.below.destroy_instance(allocator.as_ref());
    }
}

unsafe extern "system" fn enumerate_physical_devices(
    instance: vk::Instance,
    count: *mut u32,
    out: *mut vk::PhysicalDevice,
) -> vk::Result {
    enumerate(&Instance::of(instance).physical, count, out, |out, item| {
        *out = item
    })
}
