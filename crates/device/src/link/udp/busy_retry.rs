//! Waiting a little for a lock that a sender on this host holds, before a packet is dropped.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::{DeliveryError, Qpn};
use softverbs_os::wait::Backoff;

const TRIES: usize = 6;

/// Remembers the QP for which waiting was last in vain. Its holder may be stopped, and the socket has
/// packets for other QPs too.
#[derive(Debug, Default)]
pub struct BusyRetry(AtomicU32);

impl BusyRetry {
    /// Repeats `attempt` for about a millisecond, while it is refused as busy.
    pub fn with<T>(
        &self,
        qpn: Qpn,
        mut attempt: impl FnMut() -> Result<T, DeliveryError>,
    ) -> Result<T, DeliveryError> {
        let is_stuck = self.0.load(Relaxed) == qpn.get();
        let mut backoff = Backoff::default();
        for tries in 1.. {
            match attempt() {
                Err(DeliveryError::Busy) if is_stuck || tries == TRIES => break,
                Err(DeliveryError::Busy) => backoff.sleep(),
                other if is_stuck => {
                    self.0.store(0, Relaxed);
                    return other;
                }
                other => return other,
            }
        }
        self.0.store(qpn.get(), Relaxed);
        Err(DeliveryError::Busy)
    }
}
