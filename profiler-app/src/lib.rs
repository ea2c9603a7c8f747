//! The inside of `allfold-profiler`, a library only so that its tests and its benchmark can drive
//! it: nothing here is a stable interface.
//!
//! [`App`] opens runs on other threads and holds one [`Document`], which the panels and the
//! timeline draw and change. Every figure comes from `allfold-trace`. A frame costs time in
//! proportion to its pixels, not to the trace: whatever takes a pass over the spans runs on
//! another thread.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod app;
mod background;
mod dialog;
mod document;
mod headless;
mod loading;
mod panels;
mod recent;
mod text;
mod theme;
mod timeline;
mod viewport;
mod widgets;

pub use app::App;
pub use document::{Document, Selection};
pub use headless::Headless;
pub use loading::Source;
pub use recent::Recent;
pub use theme::{icon, install_theme};
