//! Grants: the descriptors that let a peer reach a process's memory.
//!
//! A process gives its grant when its program connects a QP to the peer, and repeats it on request.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use rustix::io::Errno;
use softverbs_model::Result;
use softverbs_os::sharing::PageFile;
use softverbs_os::socket::Files;
use softverbs_os::thread_state::ThreadId;
use softverbs_os::{Doing, lock, log};

use super::{ANSWER_TIMEOUT, Message, Peer, PeerAccess, State};
use crate::arena::Header;
use crate::link::Links;

#[derive(Debug, Default)]
pub(super) struct Grants {
    /// Whether the peer has been given ours.
    is_given: bool,
    /// Whether the peer's is to be asked for.
    is_wanted: bool,
    /// The earliest time to ask for it again.
    next_request: Option<Instant>,
}

impl Peer {
    /// Gives it a way to our memory, unless that has been done. The program has connected a QP to it.
    pub fn grant(&self) {
        let is_other = (self.access.get()).is_none_or(|access| !access.memory.is_own());
        if is_other && !std::mem::replace(&mut lock(&self.state).grants.is_given, true) {
            self.send_grant();
        }
    }

    /// Sends the grant, if it has been given.
    pub fn send_grant(&self) {
        if let Some(links) = self.links().filter(|_| lock(&self.state).grants.is_given) {
            let shares_pages = links.fabric.shares_pages.load(SeqCst);
            self.send(Message::Grant { shares_pages });
        }
    }

    /// Whether [`Message::Withheld`] may yet come in place of its grant, since we have changed our user.
    #[inline]
    pub fn may_withhold(&self) -> bool {
        self.lacks_grant() && !self.is_of_this_user()
    }

    /// Whether it has sent its arena, and no grant.
    #[inline]
    fn lacks_grant(&self) -> bool {
        (self.access.get()).is_some_and(|access| access.pages.get().is_none())
    }

    /// Asks for its grant, which the owner of an XRC SRQ has no connection of its own to give with.
    #[inline]
    pub(in crate::link::shm) fn request_grant(&self) {
        if self.lacks_grant()
            && !self.has_left()
            && let Some(links) = self.links()
        {
            let state = &mut *lock(&self.state);
            state.grants.is_wanted = true;
            if self.queue_grant_request(&links, state) {
                self.flush(&links, state);
            }
        }
    }

    /// Returns whether it has put a request in the outbox. For one that is not due yet it sets the alarm.
    pub(super) fn queue_grant_request(&self, links: &Links, state: &mut State) -> bool {
        if !state.grants.is_wanted {
            return false;
        }
        let now = Instant::now();
        if let Some(time) = state.grants.next_request.filter(|time| *time > now) {
            (state.alarm).set(&links.device.engine, time, self.this.clone());
            return false;
        }
        state.grants.is_wanted = false;
        state.grants.next_request = Some(now + ANSWER_TIMEOUT);
        state.outbox.push_back((Message::GrantWanted, None));
        true
    }

    /// Takes its grant. One for which this process has no room is asked for again.
    pub(super) fn granted(
        &self,
        links: &Links,
        state: &mut State,
        shares_pages: bool,
        files: Files,
    ) {
        if let Some(access) = self.access.get() {
            let taken = access.take_grant(shares_pages, files);
            state.grants.is_wanted = taken.is_err();
            if let Err(error) = taken {
                links.device.log().warn(log::kind(error.dedup_key()), error);
            }
        }
        state.heard(links);
    }
}

impl PeerAccess {
    fn take_grant(&self, shares_pages: bool, files: Files) -> Result<()> {
        let mut files = files.into_iter();
        let file = (files.next().ok_or(Errno::MFILE)).doing("take a peer's descriptors")?;
        let pages = match self.pages.get() {
            Some(pages) => pages,
            None => {
                let attached = PageFile::attach(&file)?;
                self.pages.get_or_init(|| Arc::new(attached))
            }
        };
        if shares_pages {
            pages.keep(file);
        }
        let engine = self.arena.header::<Header>().engine.load(Relaxed);
        self.memory.grant(files, ThreadId(engine));
        Ok(())
    }
}
