//! Dependencies, in one direction.

use super::SpanId;

/// A list of spans for each span, end to end in one allocation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Edges {
    /// Where each span's list starts, and where the last ends.
    starts: Vec<u32>,
    targets: Vec<SpanId>,
}

impl Edges {
    /// From pairs of a span and a member of its list.
    pub(crate) fn new(spans: usize, pairs: impl Iterator<Item = (SpanId, SpanId)> + Clone) -> Self {
        // Counted two places on, so that filling the lists moves each start into its place.
        let mut starts = vec![0_u32; spans + 2];
        pairs
            .clone()
            .for_each(|(id, _)| starts[id.0 as usize + 2] += 1);
        for index in 2..starts.len() {
            starts[index] += starts[index - 1];
        }
        let mut targets = vec![SpanId(0); starts[spans + 1] as usize];
        pairs.for_each(|(id, target)| {
            let next = &mut starts[id.0 as usize + 1];
            targets[*next as usize] = target;
            *next += 1;
        });
        starts.pop();
        Self { starts, targets }
    }

    pub(crate) fn of(&self, id: SpanId) -> &[SpanId] {
        let index = id.0 as usize;
        &self.targets[self.starts[index] as usize..self.starts[index + 1] as usize]
    }

    /// Every span with each member of its list.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (SpanId, SpanId)> + Clone {
        let ids = (0..self.starts.len().saturating_sub(1) as u32).map(SpanId);
        ids.flat_map(|id| self.of(id).iter().map(move |&target| (id, target)))
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        size_of_val(&self.starts[..]) + size_of_val(&self.targets[..])
    }
}
