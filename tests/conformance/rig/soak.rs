//! The soak on discrete cards, where allocations fail and cards are lost too.

use crate::harness::child::in_children;
use crate::harness::rig::on_rig;
use crate::soak::{Fault::*, ONE_ARENA, Stage, soak};

#[test]
#[ignore = "needs tests/rig/run"]
fn mixed_collectives_with_faults_stay_right_and_flat() {
    // The validation layer goes on counting a lost device's command buffers as pending.
    let filter = (
        "VK_LAYER_MESSAGE_ID_FILTER",
        "VUID-vkResetCommandPool-commandPool-00040",
    );
    in_children(1, &[filter, ONE_ARENA], |_| {
        let faults = [
            Allocation, Dropped, Absent, Panic, Allocation, Return, Abort, Destroyed, CardLost,
        ];
        let mut machines = (0..).zip(
            ["nvidia,radv,intel", "nvidia", "radv,nvidia"]
                .iter()
                .cycle(),
        );
        soak(&faults, |soak| {
            let (seed, cards) = machines.next().unwrap();
            on_rig(
                &format!("{cards} delay-us=50 seed={seed}"),
                |rig, builder| {
                    let stage = Stage {
                        is_one_card: rig.cards == 1,
                        set: &|settings| rig.set(settings),
                    };
                    // A card that is lost stays lost.
                    while soak.life(builder.clone(), &stage)? != CardLost {
                        assert_eq!(rig.leaks(), [""; 0]);
                    }
                    Ok(())
                },
            );
        });
    });
}
