//! What the timeline and the panels share: colours, fonts, wording and small widgets.

mod fonts;
pub(crate) mod span;
pub(crate) mod text;
pub(crate) mod theme;
pub(crate) mod widgets;
