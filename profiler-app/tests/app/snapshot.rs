//! Holds what a frame says, line by line, to a file in `snapshots`.
//!
//! Pixels differ between drivers and words do not. `UPDATE_SNAPSHOTS=1` rewrites the files.

use std::collections::BTreeMap;
use std::path::Path;

use egui::Shape;

use crate::driver::Driver;

impl Driver {
    /// The texts of the last frame that can be seen, with those of one height on one line.
    pub(crate) fn screen(&self) -> String {
        let mut lines = BTreeMap::<i32, Vec<_>>::new();
        for clipped in &self.harness.output().shapes {
            if let Shape::Text(text) = &clipped.shape
                && let rect = text.galley.rect.translate(text.pos.to_vec2())
                && clipped.clip_rect.contains(rect.center())
                && !text.galley.text().is_empty()
            {
                let line = lines.entry(rect.center().y.round() as i32).or_default();
                line.push((rect.left() as i32, text.galley.text().to_owned()));
            }
        }
        let (mut joined, mut last_y) = (Vec::<Vec<_>>::new(), i32::MIN);
        for (y, texts) in lines {
            match joined.last_mut().filter(|_| y < last_y + 4) {
                Some(line) => line.extend(texts),
                None => (last_y, ()) = (y, joined.push(texts)),
            }
        }
        let line = |mut texts: Vec<(i32, String)>| {
            texts.sort();
            Vec::from_iter(texts.into_iter().map(|text| text.1)).join(" | ") + "\n"
        };
        joined.into_iter().map(line).collect()
    }

    #[track_caller]
    pub(crate) fn assert_says(&self, words: &str) {
        let screen = self.screen();
        assert!(screen.contains(words), "no {words:?} in\n{screen}");
    }

    #[track_caller]
    pub(crate) fn snapshot(&mut self, name: &str) {
        self.harness.remove_cursor();
        self.harness.run_steps(30);
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/app/snapshots");
        let (path, screen) = (folder.join(format!("{name}.txt")), self.screen());
        if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
            std::fs::write(&path, &screen).unwrap();
        }
        let kept = std::fs::read_to_string(&path).unwrap().replace('\r', "");
        assert!(
            kept == screen,
            "{name} is now\n{screen}\nIf that is right, run with UPDATE_SNAPSHOTS=1"
        );
    }
}
