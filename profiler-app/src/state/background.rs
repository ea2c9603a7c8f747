//! Work that takes a pass over a trace, kept out of the frame.

use std::sync::mpsc::{Receiver, TryRecvError, channel};

use egui::Context;

/// A value worked out on another thread from a key. One thread runs at a time, so of keys that
/// change quickly, as a search does while it is typed, only some are worked out, and the last.
#[derive(Debug)]
pub(crate) struct Derived<K, V> {
    /// The key of the running thread, or else of `value`.
    key: Option<K>,
    value: Option<V>,
    running: Option<Receiver<V>>,
}

impl<K, V> Default for Derived<K, V> {
    fn default() -> Self {
        Self {
            key: None,
            value: None,
            running: None,
        }
    }
}

impl<K: PartialEq + Clone + Send + 'static, V: Send + 'static> Derived<K, V> {
    /// Brings the value closer to that of `key`. `None` wants no value.
    pub(crate) fn request(
        &mut self,
        ctx: &Context,
        key: Option<K>,
        work: impl FnOnce(K) -> V + Send + 'static,
    ) {
        let Some(key) = key else {
            *self = Self::default();
            return;
        };
        match self.running.as_ref().map(Receiver::try_recv) {
            Some(Err(TryRecvError::Empty)) => return,
            Some(result) => (self.value, self.running) = (result.ok(), None),
            None => {}
        }
        if self.key.as_ref() != Some(&key) {
            let (sender, receiver) = channel();
            (self.key, self.running) = (Some(key.clone()), Some(receiver));
            let ctx = ctx.clone();
            std::thread::spawn(move || {
                _ = sender.send(work(key));
                ctx.request_repaint();
            });
        }
    }

    /// The newest value, which is that of an earlier key while it is busy.
    pub(crate) fn get(&self) -> Option<&V> {
        self.value.as_ref()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.running.is_some()
    }
}
