//! The random choices of `--shake`, which varies whatever the verbs leave to the adapter: timing,
//! and the values of undefined fields.

use std::time::Duration;

use super::{Completion, CompletionFlags, CompletionOpcode, Qpn, Rng, Seed, Status, grh};

/// The longest delay of one step.
const MAX_DELAY: Duration = Duration::from_micros(1280);

/// Makes the random choices of one queue. They depend only on the seed and the queue's index, so
/// other queues and threads do not affect them.
#[derive(Clone, Debug)]
pub struct Shaker {
    rng: Rng,
    /// The chance, in eighths, that a request starts late, and that it completes late. These differ
    /// between queues, because some races need one queue to be slow while another is fast.
    late_eighths: [u64; 2],
}

/// A QP or a CQ, by its index in the device.
#[derive(Clone, Copy, Debug)]
pub enum ShakenQueue {
    Qp(u32),
    Cq(u32),
}

impl Shaker {
    pub fn new(seed: Seed, queue: ShakenQueue) -> Self {
        const STREAMS: u64 = u64::from_be_bytes(*b"shk\0\0\0\0\0");
        let mut rng = seed.rng(match queue {
            ShakenQueue::Qp(index) => STREAMS | u64::from(index),
            ShakenQueue::Cq(index) => STREAMS | 1 << 32 | u64::from(index),
        });
        let late_eighths = [1 + rng.below(7), 1 + rng.below(7)];
        Self { rng, late_eighths }
    }

    /// The delay between a post and the adapter's reading of the WQE and its buffers.
    pub fn start_delay(&mut self) -> Duration {
        self.delay(self.late_eighths[0])
    }

    /// The delay between the end of a request and the appearance of its CQE.
    pub fn completion_delay(&mut self) -> Duration {
        self.delay(self.late_eighths[1])
    }

    fn delay(&mut self, eighths: u64) -> Duration {
        let (is_late, halvings) = (self.rng.below(8) < eighths, self.rng.below(8));
        MAX_DELAY * u32::from(is_late) / (1 << halvings)
    }

    /// The delay before `ibv_req_notify_cq` takes effect, in which completions can overtake it. It
    /// is long enough for a request that both starts and completes late.
    pub fn arming_delay(&mut self) -> Duration {
        MAX_DELAY * 3 * u32::from(self.rng.below(4) == 0)
    }

    /// Overwrites the fields that `ibv_poll_cq` leaves undefined.
    pub fn scramble(&mut self, completion: &mut Completion) {
        use CompletionOpcode::*;
        let mut junk = || self.rng.next_u64() as u32;
        let is_failed = completion.status != Status::Success;
        let has_word = CompletionFlags::IMMEDIATE | CompletionFlags::INVALIDATED;
        // The checker reads the mark of an injected fault from the completion that the program gets.
        let is_marked = is_failed && completion.immediate == Completion::INJECTED;
        if !is_marked && (is_failed || !completion.flags.intersects(has_word)) {
            completion.immediate = junk();
        }
        if is_failed || completion.source == Qpn::default() {
            completion.source = Qpn::new(junk());
        }
        if is_failed || matches!(completion.opcode, Send | Write | Bind | LocalInvalidate) {
            completion.len = junk();
        }
        if is_failed {
            completion.opcode = [Send, Write, Read, Receive][junk() as usize % 4];
            completion.flags = CompletionFlags::from_bits_truncate(junk() as u8);
        }
    }
}

/// Overwrites the undefined part of a UD receive's first 40 bytes: all of them if there is no GRH,
/// and the first 20 if there is an IPv4 header.
pub fn scramble_grh(header: &mut [u8; grh::LEN], seed: Seed) {
    let undefined = match (header[0], header[grh::LEN / 2]) {
        (0, 0) => grh::LEN,
        (0, _) => grh::LEN / 2,
        _ => 0,
    };
    let mut rng = seed.rng(0);
    // Set the top bit, so that no byte can be mistaken for the version of an IP header.
    header[..undefined].fill_with(|| rng.next_u64() as u8 | 0x80);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(seed: u64, index: u32) -> Vec<Duration> {
        let mut shaker = Shaker::new(Seed(seed), ShakenQueue::Qp(index));
        (0..64).map(|_| shaker.start_delay()).collect()
    }

    #[test]
    fn a_seed_repeats_the_choices_of_each_queue() {
        assert_eq!(delays(1, 0), delays(1, 0));
        assert_ne!(delays(1, 0), delays(2, 0));
        assert_ne!(delays(1, 0), delays(1, 1));
    }

    #[test]
    fn what_is_defined_is_kept() {
        let datagram = Completion {
            id: 7,
            opcode: CompletionOpcode::Receive,
            flags: CompletionFlags::IMMEDIATE,
            len: 44,
            immediate: 9,
            source: Qpn::new(3),
            ..Completion::default()
        };
        let mut shaker = Shaker::new(Seed(1), ShakenQueue::Cq(0));
        let mut polled = datagram;
        shaker.scramble(&mut polled);
        assert_eq!(polled, datagram);

        polled.status = Status::Flushed;
        shaker.scramble(&mut polled);
        assert_eq!((polled.id, polled.status), (7, Status::Flushed));
        assert_ne!((polled.len, polled.immediate), (44, 9));
    }
}
