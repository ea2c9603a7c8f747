//! Runs the slow jobs of a group's start on several threads.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::Result;

pub(super) type Job<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// The outcomes of `jobs` in their order, from up to `threads` threads, the caller's among them. No
/// job starts after a failure, so the outcomes may end early, though never before the first failure.
pub(super) fn run<T: Send>(jobs: Vec<Job<T>>, threads: usize) -> Vec<Result<T>> {
    let waiting = Mutex::new(jobs.into_iter().enumerate());
    let (outcomes, has_failed) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    let next = || (!has_failed.load(Ordering::Relaxed)).then(|| waiting.lock().next())?;
    let work = || {
        while let Some((number, job)) = next() {
            let outcome = job();
            has_failed.fetch_or(outcome.is_err(), Ordering::Relaxed);
            outcomes.lock().push((number, outcome));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If there is no room for a thread, the others do its share.
            let thread = std::thread::Builder::new().name("allfold opening".to_owned());
            drop(thread.spawn_scoped(scope, work));
        }
        work();
    });
    let mut outcomes = outcomes.into_inner();
    outcomes.sort_unstable_by_key(|&(number, _)| number);
    Vec::from_iter(outcomes.into_iter().map(|(_, outcome)| outcome))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Error;

    #[test]
    fn jobs_run_at_once_and_their_outcomes_keep_their_order() {
        // Each job ends only after the next one has.
        let (mut jobs, mut previous) = (Vec::<Job<usize>>::new(), None);
        for number in 0..4 {
            let (next_has_ended, wait) = crossbeam_channel::bounded(1);
            let has_ended = previous.replace(next_has_ended);
            jobs.push(Box::new(move || {
                if number < 3 {
                    (wait.recv_timeout(Duration::from_secs(60))).map_err(Error::device)?;
                }
                has_ended.inspect(|it| it.send(()).unwrap());
                Ok(number)
            }));
        }
        let outcomes: Result<Vec<_>> = run(jobs, 4).into_iter().collect();
        assert_eq!(outcomes.unwrap(), [0, 1, 2, 3]);
    }

    #[test]
    fn no_job_starts_after_a_failure() {
        let jobs: Vec<Job<()>> = vec![
            Box::new(|| Ok(())),
            Box::new(|| Err(Error::device("refused"))),
            Box::new(|| panic!("it started")),
        ];
        assert!(matches!(run(jobs, 1)[..], [Ok(()), Err(_)]));
    }
}
