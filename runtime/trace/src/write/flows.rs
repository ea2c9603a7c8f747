//! Arrows for other viewers. Our reader takes dependencies from `args.after`.

use std::collections::BTreeMap;

use super::line::Line;
use super::threads::Anchor;

/// How many steps, and how many arrows still without a source, are remembered.
const WINDOW: usize = 1 << 14;

#[derive(Debug)]
pub(super) struct Flows {
    /// Indexed by id, modulo the window.
    recent: Vec<Option<(u64, Anchor)>>,
    /// By source and target. A device's step is written late, once its timestamps are back.
    waiting: BTreeMap<(u64, u64), Anchor>,
    next_id: u64,
}

impl Flows {
    pub(super) fn new(first_id: u64) -> Self {
        Self {
            recent: vec![None; WINDOW],
            waiting: BTreeMap::new(),
            next_id: first_id,
        }
    }

    /// Writes every arrow that step `id` completes.
    pub(super) fn add(&mut self, id: u64, anchor: Anchor, after: &[u64], out: &mut Vec<u8>) {
        for &source in after {
            match self.recent[source as usize % WINDOW] {
                Some((known, from)) if known == source => self.arrow(from, anchor, out),
                _ => _ = self.waiting.insert((source, id), anchor),
            }
        }
        while let Some((&key, &to)) = self.waiting.range((id, 0)..=(id, u64::MAX)).next() {
            self.waiting.remove(&key);
            self.arrow(anchor, to, out);
        }
        while self.waiting.len() > WINDOW {
            self.waiting.pop_first();
        }
        self.recent[id as usize % WINDOW] = Some((id, anchor));
    }

    fn arrow(&mut self, from: Anchor, to: Anchor, out: &mut Vec<u8>) {
        // Viewers reject a flow that ends before it starts.
        if from.start_ns > to.start_ns {
            return;
        }
        for (phase, anchor, binding) in [("s", from, None), ("f", to, Some("e"))] {
            let line = anchor.place(Line::new(out, phase, "after").text("cat", "flow"));
            let line = line.number("id", self.next_id);
            line.maybe_text("bp", binding).end();
        }
        self.next_id += 1;
    }
}
