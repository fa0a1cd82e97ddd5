//! Any management datagrams, mixed with any calls, leave the connection manager sound: what it sends
//! parses, no deadline is left behind, and it ends up empty.

#![no_main]

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use softverbs_model::Qpn;
use softverbs_roce::cm::*;

/// Which end, what it does, with what, and the bytes to change in the next message that arrives.
type Step = (bool, u8, u8, Vec<(u8, u8)>);

struct Pair {
    now: Instant,
    ends: [CmStateMachine<usize>; 2],
    /// The ids that each end's program has been told of.
    ids: [Vec<CommId>; 2],
    in_flight: VecDeque<(usize, [u8; Mad::SIZE])>,
}

impl Pair {
    fn act(&mut self, end: usize, action: u8, choice: u8) {
        let (now, machine, ids) = (self.now, &mut self.ends[end], &mut self.ids[end]);
        let id = (ids.iter().cycle().nth(choice.into())).map_or(CommId(0), |id| *id);
        let qpn = Qpn::new(u32::from(choice % 4));
        let request = CmReq {
            qpn,
            remote_response_timeout: CmTimeouts::DEFAULT.timeout,
            local_response_timeout: CmTimeouts::DEFAULT.timeout,
            max_retries: choice % 4,
            ..Default::default()
        };
        let reply = CmRep {
            qpn,
            ..Default::default()
        };
        match action % 16 {
            0 => ids.push(machine.connect(now, 1 - end, request, 0)),
            1 => ids.push(machine.send_sidr_req(now, 1 - end, SidrReq::default())),
            2 => _ = machine.accept(now, id, reply, 0),
            3 => _ = machine.confirm(now, id),
            4 => _ = machine.assume_established(now, id),
            5 => _ = machine.reject(now, id, RejectReason::INVALID_SERVICE_ID, Padded::default()),
            6 => _ = machine.send_sidr_rep(now, id, SidrRep::default()),
            7 => _ = machine.disconnect(now, id),
            8 => machine.close(now, id),
            9 => machine.forget(now, id),
            10 => machine.peer_died(now, 1 - end),
            11 => _ = self.in_flight.pop_front(),
            12 => self.in_flight.extend(self.in_flight.front().copied()),
            13 => self.wait_until(now + Duration::from_millis(100) * choice.into()),
            14 => {
                if let Some((to, bytes)) = self.in_flight.pop_front() {
                    self.ends[1 - to].message_bounced(now, to, &Mad::parse(&bytes).unwrap());
                }
            }
            _ => {}
        }
    }

    fn deliver(&mut self, changes: &[(u8, u8)]) {
        let Some((to, mut bytes)) = self.in_flight.pop_front() else {
            return;
        };
        for &(at, value) in changes {
            bytes[usize::from(at)] = value;
        }
        let Ok(mad) = Mad::parse(&bytes) else { return };
        assert_eq!(Mad::parse(&mad.encode()).as_ref(), Ok(&mad));
        self.ends[to].receive(self.now, 1 - to, mad);
    }

    fn wait_until(&mut self, time: Instant) {
        self.now = time;
        for machine in &mut self.ends {
            machine.expire(time);
            assert!(machine.deadline().is_none_or(|next| next > time));
        }
    }

    fn collect(&mut self) {
        for (machine, ids) in self.ends.iter_mut().zip(&mut self.ids) {
            while let Some(output) = machine.next_output() {
                match output {
                    CmOutput::Send(to, mad) => {
                        assert!(Mad::parse(&mad.encode()).is_ok());
                        self.in_flight.push_back((to, mad.encode()));
                    }
                    CmOutput::Request(id, _, mad) => {
                        IpCmHeader::parse(&mad.message);
                        ids.push(id);
                    }
                    CmOutput::Event(..) => {}
                }
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let mut pair = Pair {
        now: Instant::now(),
        ends: [1, 2].map(|end| {
            CmStateMachine::new(end.into(), end << 16..=end << 16 | 0xffff, 0)
                .with_probe_policy(|_| ProbePolicy::Always)
        }),
        ids: Default::default(),
        in_flight: VecDeque::new(),
    };
    for (end, action, choice, changes) in steps {
        pair.act(end.into(), action, choice);
        pair.collect();
        if action >= 128 {
            pair.deliver(&changes);
            pair.collect();
        }
    }
    for (machine, ids) in pair.ends.iter_mut().zip(&pair.ids) {
        ids.iter().for_each(|id| machine.close(pair.now, *id));
    }
    for turn in 0.. {
        let Some(next) = pair.ends.iter().filter_map(CmStateMachine::deadline).min() else {
            break;
        };
        assert!(turn < 100_000, "the timers never end");
        pair.wait_until(next);
    }
    assert!(
        pair.ends.iter().all(CmStateMachine::is_empty),
        "{:?}",
        pair.ends
    );
});
