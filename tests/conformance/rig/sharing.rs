//! What the rig's cards share with those of another process.
#![expect(unsafe_code, reason = "maps pages and passes descriptors")]

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use ash::vk::{self, QUEUE_FAMILY_EXTERNAL as EXTERNAL, QUEUE_FAMILY_FOREIGN_EXT as FOREIGN};

use super::cards::REFUSED;
use super::raw::Step::{Fill, Pass};
use super::raw::{BYTES, Card, GENERAL, Pages, Source, TO_HOST, physical};
use super::violations::{NO_ACQUIRE, NO_BARRIER, NO_RELEASE, expect};
use crate::harness::rig::{Rig, on_rig};
use crate::harness::{child, layer};

/// The socket to the test's other process.
struct Peer {
    socket: UnixStream,
    is_parent: bool,
}

/// A control message with one descriptor.
#[repr(C)]
struct Rights(libc::cmsghdr, i32);

impl Peer {
    /// Sends and receives one descriptor alike: the message that has room for it goes to `call`.
    fn pass(fd: i32, call: impl FnOnce(&mut libc::msghdr) -> isize) -> i32 {
        let mut byte = [0u8];
        let mut data = std::io::IoSliceMut::new(&mut byte);
        // SAFETY: zeros are valid for both, and `CMSG_LEN` only adds.
        let (mut rights, mut message, len): (Rights, libc::msghdr, _) =
            unsafe { (std::mem::zeroed(), std::mem::zeroed(), libc::CMSG_LEN(4)) };
        (rights.0.cmsg_level, rights.0.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        (rights.0.cmsg_len, rights.1) = (len as _, fd);
        (message.msg_iov, message.msg_iovlen) = ((&raw mut data).cast(), 1);
        message.msg_control = (&raw mut rights).cast();
        message.msg_controllen = size_of::<Rights>() as _;
        assert_eq!(call(&mut message), 1, "the other process has gone");
        rights.1
    }

    /// Sends `fd`, and closes it.
    fn send(&self, fd: i32) {
        // SAFETY: the message points to live memory, and the descriptor is the caller's to close.
        unsafe {
            Self::pass(fd, |it| libc::sendmsg(self.socket.as_raw_fd(), it, 0));
            drop(OwnedFd::from_raw_fd(fd));
        }
    }

    fn receive(&self) -> i32 {
        // SAFETY: the message points to live memory.
        Self::pass(-1, |it| unsafe {
            libc::recvmsg(self.socket.as_raw_fd(), it, libc::MSG_CMSG_CLOEXEC)
        })
    }

    /// Returns once both processes are here, with the other's `bytes`.
    fn swap<const N: usize>(&self, mut bytes: [u8; N]) -> [u8; N] {
        (&self.socket).write_all(&bytes).unwrap();
        (&self.socket).read_exact(&mut bytes).unwrap();
        bytes
    }

    fn meet(&self) {
        self.swap([0]);
    }
}

/// Runs `test` in this process and in a child, each with its own `machine`.
fn in_two_processes(machine: &str, test: impl Fn(&Rig, &Peer)) {
    if child::variant().is_some() {
        let socket = std::io::stdin().as_fd().try_clone_to_owned();
        let (socket, is_parent) = (socket.unwrap().into(), false);
        return on_rig(machine, |rig, _| {
            test(rig, &Peer { socket, is_parent });
            Ok(())
        });
    }
    on_rig(machine, |rig, _| {
        let ((socket, theirs), is_parent) = (UnixStream::pair().unwrap(), true);
        let child = child::command(&test, 0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::piped())
            .spawn();
        let half = std::panic::AssertUnwindSafe(|| test(rig, &Peer { socket, is_parent }));
        let outcome = std::panic::catch_unwind(half);
        child::assert_passed(&child.unwrap().wait_with_output().unwrap(), 0);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok(())
    });
}

fn memfd() -> File {
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"pages".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(fd >= 0);
    // SAFETY: the descriptor is new.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(BYTES).unwrap();
    file
}

/// Pages that are never unmapped, and so outlive every card.
fn map(flags: i32, fd: i32) -> *mut Pages {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the system chooses a free address.
    let pages = unsafe { libc::mmap(std::ptr::null_mut(), BYTES as usize, access, flags, fd, 0) };
    assert_ne!(pages, libc::MAP_FAILED);
    pages.cast()
}

#[test]
#[ignore = "needs tests/rig/run"]
fn radv_imports_only_private_anonymous_pages() {
    on_rig("nvidia,radv,intel", |rig, _| {
        let file = memfd();
        let kinds = [
            map(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
            map(libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1),
            map(libc::MAP_SHARED, file.as_raw_fd()),
            map(libc::MAP_PRIVATE, file.as_raw_fd()),
        ];
        let errors = |card| {
            let card = Card::open(rig, card);
            kinds.map(|pages| card.try_buffer(Source::Pages(pages)).err())
        };
        let (all, private) = (
            [None; 4],
            [None, Some(REFUSED), Some(REFUSED), Some(REFUSED)],
        );
        assert_eq!([0, 1, 2].map(errors), [all, private, all]);
        rig.set("0.shared-pages=refused 1.shared-pages=works");
        assert_eq!([0, 1, 2].map(errors), [private, all, all]);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_card_has_the_same_uuids_in_every_process() {
    in_two_processes("nvidia,radv", |rig, peer| {
        for card in 0..rig.cards {
            let (instance, physical) = physical(rig, card);
            let mut ids = vk::PhysicalDeviceIDProperties::default();
            let mut chain = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
            // SAFETY: `physical` belongs to `instance`.
            unsafe { instance.get_physical_device_properties2(physical, &mut chain) };
            for uuid in [ids.device_uuid, ids.driver_uuid] {
                assert_eq!(peer.swap(uuid), uuid);
            }
        }
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn shared_pages_pass_between_the_cards_of_two_processes() {
    in_two_processes("nvidia,intel", |rig, peer| {
        let fd = match peer.is_parent {
            true => memfd().into_raw_fd(),
            false => peer.receive(),
        };
        let pages = Source::Pages(map(libc::MAP_SHARED, fd));
        if !peer.is_parent {
            let card = Card::open(rig, 1);
            let slot = card.buffer(pages);
            peer.meet();
            let acquire = [Pass(slot, FOREIGN, GENERAL)];
            assert_eq!(card.fetch(GENERAL, &[], &acquire, slot), 1);
            peer.meet();
            peer.meet();
            let steps = [Fill(slot, 3), TO_HOST, Pass(slot, GENERAL, FOREIGN)];
            card.run(GENERAL, &[], &steps);
            return peer.meet();
        }
        peer.send(fd);
        let [writer, reader] = [0, 0].map(|card| Card::open(rig, card));
        let [written, read] = [&writer, &reader].map(|card| card.buffer(pages));
        let steps = [Fill(written, 1), TO_HOST, Pass(written, GENERAL, FOREIGN)];
        writer.run(GENERAL, &[], &steps);
        peer.meet();
        peer.meet();
        assert_eq!(writer.fetch(GENERAL, &[], &[], written), 1);
        expect(rig, NO_ACQUIRE, 0);
        writer.run(GENERAL, &[], &[Fill(written, 2)]);
        expect(rig, NO_BARRIER, 1);
        // That write was never released, but the other process replaces it.
        peer.meet();
        peer.meet();
        assert_eq!(reader.fetch(GENERAL, &[], &[], read), 3);
        expect(rig, NO_RELEASE, 2);
        let acquire = [Pass(read, FOREIGN, GENERAL)];
        assert_eq!(reader.fetch(GENERAL, &[], &acquire, read), 3);
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn exported_memory_and_timelines_work_on_the_same_card_in_another_process() {
    in_two_processes("nvidia,nvidia", |rig, peer| {
        let card = Card::open(rig, 0);
        if !peer.is_parent {
            let [memory, there, back] = [(); 3].map(|()| peer.receive());
            let twin = Card::open(rig, 1);
            let _expected = layer::messages_of(|| {
                assert_eq!(twin.try_buffer(Source::Fd(memory)).err(), Some(REFUSED));
                assert_eq!(twin.import_point(there), Err(REFUSED));
                assert_eq!(card.import_point(memory), Err(REFUSED));
            });
            let slot = card.buffer(Source::Fd(memory));
            let [there, back] = [there, back].map(|fd| card.import_point(fd).unwrap());
            let waiting = card.submit(GENERAL, &[there], &[Pass(slot, EXTERNAL, GENERAL)]);
            assert_eq!(card.wait_for(waiting, 20_000_000), Err(vk::Result::TIMEOUT));
            peer.meet();
            assert_eq!(card.fetch(GENERAL, &[waiting], &[], slot), 1);
            peer.meet();
            peer.meet();
            let steps = [Fill(slot, 3), Pass(slot, GENERAL, EXTERNAL)];
            card.run(GENERAL, &[], &steps);
            return card.signal(back);
        }
        let (slot, there, back) = (card.buffer(Source::Exportable), card.point(), card.point());
        let sibling = Card::open(rig, 0);
        let same = sibling.buffer(Source::Fd(card.export(slot)));
        let acquire = [Pass(same, EXTERNAL, GENERAL)];
        // While no other process has the memory, an acquire needs a release in this one.
        card.run(GENERAL, &[], &[Fill(slot, 9)]);
        assert_eq!(sibling.fetch(GENERAL, &[], &acquire, same), 9);
        expect(rig, NO_RELEASE, 0);

        peer.send(card.export(slot));
        peer.send(card.export_point(there));
        peer.send(card.export_point(back));
        peer.meet();
        let steps = [Fill(slot, 1), Pass(slot, GENERAL, EXTERNAL)];
        card.run(GENERAL, &[], &steps);
        card.signal(there);
        peer.meet();
        card.run(GENERAL, &[], &[Fill(slot, 2)]);
        peer.meet();
        card.wait(back).unwrap();
        assert_eq!(sibling.fetch(GENERAL, &[], &acquire, same), 3);
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_descriptor_outlives_the_device_that_exported_it() {
    in_two_processes("radv", |rig, peer| {
        let card = Card::open(rig, 0);
        if peer.is_parent {
            let slot = card.buffer(Source::Exportable);
            let steps = [Fill(slot, 7), Pass(slot, GENERAL, EXTERNAL)];
            let written = card.submit(GENERAL, &[], &steps);
            let fds = [card.export(slot), card.export_point(written)];
            drop(card);
            return fds.into_iter().for_each(|fd| peer.send(fd));
        }
        let slot = card.buffer(Source::Fd(peer.receive()));
        let written = card.import_point(peer.receive()).unwrap();
        let acquire = [Pass(slot, EXTERNAL, GENERAL)];
        assert_eq!(card.fetch(GENERAL, &[written], &acquire, slot), 7);
    });
}
