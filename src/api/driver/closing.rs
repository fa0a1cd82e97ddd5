//! How a [`Connection`](crate::Connection) ends.
//!
//! A CM disconnection does not say whether messages were lost: the peer may have closed, aborted or
//! died. So two `Connection`s send each other a *marker* after their last message, which is an empty
//! send with reserved immediate data. A disconnection without a marker is an error.
//!
//! A connection that is dropped *lingers*: the monitor thread finishes its sends and then
//! disconnects, as a kernel does for a closed TCP socket.

use std::time::Duration;

use super::Queues;
use super::exit::ExitDelay;
use crate::api::monitor::Timer;
use crate::api::work::Action;
use crate::api::{Completion, Error, Operation, Request, Result};

/// How long a dropped connection waits for the peer to take its messages, before it aborts.
const LINGER_TIMEOUT: Duration = Duration::from_secs(60);

/// The values are the immediate data. Programs of different releases exchange them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum Marker {
    /// The sender will send no more messages, and still receives.
    Finish = 0xffff_fff0,
    /// The sender is about to disconnect.
    Close = 0xffff_fff1,
}

impl Marker {
    fn from_immediate(immediate: u32) -> Option<Self> {
        let mut all = [Self::Finish, Self::Close].into_iter();
        all.find(|marker| *marker as u32 == immediate)
    }
}

#[derive(Default)]
pub(super) struct Closing {
    /// Whether the peer sends and understands markers.
    pub has_markers: bool,
    /// How far the program has closed this end.
    wanted: Option<Marker>,
    posted: Option<Marker>,
    /// Whether the peer's last message has arrived.
    pub peer_has_finished: bool,
    peer_has_closed: bool,
    has_dropped_sender: bool,
    has_dropped_receiver: bool,
    /// Whether messages are thrown away, so that the peer never waits for a receive.
    pub is_discarding: bool,
    /// Set while the connection lingers. The timer keeps the driver alive.
    linger: Option<(Timer, ExitDelay)>,
}

impl Closing {
    pub fn new(has_markers: bool) -> Self {
        Self {
            has_markers,
            ..Self::default()
        }
    }

    /// Refuses a message after this end has sent its last.
    pub fn check_open(&self) -> Result<()> {
        self.wanted.map_or(Ok(()), |_| Err(Error::Disconnected))
    }

    /// Checks a future's request. It `is_message` if it consumes one of the peer's receives.
    pub fn check_request(&self, action: &Action<'_>, is_message: bool) -> Result<()> {
        if let Action::Send(Some(immediate)) = action
            && self.has_markers
            && Marker::from_immediate(*immediate).is_some()
        {
            let reason = "is reserved for the end of a connection";
            return Err(Error::invalid("immediate", reason));
        }
        match is_message || self.wanted == Some(Marker::Close) {
            true => self.check_open(),
            false => Ok(()),
        }
    }

    pub fn stop_lingering(&mut self) {
        self.linger = None;
    }
}

impl Queues {
    /// Starts to close the sending direction or the whole connection.
    pub fn start_closing(&mut self, how: Marker) {
        self.closing.wanted = self.closing.wanted.max(Some(how));
        if how == Marker::Close {
            self.start_discarding();
        }
        self.progress();
    }

    /// The result of closing as far as `how`, once it is known.
    pub fn closing_result(&mut self, how: Marker) -> Option<Result<()>> {
        let flushed = self.flush()?;
        match &self.end {
            None if how == Marker::Close || self.readiness().is_none() => None,
            // A future's request that is still in flight may yet be flushed.
            Some(Error::Disconnected) if !self.requests.is_idle() && !self.is_cq_lost => None,
            None | Some(Error::Disconnected) => Some(flushed),
            Some(reason) => Some(Err(reason.clone())),
        }
    }

    pub fn drop_sender(&mut self) {
        self.closing.has_dropped_sender = true;
        match self.closing.has_dropped_receiver {
            true => self.linger(),
            false => self.start_closing(Marker::Finish),
        }
    }

    pub fn drop_receiver(&mut self) {
        self.closing.has_dropped_receiver = true;
        self.start_discarding();
        if self.closing.has_dropped_sender {
            self.linger();
        }
    }

    fn linger(&mut self) {
        self.start_closing(Marker::Close);
        // The software device has often completed the marker by now.
        self.progress();
        if !self.is_disconnected {
            self.closing.linger = Some((self.start_timer(LINGER_TIMEOUT), ExitDelay::new()));
        }
    }

    fn start_discarding(&mut self) {
        self.closing.is_discarding = true;
        while let Some(message) = self.received.pop_front() {
            self.discard(message);
        }
    }

    /// Acts on a message if it is a marker. Returns whether the program should get the message.
    pub(super) fn is_for_program(&mut self, message: &Completion) -> bool {
        let may_be_marker = self.closing.has_markers && message.operation() == Operation::Receive;
        let immediate = message.immediate().filter(|_| may_be_marker);
        let Some(marker) = immediate.and_then(Marker::from_immediate) else {
            return !self.closing.is_discarding;
        };
        self.closing.peer_has_finished = true;
        if marker == Marker::Close {
            self.closing.peer_has_closed = true;
            self.set_end(Error::Disconnected);
        }
        false
    }

    /// Whether the monitor thread must poll the CQ although no call waits.
    pub(super) fn has_background_work(&self) -> bool {
        !self.is_disconnected && (self.closing.is_discarding || self.has_marker_to_post())
    }

    pub(super) fn has_marker_to_post(&self) -> bool {
        self.closing.has_markers && self.closing.posted < self.closing.wanted && self.end.is_none()
    }

    /// Posts the marker that is due, and disconnects when a close has nothing left to wait for.
    pub(super) fn advance_closing(&mut self) {
        let Some(wanted) = self.closing.wanted.filter(|_| !self.is_disconnected) else {
            return;
        };
        if self.has_marker_to_post() && self.readiness().is_some() {
            self.closing.posted = Some(wanted);
            if let Err(error) = self.post_own(Request::send_with_immediate(&[], wanted as u32)) {
                return self.fail(error);
            }
        }
        let is_idle = self.copying.in_flight == 0 && self.requests.is_idle();
        let is_finished = match self.readiness() {
            None => false,
            Some(Ok(())) => is_idle,
            // A peer that closed first disconnects when its marker is acknowledged. Disconnecting
            // here could flush requests that have arrived, but whose ACKs are still on their way.
            Some(Err(_)) if self.closing.peer_has_closed => {
                is_idle && self.closing.posted == Some(Marker::Close)
            }
            Some(Err(_)) => true,
        };
        if wanted == Marker::Close && is_finished {
            self.fail(Error::Disconnected);
        } else if (self.closing.linger.as_ref()).is_some_and(|(timer, _)| timer.has_fired()) {
            self.fail(Error::TimedOut);
        }
    }
}
