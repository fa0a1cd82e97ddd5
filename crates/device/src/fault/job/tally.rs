//! The command's side: what a job has carried, and which of its faults have fired.

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::Ordering::Acquire;

use rustix::io::{Errno, Result};
use softverbs_model::injection::Injection;
use softverbs_os::arena::Arena;
use softverbs_os::socket::{LocalConnection, LocalListener, SocketName};

use super::News;
use crate::arena::counters::Counters;
use crate::arena::{Header, VERSION};

#[derive(Debug)]
pub struct Tally {
    listener: LocalListener,
    /// Those whose message has not come yet.
    calls: Vec<LocalConnection>,
    /// Those of the devices that are open.
    arenas: Vec<Arena>,
    pub has_opened: bool,
    pub has_carried: bool,
    pub armed: Vec<Injection>,
    fired: HashSet<u64>,
}

impl Tally {
    pub fn listen(path: &Path) -> Result<Self> {
        Ok(Self {
            listener: LocalListener::bind(&SocketName::at(path)?)?,
            calls: Vec::new(),
            arenas: Vec::new(),
            has_opened: false,
            has_carried: false,
            armed: Vec::new(),
            fired: HashSet::new(),
        })
    }

    pub fn add_armed(&mut self, injection: Injection) {
        if !self.armed.contains(&injection) {
            self.armed.push(injection);
        }
    }

    pub fn has_fired(&self, injection: &Injection) -> bool {
        self.fired.contains(&injection.fingerprint())
    }

    /// Takes in all that has happened so far.
    pub fn update(&mut self) {
        for call in std::mem::take(&mut self.calls) {
            self.set_last_piggybacked(call);
        }
        while let Ok(Some(call)) = self.listener.accept() {
            self.set_last_piggybacked(call);
        }
        for arena in std::mem::take(&mut self.arenas) {
            self.read(arena);
        }
    }

    fn set_last_piggybacked(&mut self, call: LocalConnection) {
        let mut buffer = [0; 1 + Injection::MAX_LEN];
        match call.receive(&mut buffer) {
            Err(Errno::AGAIN) => self.calls.push(call),
            Ok(([news, text @ ..], files)) => {
                match str::from_utf8(text).ok().and_then(|text| text.parse().ok()) {
                    Some(injection) if *news == News::Armed as u8 => self.add_armed(injection),
                    Some(injection) => _ = self.fired.insert(injection.fingerprint()),
                    None if *news == News::Carried as u8 => self.has_carried = true,
                    None => self.has_opened |= *news == News::Opened as u8,
                }
                let arenas = files
                    .into_iter()
                    .filter_map(|file| Arena::attach(file).ok());
                arenas.for_each(|arena| self.read(arena));
            }
            _ => {}
        }
    }

    /// Keeps the arena if more can happen in it.
    fn read(&mut self, arena: Arena) {
        let header = arena.header::<Header>();
        if header.version.load(Acquire) != VERSION {
            return;
        }
        let is_final = header.liveness.is_dead();
        std::sync::atomic::fence(Acquire);
        self.fired
            .extend(header.receive_faults.fired_fingerprints());
        self.has_carried = self.has_carried || Counters::of(&arena).has_carried();
        if !is_final {
            self.arenas.push(arena);
        }
    }
}
