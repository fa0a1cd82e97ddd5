//! Asking a peer's engine for a [store](crate::arena::assist), and making those of peers.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use softverbs_model::KeyUse;
use softverbs_os::pages::MappingProbe;
use softverbs_os::span::GatherList;
use softverbs_os::thread_state::ThreadId;
use softverbs_os::wait::Backoff;

use super::Peer;
use crate::arena::ProcessView;
use crate::arena::assist::{self, Progress};
use crate::arena::owner::Doorbell;
use crate::link::Links;

/// How long a requester spins for an engine that is listening, and yields to one that must wake.
const SPIN: Duration = Duration::from_micros(5);
const YIELD: Duration = Duration::from_micros(300);

/// How long the engine waits for the next request, and the most that it spends on them at a time.
const LINGER: Duration = Duration::from_micros(30);
const TURN: Duration = Duration::from_millis(1);

/// Counts the engine's waits in a row that no request ended. Where it has no core of its own, waiting
/// only keeps the requester or the program from running, so it then waits once in [`RETRY`] times.
#[derive(Debug, Default)]
pub struct Assisting(AtomicU32);

const RETRY: u32 = 64;

impl Peer {
    /// Has the peer, which `host` shows, store `bytes`, at most a cache line. Says whether it did. It
    /// does not if it is stopped, or finds a fault.
    pub fn have_stored(
        &self,
        host: &ProcessView<'_>,
        wanted: &KeyUse,
        bytes: GatherList<'_>,
    ) -> bool {
        let Some((descriptor, links)) = host.dma_descriptor().zip(self.links()) else {
            return false;
        };
        let (assistant, engine) = (
            &host.header().assistant,
            ThreadId(host.header().engine.load(Relaxed)),
        );
        let round = assistant.rounds.load(Relaxed).wrapping_add(1);
        if self.unanswered.load(Relaxed) == round && engine.is_stopped(Duration::MAX) {
            return false;
        }
        assist::ask(descriptor, wanted, bytes);
        if assistant.is_listening.load(SeqCst) == 0 {
            host.ring(Doorbell::Store);
        }
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            match assist::progress(descriptor) {
                Progress::Done => return true,
                Progress::Unserved => return false,
                Progress::Asked | Progress::Claimed if self.is_gone() => return false,
                Progress::Asked | Progress::Claimed => {}
            }
            // The two engines may be asking each other.
            links.make_stores();
            match start.elapsed() {
                waited if waited < SPIN => std::hint::spin_loop(),
                waited if waited < YIELD => rustix::thread::sched_yield(),
                waited if engine.is_stopped(waited) => {
                    if self.unanswered.swap(round, Relaxed) != round {
                        host.ring(Doorbell::Store);
                    }
                    if !assist::withdraw(descriptor) {
                        assist::revoke(descriptor, waited);
                    }
                }
                _ => backoff.sleep(),
            }
        }
    }
}

impl Links {
    /// Answers the doorbell, on the engine's thread.
    pub(crate) fn assist_peers(&self) {
        let (assistant, in_vain) = (&self.device.host().header().assistant, &self.assisting.0);
        assistant.rounds.fetch_add(1, Relaxed);
        self.make_stores();
        if in_vain.fetch_add(1, Relaxed) % RETRY >= 2 {
            return;
        }
        assistant.is_listening.store(1, SeqCst);
        let start = Instant::now();
        let mut last = start;
        while last.elapsed() < LINGER && last - start < TURN {
            if self.make_stores() {
                in_vain.store(0, Relaxed);
                last = Instant::now();
            }
        }
        assistant.is_listening.store(0, SeqCst);
        self.make_stores();
    }

    /// Says whether any was asked for.
    fn make_stores(&self) -> bool {
        let (host, mut were_any) = (self.device.host(), false);
        for (index, descriptor) in self.device.pages.descriptors[..host.dma_slots_used()]
            .iter()
            .enumerate()
        {
            were_any |= assist::serve(descriptor, |wanted, bytes, permit| {
                let host = ProcessView {
                    permit: Some(permit),
                    ..host
                };
                host.is_dma_live(index)
                    && host
                        .check_pages(&mut MappingProbe::default(), &wanted, 0..wanted.len)
                        .is_ok()
                    && host
                        .open(wanted)
                        .and_then(|buffer| buffer.write(0, bytes))
                        .is_ok()
            });
        }
        were_any
    }
}
