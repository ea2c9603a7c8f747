//! Uses that are allowed but unusual, where two mechanisms meet.

use std::sync::mpsc;
use std::time::Duration;

use allfold::wgpu30::{BufferExt, RankExt, wgpu};
use allfold::{Buffer, Engine, ErrorKind, Group, Memory, Op, Result};

use crate::harness::Driver::{Cpu, Gl, Lavapipe};
use crate::harness::gpu::with_limits;
use crate::harness::job::by_rank;
use crate::harness::on;

fn ones(group: &Group, len: usize) -> Result<Vec<Buffer<u8>>> {
    group.run(|rank| rank.upload(&vec![1; len]))
}

/// Blocks whoever drops it until the sender goes.
struct Gate(mpsc::Sender<()>, mpsc::Receiver<()>);

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.send(()).unwrap();
        let _ = self.1.recv();
    }
}

#[test]
fn a_call_fused_behind_an_empty_list_still_runs() {
    on(&[Cpu, Cpu], |builder| {
        let group = builder.build()?;
        let buffers = ones(&group, 5)?;
        // The group's thread is held up, so that both calls are ready before either runs.
        let ((entered, is_held), (open, gate)) = (mpsc::channel(), mpsc::channel());
        drop(group.start().hold(Gate(entered, gate)).barrier()?);
        is_held.recv().unwrap();
        let none: Vec<&[Buffer<u8>]> = vec![&[]; buffers.len()];
        let empty = group.start().all_reduce_list(&none, Op::Sum)?;
        group.all_reduce(&buffers, Op::Sum)?;
        drop(open);
        empty.wait()?;
        assert_eq!(buffers[0].to_vec()?, [2; 5]);
        Ok(())
    });
}

#[test]
fn a_wgpu_callback_may_use_its_rank() {
    on(&[Lavapipe], |builder| {
        let group = builder.memory(Memory::Discrete).build()?;
        let (rank, buffers) = (&group.ranks()[0], ones(&group, 4)?);
        rank.synchronize()?;
        let (buffer, (sender, read)) = (buffers[0].clone(), mpsc::channel());
        let copy = rank.clone();
        // With nothing in flight, the next submit runs it.
        rank.queue()?.on_submitted_work_done(move || {
            sender
                .send(copy.synchronize().and_then(|()| buffer.to_vec()))
                .unwrap();
        });
        rank.barrier()?;
        assert_eq!(read.recv_timeout(Duration::from_secs(60)).unwrap()?, [1; 4]);
        Ok(())
    });
}

#[test]
fn thousands_of_small_buffers_leave_room_for_the_arena() {
    on(&[Lavapipe, Cpu], |builder| {
        let group = builder.build()?;
        let _many = (0..6200)
            .map(|_| group.ranks()[0].zeros::<u8>(1))
            .collect::<Result<Vec<_>>>()?;
        let buffers = ones(&group, 8)?;
        group.all_reduce(&buffers, Op::Sum)?;
        assert_eq!(buffers[0].to_vec()?, [2; 8]);
        Ok(())
    });
}

#[test]
fn a_host_write_survives_a_device_copy_to_the_same_word() {
    on(&[Lavapipe], |builder| {
        let group = builder.engine(Engine::Device).build()?;
        let (rank, whole) = (&group.ranks()[0], ones(&group, 8)?.remove(0));
        let (reduced, written) = (whole.slice(..3)?, whole.slice(3..6)?);
        for round in 0..200 {
            let pending = rank.start().all_reduce(&reduced, Op::Sum)?;
            written.write(&[round; 3])?;
            pending.wait()?;
            assert_eq!(whole.to_vec()?, [1, 1, 1, round, round, round, 1, 1]);
        }
        Ok(())
    });
}

#[test]
fn parts_and_bindings_bound_a_buffer_that_needs_no_slot() {
    on(&[Lavapipe], |builder| {
        let builder = with_limits(builder, |limits| {
            *limits = wgpu::Limits {
                max_buffer_size: 1 << 20,
                max_storage_buffer_binding_size: 64 << 10,
                ..Default::default()
            };
        });
        let group = builder
            .engine(Engine::Device)
            .chunk_bytes(1 << 30)
            .build()?;
        let rank = &group.ranks()[0];
        let buffers = ones(&group, 1 << 20)?;
        assert_eq!(
            group.all_reduce(&buffers, Op::Max)?.engines(),
            [Engine::Device]
        );

        let large = rank.zeros::<u8>(3 << 20)?;
        let second_part = rank.wrap::<u8>(large.parts()?[1].0, ..)?;
        let _pending = rank.start().receive(&large, 0)?;
        assert_eq!(second_part.to_vec().unwrap_err().kind(), ErrorKind::Invalid);
        Ok(())
    });
}

#[test]
fn one_thread_may_call_for_a_rank_whose_own_has_ended() {
    on(&[Cpu, Cpu], |builder| {
        let group = builder.build()?;
        let buffers = ones(&group, 3)?;
        group.run(|rank| match rank.index() {
            0 => (0..50).try_for_each(|_| group.all_reduce(&buffers, Op::Max).map(drop)),
            _ => Ok(()),
        })?;
        assert_eq!(buffers[1].to_vec()?, [1; 3]);
        Ok(())
    });
}

#[test]
fn a_destroyed_device_ends_the_group_on_every_backend() {
    for driver in [Lavapipe, Gl] {
        on(&[driver, Cpu], |builder| {
            let group = builder.build()?;
            by_rank(&group, 0, |rank| rank.device().map(wgpu::Device::destroy))?;
            for _ in 0..2 {
                let error = group.barrier().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Device, "{error}");
                assert!(error.to_string().contains("rank 0"), "{error}");
            }
            Ok(())
        });
    }
}

#[test]
fn a_handle_outlives_its_group() {
    on(&[Cpu, Cpu], |builder| {
        let group = builder.build()?;
        let (matched, alone) = (
            group.start().barrier()?,
            group.ranks()[0].start().barrier()?,
        );
        drop(group);
        matched.wait()?;
        assert_eq!(alone.wait().unwrap_err().kind(), ErrorKind::Aborted);
        Ok(())
    });
}
