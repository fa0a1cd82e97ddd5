//! Decodes the `timeout` and `min_rnr_timer` attributes of a reliable QP.

use std::time::Duration;

/// The value of `rnr_retry` that means "retry for ever".
pub const RNR_RETRY_FOR_EVER: u8 = 7;

/// The least `timeout` that takes effect, 67 ms, because a responder here is a thread that must
/// first be scheduled. ConnectX adapters have such a floor too.
const LEAST_TIMEOUT: u8 = 14;

/// How long a requester on either link waits for an answer before it uses up a retry.
pub fn retry_timeout(timeout: u8) -> Option<Duration> {
    ack_timeout(timeout).and(ack_timeout(timeout.max(LEAST_TIMEOUT)))
}

/// The time that a `timeout` encodes: 4.096 µs times 2 to that power. 0 means no timeout.
pub fn ack_timeout(timeout: u8) -> Option<Duration> {
    (timeout != 0).then(|| Duration::from_nanos(4096 << timeout.min(31)))
}

/// How long a requester waits after an RNR NAK. The values are those of Linux's `enum
/// ib_rnr_timeout`.
pub fn rnr_delay(min_rnr_timer: u8) -> Duration {
    // In units of 10 µs the scale runs 1, 2, 3, 4, 6, 8, 12, ..., and 0 is its last step.
    let units: u64 = match min_rnr_timer & 31 {
        0 => 1 << 16,
        1 => 1,
        step => (2 + u64::from(step & 1)) << (step / 2 - 1),
    };
    Duration::from_micros(10 * units)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_have_the_specified_lengths() {
        let micros = [0, 1, 2, 3, 5, 12, 13, 31].map(|timer| rnr_delay(timer).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 60, 640, 960, 491_520]);
        assert_eq!(ack_timeout(14), Some(Duration::from_nanos(67_108_864)));
        assert_eq!(ack_timeout(0), None);
        assert_eq!([0, 1, 15].map(retry_timeout), [0, 14, 15].map(ack_timeout));
    }
}
