//! Opaque file descriptors. Each is an anonymous file that holds the memory or the timeline itself,
//! so it works in any process that gets it, and keeps its payload alive.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use ash::vk;
use memmap2::MmapRaw;
use parking_lot::Mutex;

use crate::machine::Card;
use crate::memory::PAGE_BYTES;
use crate::settings::Import;
use crate::timeline::Counter;

const MAGIC: [u8; 12] = *b"allfold rig\0";

/// The file's first page. Memory follows it, and a timeline has none.
#[repr(C)]
struct Header {
    magic: [u8; 12],
    /// These two stand for the card's UUIDs.
    card: u32,
    vendor: u32,
    spans_processes: AtomicBool,
    counter: Counter,
}

pub(crate) struct Export {
    file: File,
    pages: MmapRaw,
}

/// By device and inode, which every copy of a descriptor keeps. A process maps each only once,
/// since the checks know bytes by their addresses.
static MAPPED: Mutex<BTreeMap<(u64, u64), Weak<Export>>> = Mutex::new(BTreeMap::new());

impl Export {
    /// `bytes` of memory, or a timeline if that is 0.
    pub(crate) unsafe fn create(card: &Card, bytes: u64) -> Result<Arc<Self>, vk::Result> {
        let fd = libc::memfd_create(c"allfold rig".as_ptr(), libc::MFD_CLOEXEC);
        let file = (fd >= 0).then(|| File::from_raw_fd(fd));
        let file = file.ok_or(vk::Result::ERROR_TOO_MANY_OBJECTS)?;
        let sized = file.set_len(PAGE_BYTES + bytes).ok();
        let mapped = sized.and_then(|()| Self::map(file));
        let (export, _) = mapped.ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)?;
        let header = export.pages.as_mut_ptr().cast::<Header>();
        (*header).magic = MAGIC;
        ((*header).card, (*header).vendor) = (card.index as u32, card.profile.vendor);
        Ok(export)
    }

    /// The file's one mapping in this process, and whether that is new.
    fn map(file: File) -> Option<(Arc<Self>, bool)> {
        let identity = file.metadata().map(|it| (it.dev(), it.ino())).ok()?;
        let mut mapped = MAPPED.lock();
        if let Some(known) = mapped.get(&identity).and_then(Weak::upgrade) {
            return Some((known, false));
        }
        let pages = MmapRaw::map_raw(&file).ok()?;
        let export = Arc::new(Self { file, pages });
        mapped.retain(|_, export| export.strong_count() > 0);
        mapped.insert(identity, Arc::downgrade(&export));
        Some((export, true))
    }

    /// What `fd` stands for, if the card of that number exported it. The descriptor stays open.
    pub(crate) unsafe fn open(card: usize, fd: RawFd) -> Option<Arc<Self>> {
        let fd = (fd >= 0).then(|| BorrowedFd::borrow_raw(fd))?;
        let (file, mut magic) = (File::from(fd.try_clone_to_owned().ok()?), [0; _]);
        file.read_exact_at(&mut magic, 0).ok()?;
        let (export, is_new) = Self::map((magic == MAGIC).then_some(file)?)?;
        let header = export.header();
        if header.card as usize != card {
            return None;
        }
        header.spans_processes.fetch_or(is_new, Ordering::SeqCst);
        Some(export)
    }

    /// As [`open`](Self::open), for an import of `bytes` that `card` may refuse.
    pub(crate) unsafe fn import(
        card: &Card,
        fd: RawFd,
        bytes: u64,
    ) -> Result<Arc<Self>, vk::Result> {
        let is_refused = card.settings.lock().opaque_fd == Import::Refused;
        let fits =
            |it: &Arc<Self>| it.header().vendor == card.profile.vendor && it.bytes() == bytes;
        (Self::open(card.index, fd).filter(|export| !is_refused && fits(export)))
            .ok_or(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE)
    }

    /// A new descriptor of it.
    pub(crate) fn share(&self) -> Result<RawFd, vk::Result> {
        let copy = self.file.try_clone().map(File::into_raw_fd);
        copy.map_err(|_| vk::Result::ERROR_TOO_MANY_OBJECTS)
    }

    fn header(&self) -> &Header {
        // SAFETY: the first page is mapped, zeros are valid, and only atomics change after `create`.
        unsafe { &*self.pages.as_ptr().cast() }
    }

    pub(crate) fn counter(&self) -> &Counter {
        &self.header().counter
    }

    pub(crate) fn data(&self) -> *mut u8 {
        self.pages.as_mut_ptr().wrapping_add(PAGE_BYTES as usize)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.pages.len() as u64 - PAGE_BYTES
    }

    /// Whether a process other than the exporter has imported it.
    pub(crate) fn spans_processes(&self) -> bool {
        self.header().spans_processes.load(Ordering::SeqCst)
    }
}

/// A successful import takes the descriptor over.
pub(crate) unsafe fn consume(fd: RawFd) {
    drop(File::from_raw_fd(fd));
}
