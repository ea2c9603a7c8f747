//! All that is particular to Linux in sharing a machine: memfd, pidfd and Unix sockets.
#![expect(unsafe_code, reason = "maps memory, and asks for the cores")]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{self, PidfdFlags, Resource};

use super::ExportShape;
use crate::device::backend::{Export, Pages, TimelineExport};

pub(super) type Handle = OwnedFd;

/// The most handles in one message.
const MAX_HANDLES: usize = 3;

/// Equal for the processes that can meet here: they have one kernel, network namespace and user.
pub(in crate::transport) fn machine_id() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let network = std::fs::metadata("/proc/self/ns/net").ok()?.ino();
    // Virtual machines that are restored from one snapshot have one boot id.
    let host = rustix::system::uname();
    Some(format!(
        "{:?} {} {network} {}",
        host.nodename(),
        boot.trim(),
        user()
    ))
}

pub(super) fn user() -> u32 {
    process::geteuid().as_raw()
}

/// The cores that this process may run on.
pub(super) fn cores() -> Vec<u16> {
    // SAFETY: a set is plain bits, the call writes no more than its size, and each index is in it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..libc::CPU_SETSIZE as u16)
            .filter(|&core| libc::CPU_ISSET(core.into(), &set))
            .collect()
    }
}

pub(super) fn is_shortage(error: &io::Error) -> bool {
    use Errno as E;
    matches!(
        E::from_io_error(error),
        Some(E::NOMEM | E::MFILE | E::NFILE | E::NOBUFS)
    )
}

/// A file of zeros, as long as one can be. It can't be cut short, which would make a mapping fault.
pub(super) fn memory() -> io::Result<Handle> {
    let memory = fs::memfd_create("allfold", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    // Going beyond the limit would raise a signal.
    let limit = process::getrlimit(Resource::Fsize).current;
    fs::ftruncate(&memory, limit.unwrap_or(u64::MAX).min(1 << 62))?;
    fs::fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(memory)
}

/// The length that `memory` is sure to keep.
pub(super) fn lasting_len(memory: &Handle) -> io::Result<u64> {
    let is_sealed = fs::fcntl_get_seals(memory)?.contains(SealFlags::SHRINK);
    Ok(if is_sealed {
        fs::fstat(memory)?.st_size as u64
    } else {
        0
    })
}

/// Puts `memory` from `offset` on in the place of `pages`. After an error they must be dropped.
pub(super) fn map_over(pages: &mut Pages, memory: &Handle, offset: u64) -> io::Result<()> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let (start, len, flags) = (
        pages.data().cast(),
        pages.bytes() as usize,
        libc::MAP_SHARED | libc::MAP_FIXED,
    );
    let offset = offset.try_into().map_err(|_| Errno::OVERFLOW)?;
    // SAFETY: the range is the pages' own, nothing else refers to them, and they unmap it.
    match unsafe { libc::mmap(start, len, access, flags, memory.as_raw_fd(), offset) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

pub(super) fn page_bytes() -> u64 {
    // SAFETY: it only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Puts a private copy in the place of pages, and says whether there was memory for that.
///
/// # Safety
/// They are whole pages of a mapping, and nothing in this process uses them meanwhile.
pub(super) unsafe fn make_private(start: *mut u8, len: usize) -> bool {
    let Ok(mut copy) = memmap2::MmapMut::map_anon(len) else {
        return false;
    };
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: both ranges are that long. The move leaves nothing for `copy` to unmap.
    unsafe {
        copy.as_mut_ptr().copy_from_nonoverlapping(start, len);
        let is_moved =
            libc::mremap(copy.as_mut_ptr().cast(), len, len, flags, start) != libc::MAP_FAILED;
        if is_moved {
            std::mem::forget(copy);
        }
        is_moved
    }
}

/// Gives pages back, even if another process has them mapped.
pub(super) fn free(memory: &Handle, offset: u64, bytes: u64) {
    let _ = fs::fallocate(
        memory,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        offset,
        bytes,
    );
}

/// What becomes ready when this process ends.
pub(super) fn life() -> io::Result<Handle> {
    static SOCKETS: std::sync::OnceLock<rustix::io::Result<(Handle, Handle)>> =
        std::sync::OnceLock::new();
    match process::pidfd_open(process::getpid(), PidfdFlags::empty()) {
        // Kernels before 5.3 and some sandboxes have no pidfd. A socket closes too, but only once
        // the children that were forked have ended as well.
        Err(Errno::NOSYS | Errno::PERM) => {
            let sockets = SOCKETS.get_or_init(|| pair(SocketType::STREAM));
            sockets.as_ref().map_err(|&error| error)?.0.try_clone()
        }
        opened => Ok(opened?),
    }
}

pub(super) fn duplicate(handle: &Handle) -> io::Result<Handle> {
    handle.try_clone()
}

fn pair(kind: SocketType) -> rustix::io::Result<(Handle, Handle)> {
    net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
}

/// The end that any process rings, and the end where that is heard.
pub(super) fn bell() -> io::Result<[Handle; 2]> {
    Ok(pair(SocketType::DGRAM)?.into())
}

/// If this fails, the bell is ringing already or no one is left to hear it.
pub(super) fn ring(bell: &Handle) {
    let _ = send(bell, &[0], &[]);
}

/// Rings with a `handle`, and says whether there was room for that.
pub(super) fn pass(bell: &Handle, label: [u64; 2], handle: &Handle) -> io::Result<bool> {
    match send(bell, bytemuck::bytes_of(&label), &[handle]) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        // Its process has ended, which the next wait for it will find.
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::CONNREFUSED | Errno::NOTCONN)
            ) =>
        {
            Ok(true)
        }
        sent => sent.map(|()| true),
    }
}

/// The next ring, if there is one, with the handle that came with it.
pub(super) fn answer(ear: &Handle) -> Option<Option<([u64; 2], Handle)>> {
    let mut label = [0u64; 2];
    let (_, mut handles) = receive(ear, bytemuck::bytes_of_mut(&mut label)).ok()?;
    Some(handles.pop().map(|handle| (label, handle)))
}

/// Sleeps until `ear` has something to read, a life ends or the `nap` does, and says which lives have.
pub(super) fn sleep(ear: &Handle, lives: &[&Handle], nap: Option<Duration>) -> Vec<usize> {
    let all = lives
        .iter()
        .chain([&ear])
        .map(|handle| PollFd::new(handle, PollFlags::IN));
    let mut all = Vec::from_iter(all);
    // After a signal, the caller looks around and sleeps again.
    let _ = poll(&mut all, nap.and_then(|nap| nap.try_into().ok()).as_ref());
    (0..lives.len())
        .filter(|&life| !all[life].revents().is_empty())
        .collect()
}

/// Whether `socket` has something to read or to accept before `until`.
pub(super) fn is_ready(socket: &Handle, until: Instant) -> bool {
    let left = || {
        until
            .saturating_duration_since(Instant::now())
            .try_into()
            .ok()
    };
    let ready = || poll(&mut [PollFd::new(socket, PollFlags::IN)], left().as_ref());
    rustix::io::retry_on_intr(ready).is_ok_and(|count| count > 0)
}

/// A name that starts with `/` is a path. Any other is abstract, and goes with its socket.
fn address(name: &str) -> io::Result<SocketAddrUnix> {
    Ok(match name.starts_with('/') {
        true => SocketAddrUnix::new(name)?,
        false => SocketAddrUnix::new_abstract_name(name.as_bytes())?,
    })
}

fn socket() -> io::Result<Handle> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags,
        None,
    )?)
}

/// Holds `name` until this is dropped or the process ends.
pub(super) fn hold(name: &str) -> io::Result<Handle> {
    let socket = socket()?;
    net::bind(&socket, &address(name)?)?;
    Ok(socket)
}

pub(super) fn listen(name: &str) -> io::Result<Handle> {
    // A process that was killed while it waited has left its socket's file.
    if name.starts_with('/')
        && std::fs::symlink_metadata(name).is_ok_and(|it| it.file_type().is_socket())
        && net::connect(socket()?, &address(name)?) == Err(Errno::CONNREFUSED)
    {
        std::fs::remove_file(name)?;
    }
    let listener = hold(name)?;
    net::listen(&listener, allfold_plan::MAX_RANKS as i32)?;
    Ok(listener)
}

/// Refuses further connections, also while a child that is being started has a copy of `listener`.
pub(super) fn stop_listening(listener: &Handle, name: &str) {
    let _ = net::shutdown(listener, net::Shutdown::Both);
    if name.starts_with('/') {
        let _ = std::fs::remove_file(name);
    }
}

pub(super) fn accept(listener: &Handle) -> io::Result<Handle> {
    Ok(net::accept_with(listener, SocketFlags::CLOEXEC)?)
}

/// `None` while no one listens.
pub(super) fn connect(name: &str) -> io::Result<Option<Handle>> {
    let socket = socket()?;
    match net::connect(&socket, &address(name)?) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::CONNREFUSED | Errno::NOENT | Errno::AGAIN) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub(super) fn user_of_peer(socket: &Handle) -> io::Result<u32> {
    // rustix's own call takes the peer's id for nonzero, which it is not from another container.
    let (mut peer, mut len) = (
        libc::ucred {
            pid: 0,
            uid: 0,
            gid: 0,
        },
        size_of::<libc::ucred>() as _,
    );
    let (fd, to) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: it writes no more than `len` bytes of plain integers.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut len) } {
        0 => Ok(peer.uid),
        _ => Err(io::Error::last_os_error()),
    }
}

/// One message. It never waits.
pub(super) fn send(socket: &Handle, bytes: &[u8], handles: &[&Handle]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_HANDLES))];
    let (mut extra, handles) = (
        SendAncillaryBuffer::new(&mut space),
        Vec::from_iter(handles.iter().map(|it| it.as_fd())),
    );
    assert!(handles.is_empty() || extra.push(SendAncillaryMessage::ScmRights(&handles)));
    net::sendmsg(
        socket,
        &[IoSlice::new(bytes)],
        &mut extra,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// The length of the next message, which is 0 once the other end has closed, and its handles. It
/// never waits.
pub(super) fn receive(socket: &Handle, bytes: &mut [u8]) -> io::Result<(usize, Vec<Handle>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_HANDLES))];
    let (mut extra, flags) = (
        RecvAncillaryBuffer::new(&mut space),
        RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC,
    );
    let message = net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut extra, flags)?;
    let mut handles = Vec::new();
    for part in extra.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = part {
            handles.extend(rights);
        }
    }
    Ok((message.bytes, handles))
}

pub(super) fn handle_of(export: &Export) -> &Handle {
    &export.fd
}

pub(super) fn shape_of(export: &Export) -> ExportShape {
    ExportShape {
        bytes: export.bytes,
        allocation_bytes: export.allocation_bytes,
        memory_type: export.memory_type,
    }
}

pub(super) fn export_of(fd: Handle, shape: ExportShape) -> Export {
    Export {
        fd,
        bytes: shape.bytes,
        allocation_bytes: shape.allocation_bytes,
        memory_type: shape.memory_type,
    }
}

/// A number that differs in a child of `fork`. Unlike the process's id, it costs no system call.
pub(in crate::transport) fn forks() -> u32 {
    static FORKS: AtomicU32 = AtomicU32::new(0);
    static HOOK: std::sync::Once = std::sync::Once::new();
    extern "C" fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only adds to an atomic, which a child may do.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
    FORKS.load(Ordering::Relaxed)
}

pub(super) fn handles_of(timelines: &TimelineExport) -> &[Handle; 2] {
    &timelines.0
}

pub(super) fn timelines_of(handles: [Handle; 2]) -> TimelineExport {
    TimelineExport(handles)
}
