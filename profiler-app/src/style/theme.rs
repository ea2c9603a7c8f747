//! Colours and type.
//!
//! The hues follow Okabe and Ito's palette, which stays distinct under the common kinds of colour
//! blindness. Work is saturated and everything around it is grey.

use std::sync::{Arc, LazyLock};

use allfold_trace::{Cause, FindingKind, Kind, Part};
use egui::ecolor::HsvaGamma;
use egui::epaint::text::VariationCoords;
use egui::{
    Color32, Context, FontData, FontDefinitions, FontFamily, FontId, IconData, Margin, Rect,
    Shadow, Stroke, Style, TextStyle, Theme, pos2, vec2,
};

/// Every colour of one theme.
#[derive(Debug)]
pub(crate) struct Palette {
    /// Behind the timeline.
    pub(crate) canvas: Color32,
    /// Behind bars and panels.
    pub(crate) panel: Color32,
    /// Cards, headers and buttons.
    pub(crate) raised: Color32,
    pub(crate) hover: Color32,
    pub(crate) line: Color32,
    pub(crate) grid: Color32,
    pub(crate) text: Color32,
    pub(crate) weak: Color32,
    pub(crate) accent: Color32,
    pub(crate) compute: Color32,
    pub(crate) comm: Color32,
    pub(crate) copy: Color32,
    pub(crate) hidden: Color32,
    pub(crate) exposed: Color32,
    /// Waiting for another rank.
    pub(crate) waiting: Color32,
    pub(crate) call: Color32,
    pub(crate) host: Color32,
    pub(crate) relay: Color32,
}

const fn rgb(hex: u32) -> Color32 {
    Color32::from_rgb((hex >> 16) as u8, (hex >> 8) as u8, hex as u8)
}

const DARK: Palette = Palette {
    canvas: rgb(0x0e1116),
    panel: rgb(0x14181f),
    raised: rgb(0x1b2029),
    hover: rgb(0x262d39),
    line: rgb(0x2a313d),
    grid: rgb(0x191e26),
    text: rgb(0xe6e9ef),
    weak: rgb(0x939cad),
    accent: rgb(0x7cb8ff),
    compute: rgb(0x56a8e9),
    comm: rgb(0xd98cb8),
    copy: rgb(0xf0b445),
    hidden: rgb(0x2fc79b),
    exposed: rgb(0xee6a36),
    waiting: rgb(0xa99bf5),
    call: rgb(0x4a5578),
    host: rgb(0x39424f),
    relay: rgb(0x8590a2),
};

const LIGHT: Palette = Palette {
    canvas: rgb(0xffffff),
    panel: rgb(0xf5f6f8),
    raised: rgb(0xffffff),
    hover: rgb(0xe8ebf0),
    line: rgb(0xd9dde4),
    grid: rgb(0xeff1f4),
    text: rgb(0x1a1f29),
    weak: rgb(0x5d6675),
    accent: rgb(0x1a66c7),
    compute: rgb(0x5aa9e6),
    comm: rgb(0xd786b3),
    copy: rgb(0xefb03a),
    hidden: rgb(0x00966e),
    exposed: rgb(0xdc5a20),
    waiting: rgb(0x6c56d6),
    call: rgb(0xbcc5e4),
    host: rgb(0xd3d8e0),
    relay: rgb(0x98a2b3),
};

impl Palette {
    pub(crate) fn of(ui: &egui::Ui) -> &'static Self {
        if ui.visuals().dark_mode {
            &DARK
        } else {
            &LIGHT
        }
    }

    pub(crate) fn kind(&self, kind: Kind) -> Color32 {
        match kind {
            Kind::Compute => self.compute,
            Kind::Comm => self.comm,
            Kind::Copy => self.copy,
            Kind::Fill | Kind::Marker => self.relay,
            Kind::Call | Kind::Batch | Kind::Launch => self.call,
            Kind::Relay | Kind::Host | Kind::Annotation => self.host,
        }
    }

    pub(crate) fn part(&self, part: Part) -> Color32 {
        match part {
            Part::Compute => self.compute,
            Part::Transfer => self.copy,
            Part::Arithmetic => self.comm,
            Part::Relay => self.relay,
            Part::Host => self.call,
        }
    }

    pub(crate) fn cause(&self, cause: Cause) -> Color32 {
        match cause {
            Cause::Host => self.call,
            Cause::Ranks => self.waiting,
            Cause::Collective => self.copy,
            Cause::Queued => self.comm,
            Cause::Unknown => self.relay,
        }
    }

    pub(crate) fn finding(&self, kind: FindingKind) -> Color32 {
        match kind {
            FindingKind::LateRank(_) | FindingKind::UnevenRanks => self.waiting,
            FindingKind::HostBound | FindingKind::Gap | FindingKind::Idle => self.accent,
            _ => self.exposed,
        }
    }

    /// `colour` at `strength`, from 0 to 1, over the canvas.
    pub(crate) fn faded(&self, colour: Color32, strength: f32) -> Color32 {
        self.canvas.lerp_to_gamma(colour, strength)
    }

    /// Three staggered spans, in a square of side `size` at the origin.
    pub(crate) fn logo(&self, size: f32) -> [(Rect, Color32); 3] {
        let bar = |x, y, width| Rect::from_min_size(pos2(x, y), vec2(width, 0.23)) * size;
        [
            (bar(0.0, 0.06, 0.7), self.compute),
            (bar(0.25, 0.39, 0.75), self.copy),
            (bar(0.1, 0.72, 0.5), self.hidden),
        ]
    }

    pub(crate) fn hairline(&self) -> Stroke {
        Stroke::new(1.0, self.line)
    }
}

/// A colour for a name that is readable in both themes. Hues that are close differ in depth too.
pub(crate) fn name_colour(hash: u16) -> Color32 {
    const COUNT: u16 = 360;
    // A frame asks for thousands, and each conversion takes several powers.
    static COLOURS: LazyLock<Vec<Color32>> = LazyLock::new(|| {
        let colour = |index: u16| {
            let (h, depth) = (f32::from(index) / f32::from(COUNT), f32::from(index % 3));
            let (s, v) = (0.5 + 0.14 * depth, 0.9 - 0.09 * depth);
            HsvaGamma { h, s, v, a: 1.0 }.into()
        };
        (0..COUNT).map(colour).collect()
    });
    COLOURS[usize::from(hash % COUNT)]
}

/// The colour of text that is readable on `fill`.
pub(crate) fn ink_on(fill: Color32) -> Color32 {
    if fill.intensity() > 0.48 {
        DARK.canvas
    } else {
        DARK.text
    }
}

pub(crate) fn regular(size: f32) -> FontId {
    FontId::proportional(size)
}

pub(crate) fn strong(size: f32) -> FontId {
    FontId::new(size, FontFamily::Name("strong".into()))
}

/// The window's icon.
pub fn icon() -> IconData {
    const SIDE: u32 = 64;
    let bars = DARK.logo(SIDE as f32);
    let pixel = |index| {
        let at = pos2((index % SIDE) as f32 + 0.5, (index / SIDE) as f32 + 0.5);
        let bar = bars.iter().find(|bar| bar.0.contains(at));
        bar.map_or([0; 4], |bar| bar.1.to_array())
    };
    IconData {
        rgba: (0..SIDE * SIDE).flat_map(pixel).collect(),
        width: SIDE,
        height: SIDE,
    }
}

/// Gives a context the app's fonts and styles. Call it before the first frame.
pub fn install_theme(ctx: &Context) {
    let mut fonts = FontDefinitions::empty();
    for (name, weight, family) in [
        ("regular", 420.0, FontFamily::Proportional),
        ("strong", 600.0, strong(0.0).family),
    ] {
        let mut font = FontData::from_static(damascene_fonts_inter::INTER_VARIABLE);
        font.tweak.coords = VariationCoords::new([(b"wght", weight)]);
        fonts.font_data.insert(name.into(), Arc::new(font));
        fonts.families.insert(family, vec![name.into()]);
    }
    (fonts.families).insert(FontFamily::Monospace, vec!["regular".into()]);
    ctx.set_fonts(fonts);
    ctx.add_font_provider(Arc::new(super::fonts::system_font_for));
    ctx.style_mut_of(Theme::Dark, |style| apply(&DARK, style));
    ctx.style_mut_of(Theme::Light, |style| apply(&LIGHT, style));
}

fn apply(palette: &Palette, style: &mut Style) {
    for text in [TextStyle::Body, TextStyle::Button] {
        style.text_styles.insert(text, regular(13.0));
    }
    style.spacing.item_spacing = vec2(8.0, 6.0);
    style.spacing.button_padding = vec2(10.0, 5.0);
    style.spacing.menu_margin = Margin::same(8);
    style.spacing.tooltip_width = 420.0;
    style.interaction.selectable_labels = false;
    style.interaction.tooltip_delay = 0.25;

    let visuals = &mut style.visuals;
    visuals.panel_fill = palette.panel;
    visuals.window_fill = palette.raised;
    visuals.window_stroke = palette.hairline();
    visuals.extreme_bg_color = palette.canvas;
    visuals.weak_text_color = Some(palette.weak);
    visuals.hyperlink_color = palette.accent;
    visuals.selection.bg_fill = palette.faded(palette.accent, 0.25);
    visuals.selection.stroke = Stroke::new(1.0, palette.accent);
    visuals.menu_corner_radius = 8.into();
    visuals.popup_shadow = Shadow {
        offset: [0, 4],
        blur: 16,
        spread: 0,
        color: Color32::from_black_alpha(if visuals.dark_mode { 110 } else { 30 }),
    };
    let widgets = &mut visuals.widgets;
    for (widget, fill) in [
        (&mut widgets.noninteractive, palette.panel),
        (&mut widgets.inactive, palette.raised),
        (&mut widgets.hovered, palette.hover),
        (&mut widgets.active, palette.line),
        (&mut widgets.open, palette.hover),
    ] {
        widget.weak_bg_fill = fill;
        widget.bg_stroke = palette.hairline();
        widget.fg_stroke = Stroke::new(1.0, palette.text);
        widget.corner_radius = 6.into();
        widget.expansion = 0.0;
    }
}
