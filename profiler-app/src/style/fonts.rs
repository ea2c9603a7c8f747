//! The system's fonts, for the characters that the app's own lacks.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use egui::epaint::text::{FontInsert, FontPriority, InsertFontFamily};
use egui::{FallbackRequest, FontData};
use fontdb::{Database, FaceInfo, ID, Style, Weight};
use skrifa::{FontRef, MetadataProvider};

/// The installed faces, the most ordinary first. They are listed at the first need.
static FACES: LazyLock<(Database, Vec<ID>)> = LazyLock::new(|| {
    let mut database = Database::new();
    database.load_system_fonts();
    let mut faces = Vec::from_iter(database.faces());
    faces.sort_by_key(|&face| (oddness(face), &face.post_script_name));
    let order = faces.into_iter().map(|face| face.id).collect();
    (database, order)
});

/// The faces that are in use, so that regular and strong text share one copy.
static LOADED: LazyLock<Mutex<HashMap<ID, FontData>>> = LazyLock::new(Mutex::default);

fn oddness(face: &FaceInfo) -> impl Ord + use<> {
    (
        face.style != Style::Normal,
        face.weight.0.abs_diff(Weight::NORMAL.0),
        face.monospaced,
        !face.post_script_name.contains("Sans"),
    )
}

/// A face that can draw the character. egui asks once for each.
pub(super) fn system_font_for(request: &FallbackRequest<'_>) -> Option<FontInsert> {
    let character = request
        .cluster
        .chars()
        .next()
        .filter(|it| !it.is_control())?;
    let draws_it = |bytes: &[u8], index| {
        let font = FontRef::from_index(bytes, index).ok()?;
        font.outline_glyphs()
            .get(font.charmap().map(character)?)
            .map(drop)
    };
    let (database, order) = &*FACES;
    let &id =
        (order.iter()).find(|&&id| database.with_face_data(id, draws_it).flatten().is_some())?;
    let mut loaded = LOADED.lock().ok()?;
    let read =
        |bytes: &[u8], index| FontData::from_blob(std::sync::Arc::new(bytes.to_vec()), index);
    let data = (loaded.get(&id).cloned()).or_else(|| database.with_face_data(id, read))?;
    loaded.insert(id, data.clone());
    Some(FontInsert {
        name: format!("system {id}"),
        data,
        families: vec![InsertFontFamily {
            family: request.family.clone(),
            priority: FontPriority::Lowest,
        }],
    })
}
