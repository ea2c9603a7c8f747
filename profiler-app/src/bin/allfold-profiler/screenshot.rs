//! Draws the app into a PNG file, on any adapter and with no display.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, process};

use allfold_profiler::{App, Headless};
use eframe::egui_wgpu::{Renderer, RendererOptions, ScreenDescriptor};
use egui::{ClippedPrimitive, TexturesDelta, Vec2, vec2};

use crate::Error;

/// The window's first size, in points.
pub(crate) const SIZE: Vec2 = vec2(1440.0, 900.0);
/// Sharp on a dense screen, and a row is a multiple of the 256 bytes that a copy needs.
const PIXELS_PER_POINT: f32 = 2.0;
const PIXELS: [u32; 2] = [
    (SIZE.x * PIXELS_PER_POINT) as u32,
    (SIZE.y * PIXELS_PER_POINT) as u32,
];
const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba8Unorm;
const DEADLINE: Duration = Duration::from_secs(60);

type Cause = Box<dyn std::error::Error>;

pub(crate) fn write(app: App, out: &Path) -> Result<(), Error> {
    // This also keeps a forgotten argument from making a trace the output.
    if !out
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("png"))
    {
        return Err(Error::Input(format!(
            "{} does not end in .png",
            out.display()
        )));
    }
    let mut screen = Headless::new(app, SIZE, PIXELS_PER_POINT);
    let triangles = screen.settle();
    if let Some(error) = screen.app.error() {
        return Err(Error::Input(error.to_owned()));
    }
    let png = draw(&triangles, &screen.textures).and_then(|rgba| encode(&rgba));
    let png = png.map_err(|cause| Error::Failed(format!("cannot draw the picture: {cause}")))?;

    let partial = out.with_extension(format!("{}.partial", process::id()));
    let written = fs::write(&partial, png).and_then(|()| fs::rename(&partial, out));
    written.map_err(|cause| {
        _ = fs::remove_file(&partial);
        let message = format!("cannot write {}: {cause}", out.display());
        match cause.kind() {
            std::io::ErrorKind::StorageFull => Error::Failed(message),
            _ => Error::Input(message),
        }
    })
}

fn draw(triangles: &[ClippedPrimitive], textures: &TexturesDelta) -> Result<Vec<u8>, Cause> {
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).map_err(
        |_| "no graphics adapter was found; a software one such as Mesa's lavapipe will do",
    )?;
    let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
        label: Some("screenshot"),
        required_limits: adapter.limits(),
        ..Default::default()
    }))?;
    let (report, errors) = mpsc::channel();
    device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| {
        _ = report.send(error.to_string())
    }));

    let size = wgpu::Extent3d {
        width: PIXELS[0],
        height: PIXELS[1],
        depth_or_array_layers: 1,
    };
    let target = device.create_texture(&wgpu::TextureDescriptor {
        label: Some("screenshot"),
        size,
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format: FORMAT,
        usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
        view_formats: &[],
    });
    let readback = device.create_buffer(&wgpu::BufferDescriptor {
        label: Some("screenshot"),
        size: u64::from(size.width * size.height * 4),
        usage: wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST,
        mapped_at_creation: false,
    });

    let options = RendererOptions {
        // Noise would only make the file larger.
        dithering: false,
        ..Default::default()
    };
    let mut renderer = Renderer::new(&device, FORMAT, options);
    for (&id, changes) in &textures.set {
        for change in changes {
            renderer.update_texture(&device, &queue, id, change);
        }
    }
    let screen = ScreenDescriptor {
        size_in_pixels: PIXELS,
        pixels_per_point: PIXELS_PER_POINT,
    };
    let mut encoder = device.create_command_encoder(&Default::default());
    let uploads = renderer.update_buffers(&device, &queue, &mut encoder, triangles, &screen);
    let pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
        label: Some("screenshot"),
        color_attachments: &[Some(wgpu::RenderPassColorAttachment {
            view: &target.create_view(&Default::default()),
            depth_slice: None,
            resolve_target: None,
            ops: wgpu::Operations::default(),
        })],
        ..Default::default()
    });
    renderer.render(&mut pass.forget_lifetime(), triangles, &screen);
    let destination = wgpu::TexelCopyBufferInfo {
        buffer: &readback,
        layout: wgpu::TexelCopyBufferLayout {
            bytes_per_row: Some(size.width * 4),
            ..Default::default()
        },
    };
    encoder.copy_texture_to_buffer(target.as_image_copy(), destination, size);
    queue.submit(uploads.into_iter().chain([encoder.finish()]));

    // A failure to map shows when the range is asked for.
    readback.map_async(wgpu::MapMode::Read, .., |_| {});
    device.poll(wgpu::PollType::Wait {
        submission_index: None,
        timeout: Some(DEADLINE),
    })?;
    match errors.try_recv() {
        Ok(error) => Err(error.into()),
        Err(_) => Ok(readback.get_mapped_range(..)?.to_vec()),
    }
}

fn encode(rgba: &[u8]) -> Result<Vec<u8>, Cause> {
    let pixels = rgba.as_chunks::<4>().0.iter();
    let rgb: Vec<u8> = pixels.flat_map(|&[r, g, b, _]| [r, g, b]).collect();
    let mut png = Vec::new();
    let mut encoder = png::Encoder::new(&mut png, PIXELS[0], PIXELS[1]);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&rgb)?;
    writer.finish()?;
    Ok(png)
}
