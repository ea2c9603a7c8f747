//! One exchange between the processes, and the choice of the error that all of them report.

use allfold::Group;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result, failed};
use crate::base::process;
use crate::terminal;

#[derive(Serialize, Deserialize)]
struct Message {
    content: Result<String>,
    /// Warnings for the first process to show.
    notes: Vec<(String, String)>,
}

/// What every process has to say, or the cause of their errors. The outer error is the exchange's.
pub(super) fn send_and_receive(group: &Group, own: &Result<String>) -> Result<Result<Vec<String>>> {
    let message = Message {
        content: own.clone(),
        notes: terminal::take_held(),
    };
    let own = serde_json::to_vec(&message).expect("it is only text");
    // Each rank of this group is a process.
    let all = all_gather(group, &own).map_err(|error| {
        let text = error.to_string().replace("ranks ", "processes ");
        failed!(
            "waiting for the other processes: {}",
            text.replace("rank ", "process ")
        )
    })?;
    let mut contents = Vec::new();
    for message in serde_json::Deserializer::from_slice(&all).into_iter::<Message>() {
        let message = message.map_err(|error| failed!("the processes' builds differ: {error}"))?;
        if process::is_first() {
            (message.notes.into_iter()).for_each(|(label, text)| terminal::note_once(label, text));
        }
        contents.push(message.content);
    }
    Ok(cause(&contents).map_or_else(|| contents.into_iter().collect(), Err))
}

fn all_gather(group: &Group, own: &[u8]) -> allfold::Result<Vec<u8>> {
    let rank = &group.ranks()[0];
    let len = rank.upload(&[own.len() as u64])?;
    rank.all_reduce(&len, allfold::Op::Sum)?;
    let all = rank.zeros(len.to_vec()?[0] as usize)?;
    rank.all_gather(&rank.upload(own)?, &all)?;
    all.to_vec()
}

/// The first error that does not merely follow from another. It names its process, unless all have it.
pub(super) fn cause<T>(outcomes: &[Result<T>]) -> Option<Error> {
    let errors = outcomes.iter().map(|outcome| outcome.as_ref().err());
    let own = (errors.clone().enumerate()).filter_map(|(process, error)| Some((process, error?)));
    let (process, error) = own.min_by_key(|(_, error)| matches!(error, Error::RankLost(_)))?;
    let is_shared = errors.into_iter().all(|other| other == Some(error));
    Some(
        match is_shared || error.to_string().starts_with("process ") {
            true => error.clone(),
            false => error.clone().within(&format!("process {process}")),
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_chosen_over_what_follows_from_it() {
        let (full, left) = (failed!("full"), Error::RankLost("rank 2 left".to_owned()));
        assert_eq!(cause(&[Ok(()), Ok(())]), None);
        assert_eq!(
            cause(&[Err(left), Ok(()), Err(full.clone())]),
            Some(failed!("process 2: full"))
        );
        assert_eq!(cause::<()>(&vec![Err(full.clone()); 2]), Some(full));
    }
}
