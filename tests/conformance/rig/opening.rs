//! Cards that do not open, and devices that come and go.

use allfold::ErrorKind::{Config, Device};
use allfold::wgpu30::{BuilderExt, wgpu};
use allfold::{Builder, Group, Result};

use crate::harness::case::Case;
use crate::harness::expect_error;
use crate::harness::layer::with_warnings;
use crate::harness::rig::on_rig;

/// The ranks' names, and the one warning.
fn fall_back(builder: &Builder) -> Result<(Vec<String>, String)> {
    let (group, mut warnings) = with_warnings(|| builder.build());
    let group = group?;
    Case::all_reduce(&group, 100).check::<f32>(&group)?;
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    let names = group.ranks().iter().map(|it| it.info().name().to_owned());
    Ok((names.collect(), warnings.remove(0)))
}

#[test]
#[ignore = "needs tests/rig/run"]
fn h6_the_other_cards_and_then_the_next_kind_take_the_place_of_one_that_does_not_open() {
    let [first, second, third] = [
        "Rig card 0 (nvidia)",
        "Rig card 1 (radv)",
        "Rig card 2 (intel)",
    ];
    on_rig("nvidia,radv,intel 2.kind=integrated", |rig, builder| {
        for (card, broken, serving) in [(0, first, second), (1, second, third), (2, third, "CPU")] {
            rig.set(&format!("{card}.open=refused"));
            let (names, warning) = fall_back(&builder.clone().ranks(2))?;
            assert_eq!(names, [serving; 2]);
            let says_why = warning.contains(&format!("could not open {broken}"));
            assert!(says_why && warning.ends_with(serving), "{warning}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn h6_nothing_takes_the_place_of_what_was_asked_for() {
    on_rig("nvidia,intel 1.kind=integrated", |rig, builder| {
        let greedy = builder.clone().descriptor(|_| wgpu::DeviceDescriptor {
            required_features: wgpu::Features::all(),
            ..Default::default()
        });
        expect_error(greedy.build(), Config, &["could not open Rig card 0"]);
        rig.set("0.open=refused");
        let named = builder.clone().devices("0,1").build();
        expect_error(named, Device, &["could not open Rig card 0"]);
        let for_tests = builder.for_tests(1, 0);
        assert_eq!(fall_back(&for_tests)?.0, ["Rig card 1 (intel)"]);
        rig.set("1.open=refused");
        let words = ["needs a GPU", "Rig card 0", "Rig card 1"];
        expect_error(for_tests.build(), Config, &words);
        Ok(())
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r9_a_drivers_limit_of_logical_devices_is_named() {
    // The count is the process's, and would be in other tests' errors.
    crate::harness::child::in_children(1, &[], |_| {
        on_rig("nvidia,nvidia max-devices=16", |_, builder| {
            let words = ["logical devices", "has 16 open", "fewer ranks"];
            expect_error(builder.clone().ranks(17).build(), Config, &words);
            builder.build()?.barrier().map(drop)
        });
    });
}

#[test]
#[ignore = "needs tests/rig/run"]
fn r4_no_device_is_opened_while_another_is_destroyed() {
    on_rig("intel", |rig, builder| {
        for _ in 0..4 {
            let old: Group = builder.build()?;
            rig.set("dwell-us=30000");
            std::thread::scope(|scope| {
                let new = scope.spawn(|| builder.build().map(drop));
                std::thread::sleep(std::time::Duration::from_millis(10));
                drop(old);
                std::thread::sleep(std::time::Duration::from_millis(100));
                rig.set("dwell-us=0");
                new.join().unwrap()
            })?;
        }
        Ok(())
    });
}
