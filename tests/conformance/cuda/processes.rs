//! CUDA ranks in several processes, on a machine of two cards.

use allfold::{Engine, Link, Memory};

use super::stand_in::{count, on_own_stand_in, set};
use crate::harness::job::Transport::SharedMemory;
use crate::processes::launch::in_jobs;
use crate::processes::links::{LENGTHS, assert_carried_by, assert_linked_by};

const SHARED: [&str; 1] = ["pages that their processes share"];

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn each_card_registers_the_pages_that_its_process_shares() {
    in_jobs(&[(2, SharedMemory)], |place| {
        on_own_stand_in(|builder| {
            set("delay-us=100");
            let builder = builder.devices(format!("cuda:{}", place.process));
            for engine in [Engine::Auto, Engine::Device] {
                let group = builder.clone().engine(engine).build()?;
                let count = |name| count(place.process, name);
                let before = ["registered pages", "launches", "bus bytes"].map(count);
                assert_linked_by(&group, Link::HostImport, &SHARED)?;
                assert!(count("registered pages") > before[0]);
                assert!(engine == Engine::Auto || count("launches") > before[1]);
                assert!(count("bus bytes") - before[2] > 4 * LENGTHS[1] as u64);
            }
            Ok(())
        });
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn f7_a_card_that_refuses_shared_pages_stages_and_says_why() {
    in_jobs(&[(2, SharedMemory)], |place| {
        on_own_stand_in(|builder| {
            set("delay-us=100 1.shared-pages=refused");
            let builder = builder.devices(format!("cuda:{}", place.process));
            for engine in [Engine::Auto, Engine::Device] {
                let words = ["on rank 1 shared pages are refused", "cuMemHostRegister"];
                assert_linked_by(
                    &builder.clone().engine(engine).build()?,
                    Link::Staged,
                    &words,
                )?;
            }
            Ok(())
        });
    });
}

#[test]
#[ignore = "needs tests/cuda-rig/run"]
fn peers_in_one_process_reduce_with_vulkan_and_the_cpu_in_others() {
    in_jobs(&[(3, SharedMemory)], |place| {
        on_own_stand_in(|builder| {
            set("delay-us=100");
            let builder = builder.devices(["cuda:0,cuda:1", "vulkan", "cpu"][place.process]);
            let memory = [Memory::Auto, Memory::Discrete][place.process.min(1)];
            let group = builder.engine(Engine::Device).memory(memory).build()?;
            if place.process > 0 {
                return assert_linked_by(&group, Link::HostImport, &SHARED);
            }
            assert_eq!(group.link(0, 1).unwrap().link(), Link::Peer);
            let before = count(0, "peer bytes") + count(1, "peer bytes");
            assert_carried_by(&group, &[Link::Peer, Link::HostImport])?;
            assert!(count(0, "peer bytes") + count(1, "peer bytes") > before);
            Ok(())
        });
    });
}
