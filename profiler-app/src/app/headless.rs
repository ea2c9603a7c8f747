//! Frames with no window, for screenshots and for timing.

use std::time::Duration;

use egui::{ClippedPrimitive, Context, Event, Pos2, RawInput, Rect, TexturesDelta, Vec2};

use super::App;
use crate::style::theme::install_theme;

const FRAME_SECONDS: f64 = 1.0 / 60.0;

/// An app on an imaginary screen.
#[derive(Debug)]
pub struct Headless {
    /// The app.
    pub app: App,
    /// The changes to textures since the first frame, for whoever draws the triangles.
    pub textures: TexturesDelta,
    ctx: Context,
    size: Vec2,
    pixels_per_point: f32,
    seconds: f64,
}

impl Headless {
    /// A screen of `size` points.
    pub fn new(app: App, size: Vec2, pixels_per_point: f32) -> Self {
        let ctx = Context::default();
        install_theme(&ctx);
        Self {
            app,
            textures: TexturesDelta::default(),
            ctx,
            size,
            pixels_per_point,
            seconds: 0.0,
        }
    }

    /// Does all that the CPU does for a frame, from input to triangles.
    pub fn frame(&mut self, events: Vec<Event>) -> Vec<ClippedPrimitive> {
        self.seconds += FRAME_SECONDS;
        let mut input = RawInput {
            screen_rect: Some(Rect::from_min_size(Pos2::ZERO, self.size)),
            time: Some(self.seconds),
            events,
            ..RawInput::default()
        };
        let viewport = input.viewports.entry(input.viewport_id).or_default();
        viewport.native_pixels_per_point = Some(self.pixels_per_point);
        let output = self.ctx.run_ui(input, |ui| self.app.ui(ui));
        self.textures.append(output.textures_delta);
        self.ctx.tessellate(output.shapes, output.pixels_per_point)
    }

    /// Runs frames until all is loaded and laid out, and returns the last.
    pub fn settle(&mut self) -> Vec<ClippedPrimitive> {
        self.frame(Vec::new());
        while self.app.is_busy() {
            std::thread::sleep(Duration::from_millis(20));
            self.frame(Vec::new());
        }
        // Long enough for every fade, and egui sizes some things from the frame before.
        self.seconds += 1.0;
        self.frame(Vec::new());
        self.frame(Vec::new())
    }
}

impl Drop for Headless {
    fn drop(&mut self) {
        // egui asserts that no change to a texture is lost by accident.
        self.textures.clear();
    }
}
