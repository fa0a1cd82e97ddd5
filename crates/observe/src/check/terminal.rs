//! Whether output goes to a terminal, and whether it may have colour.

use std::env;
use std::ffi::OsString;
use std::io::IsTerminal;

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Whether the stream is a terminal that understands escape sequences.
pub fn is_screen(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && variable("TERM").is_some_and(|kind| kind != "dumb")
}

/// A foreground colour, by its ANSI code. Coloured text is also bold.
#[derive(Clone, Copy)]
pub enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
    Blue = 34,
    Cyan = 36,
    Usual = 39,
}

/// Colours text if the stream is a terminal, subject to `NO_COLOR`, `CLICOLOR` and
/// `CLICOLOR_FORCE`.
pub struct Brush {
    has_colour: bool,
}

impl Brush {
    pub fn of(stream: &impl IsTerminal) -> Self {
        let is_usual = is_screen(stream) && variable("CLICOLOR").is_none_or(|value| value != "0");
        let is_wanted = is_usual || variable("CLICOLOR_FORCE").is_some();
        Self {
            has_colour: is_wanted && variable("NO_COLOR").is_none(),
        }
    }

    pub fn paint(&self, colour: Colour, text: &str) -> String {
        match self.has_colour {
            true => format!("\x1b[1;{}m{text}\x1b[0m", colour as u8),
            false => text.into(),
        }
    }
}
