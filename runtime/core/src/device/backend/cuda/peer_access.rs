//! Access from one card's context to another's memory.
//!
//! The whole process shares it, and the driver does not count its users. A kernel that loses it
//! ends its context, and all of the user's work there.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::sys::{CUdevice, CUresult};
use parking_lot::Mutex;

use super::api;
use super::context::Context;
use crate::{Error, Result};

/// For each way that allfold has opened, how many claims it has. One that passes its probe is
/// never given back.
static CLAIMS: Mutex<BTreeMap<[CUdevice; 2], usize>> = Mutex::new(BTreeMap::new());

/// Opens the memory of `peer`, another card's, to `context`.
pub(super) fn claim(context: &Arc<Context>, peer: &Context) -> Result<()> {
    let (_current, mut can) = (context.enter()?, 0);
    // SAFETY: the driver gave us both devices.
    unsafe { api::cuDeviceCanAccessPeer(&mut can, context.device, peer.device) }.ok()?;
    if can == 0 {
        return Err(Error::device("the driver offers none"));
    }
    let (mut claims, way) = (CLAIMS.lock(), [context.device, peer.device]);
    // SAFETY: the peer's context is retained.
    let status = unsafe { api::cuCtxEnablePeerAccess(peer.raw.0, 0) };
    if status.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
        // With no entry it is the user's, and stays open.
        claims.entry(way).and_modify(|count| *count += 1);
    } else {
        status.ok()?;
        // Any earlier claims ended with one of the contexts.
        claims.insert(way, 1);
    }
    Ok(())
}

/// Gives back a [`claim`] whose work is all done. The last one closes the way.
pub(super) fn give_back(context: &Arc<Context>, peer: &Context) {
    let (mut claims, way) = (CLAIMS.lock(), [context.device, peer.device]);
    match claims.get_mut(&way) {
        Some(1) => {
            claims.remove(&way);
            // SAFETY: the peer's context is retained.
            context.destroy(|| unsafe { api::cuCtxDisablePeerAccess(peer.raw.0) });
        }
        Some(count) => *count -= 1,
        None => {}
    }
}
