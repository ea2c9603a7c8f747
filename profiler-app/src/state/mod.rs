//! Everything that lasts from one frame to the next. Nothing here draws.

pub(crate) mod background;
pub(crate) mod derived;
pub(crate) mod document;
pub(crate) mod figures;
pub(crate) mod layout;
pub(crate) mod session;
pub(crate) mod sort;
pub(crate) mod timeline;
pub(crate) mod viewport;
