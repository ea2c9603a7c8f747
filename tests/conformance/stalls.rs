//! A long wait says what holds it up, long before its deadline.

use std::process::Stdio;
use std::time::Duration;

use allfold::{Group, Op, Rank, Result};

use crate::harness::child;

/// A little longer than a wait may be silent.
pub(crate) const STALL: Duration = Duration::from_secs(13);

/// The lines that allfold wrote.
pub(crate) fn warnings(output: &str) -> Vec<&str> {
    Vec::from_iter(output.lines().filter(|line| line.contains("allfold: ")))
}

pub(crate) fn with_a_mistyped_key(rank: &Rank) -> Result<()> {
    let key = ["layer3", "layer3", "laeyr3"][rank.index()];
    let call = rank
        .start()
        .key(key)
        .all_reduce(&rank.zeros::<f32>(1)?, Op::Sum);
    call?.wait().map(drop)
}

#[test]
fn h3_a_stall_gets_one_line_with_what_the_timeout_will_say() {
    type Mistake = fn(&Rank) -> Result<()>;
    let mistakes: [(Mistake, &[&str]); 4] = [
        (with_a_mistyped_key, &["\"layer3\"", "\"laeyr3\""]),
        (
            |rank| (rank.send(&rank.zeros::<u8>(1)?, (rank.index() + 1) % 3)).map(drop),
            &["from rank 0 to rank 1", "from rank 2 to rank 0"],
        ),
        (
            |rank| match rank.index() {
                1 => rank.send(&rank.zeros::<u8>(1)?, 1).map(drop),
                _ => Ok(()),
            },
            &[
                "from rank 1 to rank 1",
                "rank 1 never started its other half",
            ],
        ),
        (
            |rank| match rank.index() {
                2 => Ok(()),
                _ => pollster::block_on(rank.start().barrier()?).map(drop),
            },
            &["barrier #1", "rank 2 never started it"],
        ),
    ];
    let stall = |mistake: Mistake| {
        let group = Group::builder().devices("cpu").ranks(3).build().unwrap();
        let _held = std::io::stderr().lock();
        std::thread::scope(|scope| {
            for rank in group.ranks() {
                scope.spawn(move || mistake(rank));
            }
            std::thread::sleep(STALL);
            group.abort();
        });
    };
    if let Some(variant) = child::variant() {
        return stall(mistakes[variant].0);
    }
    let start = |variant| {
        let mut command = child::command(&stall, variant);
        (command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn())
        .unwrap()
    };
    let children = Vec::from_iter((0..mistakes.len()).map(start));
    for (variant, child) in children.into_iter().enumerate() {
        let output = child.wait_with_output().unwrap();
        child::assert_passed(&output, variant);
        let text = String::from_utf8_lossy(&output.stderr);
        let [line] = warnings(&text)[..] else {
            panic!("one line was due: {text}");
        };
        let mut words = mistakes[variant].1.iter().chain(&["timed out after 300s"]);
        assert!(words.all(|word| line.contains(word)), "{line}");
    }
}
