//! What the `allfold` command needs to time plans, describe cards and join its processes. It is no
//! part of the API: it names the planner's types, and changes with them.

use allfold_plan::{Machine, Preferences, UserBuffer};

use crate::{Algorithm, Buffer, Builder, Element, Engine, Group};

/// A group with one CPU rank for each process of the job and no trace, if there are several.
pub fn processes(timeout: std::time::Duration) -> crate::Result<Option<Group>> {
    Group::builder().timeout(timeout).build_bare()
}

/// `builder`, with plans for typical hardware in place of measured ones, so that every run of a test
/// has the same.
pub fn unmeasured(mut builder: Builder) -> Builder {
    builder.measures = false;
    builder
}

/// The group as the planner sees it.
pub fn machine(group: &Group) -> Machine {
    group.ranks()[0].handle.runtime.topology.machine.clone()
}

/// A buffer as the planner sees it.
pub fn user_buffer<T: Element>(buffer: &Buffer<T>) -> UserBuffer {
    UserBuffer {
        rank: buffer.view.storage.member.rank,
        host: buffer.view.host_data().is_some(),
        bind: buffer.view.can_bind(),
        concurrent: buffer.view.is_concurrent(),
    }
}

/// The planner's form of two options.
pub fn preferences(engine: Engine, algorithm: Algorithm) -> Preferences {
    Preferences {
        algorithm: algorithm.planned(),
        engine: engine.planned(),
        chunk_bytes: None,
    }
}

/// The options that force what `choice` chose.
pub fn options(choice: allfold_plan::Choice) -> (Engine, Algorithm) {
    let engine = match choice.engine {
        allfold_plan::Engine::Device => Engine::Device,
        allfold_plan::Engine::Host => Engine::Host,
    };
    (engine, Algorithm::from_plan(choice.algorithm))
}

/// Plans the later calls of a group in one process with `preferences`, in place of its builder's.
pub fn prefer(group: &Group, preferences: Preferences) {
    group.ranks()[0].handle.runtime.executor.prefer(preferences);
}

/// Each Vulkan device group, as indices into [`devices`](crate::devices()).
#[cfg(feature = "wgpu-30")]
pub fn device_groups() -> Vec<Vec<usize>> {
    let _listing = crate::api::builder::LISTING.lock();
    crate::device::backend::wgpu30::adapters::Source::default().device_groups()
}
