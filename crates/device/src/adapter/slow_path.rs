//! The reasons why a device's requests must take the slow path. They share one word, so that a post pays
//! one load for them all.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::Settings;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SlowPathReason: u8 {
        const SHAKE = 1;
        const FAULT = 1 << 1;
    }
}

/// While there is any reason, each request goes through its send queue's intake, and none runs inside its
/// post.
#[derive(Debug, Default)]
pub struct SlowPath(AtomicU8);

impl SlowPath {
    pub fn new(settings: &Settings) -> Self {
        let slow_path = Self::default();
        slow_path.set(SlowPathReason::SHAKE, settings.shakes);
        slow_path
    }

    #[inline(always)]
    pub fn get(&self) -> SlowPathReason {
        SlowPathReason::from_bits_retain(self.0.load(Relaxed))
    }

    pub fn set(&self, reason: SlowPathReason, is_on: bool) {
        match is_on {
            true => self.0.fetch_or(reason.bits(), Relaxed),
            false => self.0.fetch_and(!reason.bits(), Relaxed),
        };
    }
}
