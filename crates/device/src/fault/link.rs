//! What faults do to the bytes that leave the port.

use std::time::{Duration, Instant};

use softverbs_model::injection::{FaultEffect, Injection};

use super::rule::ArmedFault;
use super::{FaultPoints, Injector, Subject};

/// What injected faults do to one packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Impairment {
    pub is_dropped: bool,
    pub is_duplicated: bool,
    /// It changes places with the next.
    pub is_reordered: bool,
    /// A random number, which says what bit to flip.
    pub corruption: Option<u64>,
    /// How long to hold it back. A latency and a bandwidth limit keep packets in order.
    pub delay: Duration,
    /// The part of the delay that a bandwidth limit causes, by this packet and those before it.
    pub queueing: Duration,
}

impl Injector {
    /// Whether any armed fault acts on packets.
    #[inline]
    pub fn impairs_packets(&self) -> bool {
        self.awaits(FaultPoints::PACKETS)
    }

    /// Counts a packet of `len` bytes that is about to leave, and returns what the faults do to it.
    pub fn impair(&self, subject: &Subject, len: usize, now: Instant) -> Impairment {
        if self.drops_traffic() {
            return Impairment {
                is_dropped: true,
                ..Impairment::default()
            };
        }
        let [queueing, latency] = self.transit(subject, len as u64, now);
        let mut outcome = Impairment {
            delay: queueing + latency,
            queueing,
            ..Impairment::default()
        };
        let concerns = |injection: &Injection| injection.effect.needs_wire();
        self.offer(subject, concerns, |rule| {
            match rule.injection.effect {
                FaultEffect::Drop => outcome.is_dropped = true,
                FaultEffect::Duplicate => outcome.is_duplicated = true,
                FaultEffect::Reorder => outcome.is_reordered = true,
                FaultEffect::Corrupt => {
                    outcome.corruption = Some(rule.seed.rng(!rule.seen).next_u64())
                }
                FaultEffect::Delay(time) => outcome.delay += time,
                _ => return false,
            }
            true
        });
        outcome
    }

    /// How long `len` bytes take to arrive, behind those that the link was given before.
    pub(super) fn transit_time(&self, subject: &Subject, len: u64, now: Instant) -> Duration {
        self.transit(subject, len, now).into_iter().sum()
    }

    /// The two parts of the transit time: the wait for the bandwidth limit, and the latency.
    fn transit(&self, subject: &Subject, len: u64, now: Instant) -> [Duration; 2] {
        let (mut latency, mut queueing) = (Duration::ZERO, Duration::ZERO);
        let concerns = |injection: &Injection| {
            matches!(
                injection.effect,
                FaultEffect::Latency(_) | FaultEffect::Bandwidth(_)
            )
        };
        self.offer(subject, concerns, |rule| {
            match rule.injection.effect {
                FaultEffect::Bandwidth(rate) => queueing = queueing.max(rule.carry(len, rate, now)),
                FaultEffect::Latency(time) => latency += time,
                _ => return false,
            }
            true
        });
        [queueing, latency]
    }
}

impl ArmedFault {
    /// Takes up the link for `len` bytes at `rate` bits a second, and says how soon they are through.
    fn carry(&mut self, len: u64, rate: u64, now: Instant) -> Duration {
        let start = self.busy_until.map_or(now, |busy| busy.max(now));
        let time = Duration::from_secs_f64(len as f64 * 8.0 / rate as f64);
        *self.busy_until.insert(start + time) - now
    }
}
