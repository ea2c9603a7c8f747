//! Which calls meet.

use super::*;

fn channel(key: Option<&str>) -> Channel {
    Channel {
        team: 0,
        ranks: [0, 1].into(),
        point_to_point: false,
        key: key.map(str::to_owned),
    }
}

fn post(elements: u64, token: u32) -> Post<u32> {
    let call = call(Collective::AllReduce, Some(elements), Some(elements));
    Post { call, token }
}

fn tokens((turn, verdict): (Turn<u32>, Result<(), Refusal>)) -> Vec<u32> {
    assert_eq!(verdict, Ok(()));
    turn.posts.into_iter().map(|post| post.token).collect()
}

#[test]
fn keys_match_in_any_order() {
    let mut sequencer = Sequencer::default();
    let calls = [("a", 0, 1), ("b", 0, 2), ("b", 1, 3), ("a", 1, 4)].into_iter();
    let post = |(key, party, token)| sequencer.post(&channel(Some(key)), party, post(4, token));
    assert_eq!(
        Vec::from_iter(calls.filter_map(post).map(tokens)),
        [[2, 3], [1, 4]]
    );
    assert_eq!(sequencer.unmatched().count(), 0);
}

#[test]
fn a_mismatch_names_both_values_and_takes_its_turn() {
    let mut sequencer = Sequencer::default();
    sequencer.post(&channel(None), 0, post(256, 0));
    sequencer.post(&channel(None), 0, post(8, 1));
    let (turn, verdict) = sequencer.post(&channel(None), 1, post(384, 2)).unwrap();
    assert_eq!(turn.name.to_string(), "all_reduce #1");
    let text = "rank 0 passed 256 f16, rank 1 passed 384 f16";
    assert_eq!(verdict, Err(Refusal::Mismatch(text.into())));
    let waiting = sequencer.newest(&channel(None), 0).unwrap();
    assert_eq!(waiting.name.to_string(), "all_reduce #2");
    assert_eq!(waiting.missing, [1]);
    let next = sequencer.post(&channel(None), 1, post(8, 3));
    assert_eq!(tokens(next.unwrap()), [1, 3]);
}

#[test]
fn the_idle_channels_of_a_team_that_is_over_are_forgotten() {
    let mut sequencer = Sequencer::default();
    for (team, parties) in [(0, 2), (1, 2), (2, 1)] {
        for party in 0..parties {
            let channel = Channel {
                team,
                ..channel(None)
            };
            sequencer.post(&channel, party, post(4, team as u32));
        }
    }
    sequencer.forget(|team| team > 0);
    let mut teams: Vec<_> = sequencer.teams().collect();
    teams.sort_unstable();
    assert_eq!(teams, [0, 2]);
    let waiting: Vec<_> = sequencer.unmatched().map(|(call, _)| call.team).collect();
    assert_eq!(waiting, [2]);
}
