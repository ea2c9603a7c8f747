//! The inside of `allfold-profiler`, a library only so that its tests and its benchmark can drive
//! it: nothing here is a stable interface.
//!
//! [`App`] opens runs on other threads and holds one [`Document`], which the panels and the
//! timeline draw and change. Every figure comes from `allfold-trace`. A frame costs time in
//! proportion to its pixels, not to the trace: whatever takes a pass over the spans runs on
//! another thread.
#![doc(hidden)]
#![forbid(unsafe_code)]

// Each folder is a layer. docs/architecture.md gives their order, and a test holds them to it.
mod app;
mod panels;
mod sources;
mod state;
mod style;
mod timeline;

pub use self::app::App;
pub use self::app::headless::Headless;
pub use self::sources::loading::Source;
pub use self::sources::recent::Recent;
pub use self::state::document::{Document, Selection};
pub use self::style::theme::{icon, install_theme};
