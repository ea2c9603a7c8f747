//! The processes of a job on the cards of one machine.

use allfold::{Engine, Link, Op};

use crate::harness::buffers::{expect_all, upload};
use crate::harness::case::Case;
use crate::harness::case::Collective::{AllGather, AllReduce};
use crate::harness::job::Transport::SharedMemory;
use crate::harness::job::links_across;
use crate::harness::rig::on_rig;
use crate::processes::launch::in_jobs;
use crate::processes::links::{LENGTHS, assert_carried_by, assert_linked_by};

#[test]
#[ignore = "needs tests/rig/run"]
fn processes_on_one_machine_take_different_cards_while_there_are_enough() {
    in_jobs(&[2, 3, 4].map(|count| (count, SharedMemory)), |place| {
        let shares: [&[&[usize]]; 3] = [
            &[&[0, 1], &[2]],
            &[&[0], &[1], &[2]],
            &[&[0], &[1], &[2], &[0]],
        ];
        let share = shares[place.job][place.process];
        on_rig("nvidia,radv,intel", |rig, builder| {
            let group = builder.build()?;
            // Large enough for the copy queues.
            Case::all_reduce(&group, 200_001).check::<f32>(&group)?;
            assert_eq!(group.ranks().len(), share.len());
            for card in 0..rig.cards {
                let is_used = rig.count(card, "bus bytes") > 0;
                assert_eq!(is_used, share.contains(&card), "card {card}");
            }
            Ok(())
        });
    });
}

/// A rank's part of the longer calls.
const LARGE_BYTES: u64 = 4 * LENGTHS[1] as u64;

#[test]
#[ignore = "needs tests/rig/run"]
fn the_cards_of_two_processes_import_the_pages_that_they_share() {
    in_jobs(&[(2, SharedMemory)], |place| {
        for engine in [Engine::Auto, Engine::Device] {
            on_rig("nvidia,intel delay-us=100", |rig, builder| {
                let group = builder.engine(engine).build()?;
                let count = |name| rig.count(place.process, name);
                let before = ["imported pages", "dispatches"].map(count);
                assert_linked_by(
                    &group,
                    Link::HostImport,
                    &["pages that their processes share"],
                )?;
                assert!(count("imported pages") > before[0]);
                assert!(engine == Engine::Auto || count("dispatches") > before[1]);
                assert_eq!(count("imported memory"), 0);
                Ok(())
            });
        }
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn processes_on_one_card_trade_device_memory_and_leave_the_bus_alone() {
    in_jobs(&[(2, SharedMemory), (3, SharedMemory)], |place| {
        // A card that refuses shared pages has no need of them here.
        let machine = ["nvidia delay-us=100", "radv delay-us=100"][place.job];
        on_rig(machine, |rig, builder| {
            let group = builder.ranks(1 + usize::from(place.process == 1)).build()?;
            let names = ["exported memory", "imported memory", "dispatches"];
            let before = names.map(|name| rig.count(0, name));
            assert_linked_by(
                &group,
                Link::OpaqueFd,
                &["two processes on the same device"],
            )?;
            for (name, before) in names.into_iter().zip(before) {
                assert!(rig.count(0, name) > before, "{name}");
            }
            let x = upload(&group, |_| vec![1u32; LENGTHS[1]])?;
            // The first call may probe its kernel.
            group.all_reduce(&x, Op::Max).and(group.synchronize())?;
            let before = rig.count(0, "bus bytes");
            group.all_reduce(&x, Op::Max).and(group.synchronize())?;
            assert!(rig.count(0, "bus bytes") - before < LARGE_BYTES / 100);
            expect_all(&x, &vec![1; LENGTHS[1]])
        });
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn processes_on_one_card_wait_for_each_others_timelines_on_the_device() {
    in_jobs(&[(2, SharedMemory)], |_| {
        on_rig("nvidia delay-us=20000", |rig, builder| {
            let group = builder.build()?;
            assert!(rig.count(0, "imported timelines") > 0);
            let before = rig.count(0, "imported waits");
            // Only a copy waits there, and only for a download that is still running.
            for _ in 0..100 {
                Case::new(AllGather, &[LENGTHS[1]; 2]).check::<f32>(&group)?;
                let has_waited = rig.count(0, "imported waits") > before;
                let any_has = upload(&group, |_| vec![u32::from(has_waited)])?;
                group.all_reduce(&any_has, Op::Max)?;
                if any_has[0].to_vec()? == [1] {
                    return Ok(());
                }
            }
            panic!("no process ever waited on the device");
        });
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_card_that_refuses_shared_pages_stages_alone_and_says_why() {
    in_jobs(&[(3, SharedMemory)], |place| {
        for engine in [Engine::Auto, Engine::Device] {
            on_rig("nvidia,radv delay-us=100", |rig, builder| {
                let own = ["rig card 0", "rig card 1", "cpu"][place.process];
                let group = builder.devices(own).engine(engine).build()?;
                for (a, b, found) in links_across(&group) {
                    let stages = a == 1 || b == 1;
                    assert_eq!(
                        found.link(),
                        [Link::HostImport, Link::Staged][usize::from(stages)]
                    );
                    let blames = found
                        .reason()
                        .contains("on rank 1 shared pages are refused");
                    assert_eq!(blames, stages, "{found:?}");
                }
                let links = [Link::HostImport, Link::Staged];
                let before = rig.count(0, "imported pages");
                assert_carried_by(&group, &links[usize::from(place.process == 1)..])?;
                assert_eq!(rig.count(0, "imported pages") > before, place.process == 0);
                assert_eq!(rig.count(1, "bus bytes") > LARGE_BYTES, place.process == 1);
                Ok(())
            });
        }
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn a_card_that_refuses_shared_pages_still_imports_those_of_its_own_process() {
    in_jobs(&[(2, SharedMemory)], |place| {
        on_rig("nvidia,radv,intel delay-us=100", |_, builder| {
            let own = ["rig card 0,rig card 1", "rig card 2,cpu"][place.process];
            let group = builder.devices(own).engine(Engine::Device).build()?;
            let first = 2 * place.process;
            let links = [(first, first + 1), (0, 2), (1, 2), (1, 3)]
                .map(|(a, b)| group.link(a, b).unwrap().link());
            assert_eq!(
                links,
                [
                    Link::HostImport,
                    Link::HostImport,
                    Link::Staged,
                    Link::Staged
                ]
            );
            for len in LENGTHS {
                let links = Case::new(AllGather, &[len; 4])
                    .check::<f32>(&group)?
                    .links();
                assert_eq!(links, [Link::HostImport, Link::Staged]);
                Case::new(AllReduce, &[len; 4]).check::<f32>(&group)?;
            }
            Ok(())
        });
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn f7_an_import_that_gives_zeros_in_one_process_is_found_and_falls_back() {
    in_jobs(&[(2, SharedMemory)], |place| {
        for (faults, link, words) in [
            ("opaque-fd=zeros", Link::HostImport, &[][..]),
            ("opaque-fd=refused", Link::HostImport, &[]),
            (
                "opaque-fd=zeros host-import=zeros",
                Link::Staged,
                &["on rank 1", "did not arrive intact"],
            ),
        ] {
            on_rig("nvidia", |rig, builder| {
                if place.process == 1 {
                    rig.set(faults);
                }
                assert_linked_by(&builder.build()?, link, words)
            });
        }
    });
}
