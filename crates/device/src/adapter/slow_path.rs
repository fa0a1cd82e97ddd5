//! The reasons why a device's requests cannot take the shortest way. They share one word, so that a
//! post pays one load for them all.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::Settings;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Detour: u8 {
        const SHAKE = 1;
        const FAULT = 1 << 1;
    }
}

/// While there is any, each request joins its queue, and runs from there.
#[derive(Debug, Default)]
pub struct Detours(AtomicU8);

impl Detours {
    pub fn new(settings: &Settings) -> Self {
        let detours = Self::default();
        detours.set(Detour::SHAKE, settings.shakes);
        detours
    }

    #[inline(always)]
    pub fn get(&self) -> Detour {
        Detour::from_bits_retain(self.0.load(Relaxed))
    }

    pub fn set(&self, detour: Detour, is_on: bool) {
        match is_on {
            true => self.0.fetch_or(detour.bits(), Relaxed),
            false => self.0.fetch_and(!detour.bits(), Relaxed),
        };
    }
}
