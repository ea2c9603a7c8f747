//! The command line and the window.

mod adapter;
mod screenshot;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use allfold_profiler::{App, Recent, Source, icon, install_theme};
use allfold_trace::{Pattern, escaped};
use clap::Parser;
use eframe::egui_wgpu::WgpuSetup;

/// Shows whether transfers overlapped with compute, and what every rank was waiting for.
///
/// Opens the traces of allfold (record one with ALLFOLD_TRACE=run.json or --trace run.json),
/// PyTorch, JAX, rocprofv3 and Nsight Systems. With no file, it offers a sample.
#[derive(Debug, Parser)]
#[command(version)]
struct Arguments {
    /// The traces of one run. A folder stands for the traces in it
    #[arg(value_name = "FILE or FOLDER")]
    paths: Vec<PathBuf>,
    /// Keep reading as the files grow
    #[arg(long, requires = "paths")]
    follow: bool,
    /// An earlier run, as a file or folder, to compare against
    #[arg(long, value_name = "FILE", requires = "paths")]
    compare: Option<PathBuf>,
    /// Count the kernels whose names match this regular expression as communication too
    #[arg(long, value_name = "REGEX")]
    comm: Option<Pattern>,
    /// Write a picture of the window and exit. Needs no display
    #[arg(long, value_name = "OUT.png")]
    screenshot: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    /// The user's to put right.
    #[error("{0}")]
    Input(String),
    #[error("{0}")]
    Failed(String),
}

struct Window {
    app: App,
    title: String,
}

impl eframe::App for Window {
    fn ui(&mut self, ui: &mut egui::Ui, _: &mut eframe::Frame) {
        self.app.ui(ui);
        let title = self.app.title();
        if title != self.title {
            self.title = title.clone();
            ui.ctx()
                .send_viewport_cmd(egui::ViewportCommand::Title(title));
        }
    }
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    forget_stale_runtime_folder();
    let arguments = Arguments::try_parse().unwrap_or_else(|error| {
        // clap quotes an argument as it is, so it words its error from escaped ones.
        let safe = std::env::args_os().map(|argument| escaped(argument.display()));
        Arguments::try_parse_from(safe)
            .err()
            .unwrap_or(error)
            .exit()
    });
    let Err(error) = run(arguments) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {}", escaped(&error));
    ExitCode::from(match error {
        Error::Failed(_) => 1,
        Error::Input(_) => 2,
    })
}

/// A lavapipe that is built without memfd crashes if it can't make a file in `XDG_RUNTIME_DIR`.
/// With the variable unset it uses `/tmp`.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "changes the environment")]
fn forget_stale_runtime_folder() {
    if std::env::var_os("XDG_RUNTIME_DIR").is_some_and(|it| tempfile::tempfile_in(it).is_err()) {
        // SAFETY: `main` calls this first, so there is no other thread to read the environment.
        unsafe { std::env::remove_var("XDG_RUNTIME_DIR") };
    }
}

fn run(arguments: Arguments) -> Result<(), Error> {
    let follows = arguments.follow && arguments.screenshot.is_none();
    // A followed file may be yet to come.
    let needed = arguments.paths.iter().filter(|_| !follows);
    allfold_trace::check_paths(&Vec::from_iter(needed.chain(&arguments.compare)))
        .map_err(|error| Error::Input(error.to_string()))?;
    let mut app = App::new(match arguments.screenshot {
        Some(_) => Recent::default(),
        None => Recent::of_user(),
    });
    app.set_pattern(arguments.comm);
    if follows {
        app.open(Source::Followed(arguments.paths));
    } else if !arguments.paths.is_empty() {
        app.open(Source::Files(arguments.paths));
    }
    if let Some(baseline) = arguments.compare {
        app.compare(Source::Files(vec![baseline]));
    }
    match arguments.screenshot {
        Some(out) => screenshot::write(app, &out),
        None => open_window(app),
    }
}

fn open_window(app: App) -> Result<(), Error> {
    let mut options = eframe::NativeOptions {
        viewport: egui::ViewportBuilder::default()
            .with_app_id("allfold-profiler")
            .with_icon(icon())
            .with_inner_size(screenshot::SIZE)
            .with_min_inner_size([900.0, 560.0]),
        ..Default::default()
    };
    if let WgpuSetup::CreateNew(setup) = &mut options.wgpu_options.wgpu_setup {
        setup.native_adapter_selector = Some(Arc::new(adapter::choose));
    }
    let create: eframe::AppCreator = Box::new(|creation| {
        install_theme(&creation.egui_ctx);
        Ok(Box::new(Window {
            app,
            title: String::new(),
        }))
    });
    eframe::run_native("allfold-profiler", options, create).map_err(|cause| {
        Error::Failed(format!(
            "cannot open a window: {cause}. \
            With no display, use --screenshot OUT.png or `allfold trace summary FILE`."
        ))
    })
}
