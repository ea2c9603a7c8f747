//! Finding spans by name.

use foldhash::HashSet;
use regex_lite::{Regex, RegexBuilder};

use super::{Kind, Span, SpanId, Trace};

/// The result of a search.
#[derive(Clone, Debug, Default)]
pub struct Matches {
    /// The spans, in order of start.
    pub spans: Vec<SpanId>,
    names: Vec<bool>,
    /// The argument records of the calls that match only by their number or key.
    calls: HashSet<u32>,
}

impl Matches {
    /// Whether a span matches, in constant time.
    pub fn contains(&self, span: &Span) -> bool {
        self.names.get(span.name as usize) == Some(&true)
            || (span.kind == Kind::Call && self.calls.contains(&span.args))
    }
}

impl Trace {
    /// The spans whose title contains `text`, or matches it as a regular expression, in any case.
    /// One pass over all spans, so run it when the text changes and not in each frame.
    pub fn search(&self, text: &str) -> Matches {
        // Kernels' names are full of brackets, so text that is no valid pattern is no error.
        let pattern = RegexBuilder::new(text).case_insensitive(true).build().ok();
        let text = text.to_lowercase();
        let fits = |name: &str| {
            let is_match = |pattern: &Regex| pattern.is_match(name);
            !text.is_empty()
                && (name.to_lowercase().contains(&text) || pattern.as_ref().is_some_and(is_match))
        };
        let mut matches = Matches {
            names: self.args.strings.iter().map(|name| fits(name)).collect(),
            ..Matches::default()
        };
        for (id, span) in self.iter() {
            if matches.names[span.name as usize] {
                matches.spans.push(id);
            } else if span.kind == Kind::Call && fits(&self.title(id)) {
                matches.calls.insert(span.args);
                matches.spans.push(id);
            }
        }
        matches.spans.sort_by_key(|&id| self.span(id).start_ns);
        matches
    }
}
