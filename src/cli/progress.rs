//! A progress line. It is shown only on a terminal, and only for work that takes long.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use softverbs_observe::check::terminal::is_screen;

const DELAY: Duration = Duration::from_millis(500);
const PERIOD: Duration = Duration::from_millis(100);
const CLEAR_LINE: &str = "\r\x1b[K";

/// The line is erased when this is dropped.
pub struct Progress {
    due: Option<Instant>,
    is_shown: bool,
}

impl Progress {
    pub fn start() -> Self {
        Self {
            due: is_screen(&io::stderr()).then(|| Instant::now() + DELAY),
            is_shown: false,
        }
    }

    /// Cheap enough to call at every step. `text` should fit a narrow terminal.
    pub fn show(&mut self, text: impl Display) {
        if self.due.is_some_and(|due| due <= Instant::now()) {
            (self.due, self.is_shown) = (Some(Instant::now() + PERIOD), true);
            let _ = io::stderr().write_all(format!("{CLEAR_LINE}softverbs: {text}").as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            let _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
        }
    }
}
