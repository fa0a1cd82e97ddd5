//! The command's side: what a job has carried, and which of its faults have fired.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::Ordering::Acquire;

use rustix::io::{Errno, Result};
use softverbs_model::injection::Injection;
use softverbs_os::arena::Arena;
use softverbs_os::socket::{LocalConnection, LocalListener, SocketName};
use zerocopy::FromBytes;

use super::{News, Traffic};
use crate::arena::{Header, VERSION};

#[derive(Debug)]
pub struct Tally {
    listener: LocalListener,
    /// Those whose message has not come yet.
    calls: Vec<LocalConnection>,
    /// Those of the devices that are open.
    arenas: Vec<Arena>,
    pub has_opened: bool,
    /// The bytes that each device has sent and received, once it has carried a message.
    traffic: HashMap<u64, [u64; 2]>,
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
            traffic: HashMap::new(),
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
            self.hear(call);
        }
        while let Ok(Some(call)) = self.listener.accept() {
            self.hear(call);
        }
        for arena in std::mem::take(&mut self.arenas) {
            self.read(arena);
        }
    }

    /// As [`Tally::update`], and also counts the traffic of the devices that are still open.
    pub fn finish(&mut self) {
        self.update();
        for arena in std::mem::take(&mut self.arenas) {
            self.add_traffic(Traffic::of(&arena));
        }
    }

    pub fn has_carried(&self) -> bool {
        !self.traffic.is_empty()
    }

    /// The greater of all bytes sent and all bytes received. A job may hold both ends of a connection.
    pub fn bytes(&self) -> u64 {
        let sum = |at: usize| {
            self.traffic
                .values()
                .map(|it| it[at])
                .fold(0, u64::saturating_add)
        };
        sum(0).max(sum(1))
    }

    fn add_traffic(&mut self, traffic: Option<Traffic>) {
        if let Some(Traffic {
            device,
            sent,
            received,
        }) = traffic
        {
            let known = self.traffic.entry(device).or_default();
            *known = [known[0].max(sent), known[1].max(received)];
        }
    }

    fn hear(&mut self, call: LocalConnection) {
        let mut buffer = [0; 1 + Injection::MAX_LEN];
        match call.receive(&mut buffer) {
            Err(Errno::AGAIN) => self.calls.push(call),
            Ok(([news, body @ ..], _)) if *news == News::Carried as u8 => {
                self.add_traffic(Traffic::read_from_bytes(body).ok());
            }
            Ok(([news, text @ ..], files)) => {
                match str::from_utf8(text).ok().and_then(|text| text.parse().ok()) {
                    Some(injection) if *news == News::Armed as u8 => self.add_armed(injection),
                    Some(injection) => _ = self.fired.insert(injection.fingerprint()),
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
        match is_final {
            true => self.add_traffic(Traffic::of(&arena)),
            false => self.arenas.push(arena),
        }
    }
}
