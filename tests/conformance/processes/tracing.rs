//! Traces of a job that hangs.

use allfold::Op;
use serde_json::json;

use super::by_hand::by_hand;
use crate::recording::comes_true;
use crate::recording::ongoing::{open_in, who_waits};

#[test]
fn p3_the_files_of_a_job_say_who_waits_for_whom_and_where_that_rank_is() {
    by_hand(&[3], |process| {
        let path = process.folder.join("trace.json");
        let group = process.builder().trace(&path).build()?;
        let rank = &group.ranks()[0];
        let buffer = rank.zeros::<f32>(8)?;
        if process.number == 2 {
            let _scope = rank.scope("read shard");
            let open = || {
                let file = |number| open_in(&path.with_extension(format!("p{number}.json")));
                [0, 1, 2].map(file).concat()
            };
            let expected = json!([
                [0, "all_reduce", [2]],
                [1, "all_reduce", [2]],
                [2, "read shard", null]
            ]);
            assert!(
                comes_true(|| who_waits(&open()) == expected),
                "{:#?}",
                open()
            );
            let [first, second] = [0, 1].map(|it| open()[it]["args"]["meeting"].as_u64());
            assert!(first.is_some() && first == second);
        }
        rank.all_reduce(&buffer, Op::Sum).map(drop)
    });
}
