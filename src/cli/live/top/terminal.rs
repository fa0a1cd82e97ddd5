//! Puts the terminal in raw mode for `top`, and restores it on exit, also after a signal or a panic.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::{DefaultTerminal, Frame};
use rustix::event::{PollFd, PollFlags};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::low_level::emulate_default_handler;

/// A signal that comes just before a wait is noticed after this long at most.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

pub enum Input {
    Timeout,
    /// Moves the selection down by this many rows, or up if it is negative.
    Move(isize),
    Redraw,
    Quit,
}

pub struct Screen {
    terminal: Option<DefaultTerminal>,
    /// The last signal that has not been dealt with, or 0.
    signal: Arc<AtomicUsize>,
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let mut screen = Self {
            terminal: None,
            signal: Arc::default(),
        };
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP] {
            signal_hook::flag::register_usize(signal, Arc::clone(&screen.signal), signal as usize)?;
        }
        screen.terminal = Some(ratatui::try_init()?);
        Ok(screen)
    }

    fn leave(&mut self) {
        if let Some(mut terminal) = self.terminal.take() {
            // ratatui's `drop` would try this again, and print an error if the terminal has hung up.
            let _ = terminal.show_cursor();
            std::mem::forget(terminal);
        }
        let _ = ratatui::try_restore();
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame<'_>)) -> io::Result<()> {
        let drawn = self.terminal.as_mut().map(|terminal| terminal.draw(draw));
        drawn.transpose().map(drop)
    }

    pub fn wait(&mut self, until: Instant) -> io::Result<Input> {
        let mut sleep = Duration::ZERO;
        loop {
            // crossterm's own wait is not interrupted by signals, and spins if the terminal has hung up.
            let stdin = io::stdin();
            let mut polled = [PollFd::new(&stdin, PollFlags::IN)];
            let _ = rustix::event::poll(&mut polled, sleep.try_into().ok().as_ref());
            if polled[0].revents().intersects(!PollFlags::IN) {
                return Ok(Input::Quit);
            }
            match self.signal.swap(0, Relaxed) {
                0 => {}
                signal => return self.handle_signal(signal as i32),
            }
            if event::poll(Duration::ZERO)? {
                return match event::read()? {
                    Event::Key(key) => self.press(key),
                    _ => Ok(Input::Redraw),
                };
            }
            match until.checked_duration_since(Instant::now()) {
                Some(left) => sleep = left.min(LONGEST_WAIT),
                None => return Ok(Input::Timeout),
            }
        }
    }

    fn press(&mut self, key: KeyEvent) -> io::Result<Input> {
        let has_control = key.modifiers.contains(KeyModifiers::CONTROL);
        Ok(match key.code {
            KeyCode::Char('c') if has_control => Input::Quit,
            KeyCode::Char('z') if has_control => return self.handle_signal(SIGTSTP),
            KeyCode::Char('q') | KeyCode::Esc => Input::Quit,
            KeyCode::Char('k') | KeyCode::Up => Input::Move(-1),
            KeyCode::Char('j') | KeyCode::Down => Input::Move(1),
            KeyCode::PageUp => Input::Move(-10),
            KeyCode::PageDown => Input::Move(10),
            KeyCode::Home => Input::Move(isize::MIN),
            KeyCode::End => Input::Move(isize::MAX),
            _ => Input::Redraw,
        })
    }

    /// Restores the terminal, and lets the signal end or suspend the process.
    fn handle_signal(&mut self, signal: i32) -> io::Result<Input> {
        self.leave();
        emulate_default_handler(signal)?;
        self.terminal = Some(ratatui::try_init()?);
        Ok(Input::Redraw)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.leave();
    }
}
