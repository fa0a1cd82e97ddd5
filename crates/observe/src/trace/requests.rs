//! Follows each request from its post to its completion, and each send to the receive that it fills.
//!
//! A send queue completes in order, and a reliable connection delivers in order. On UC and UD a message
//! may be dropped, so a receive is matched with the oldest send of its sender that has its length.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use softverbs_model::{CompletionOpcode, Qpn};

use super::calls::{Completed, Object, Process, Work};
use super::record::{Address, Cqe, Opcode, Role, Wqe};

/// The most entries that a queue remembers. A program that polls through a vendor's own interface is
/// seen to post, but never to complete.
const LONGEST_QUEUE: usize = 1 << 16;
/// A UD receive begins with this many bytes for the GRH.
const GRH: u64 = 40;

type Queue = VecDeque<Rc<Work>>;

#[derive(Default)]
pub struct Requests {
    /// These three are keyed by the serial number of the QP, the SRQ or the address handle.
    qps: HashMap<u64, Qp>,
    receives: HashMap<u64, Queue>,
    address_handles: HashMap<u64, Address>,
    /// The QPs that have a number. Each host numbers its own.
    by_number: HashMap<Qpn, Vec<Rc<Object>>>,
    /// The network namespace and the port addresses of each process, by its index.
    hosts: HashMap<usize, (u64, Vec<Address>)>,
}

struct Qp {
    is_reliable: bool,
    signals_all: bool,
    send_cq: u64,
    /// The serial number of the QP itself, or of its SRQ.
    receive_queue: u64,
    peer: Option<(Qpn, Address)>,
    sends: Queue,
    /// The sends to this QP whose receives have not been polled.
    arriving: Queue,
    /// Whether records of this QP were lost. Counting posts and completions would then give wrong pairs.
    has_gap: bool,
    /// The same for a QP that sends to this one.
    has_gap_at_sender: bool,
}

fn append(queue: &mut Queue, work: &Rc<Work>) -> usize {
    if queue.len() == LONGEST_QUEUE {
        queue.pop_front();
    }
    queue.push_back(work.clone());
    queue.len()
}

impl Requests {
    pub fn add_process(&mut self, process: &Process, network: u64) {
        self.hosts.insert(process.index, (network, Vec::new()));
    }

    pub fn remove_process(&mut self, process: &Process) {
        self.hosts.remove(&process.index);
    }

    pub fn add_addresses(&mut self, process: &Process, mut addresses: Vec<Address>) {
        if let Some((_, known)) = self.hosts.get_mut(&process.index) {
            addresses.retain(|address| !known.contains(address));
            known.extend(addresses);
        }
    }

    /// `srq` is the SRQ that `role` names.
    pub fn create(&mut self, object: &Rc<Object>, role: Role, srq: Option<&Rc<Object>>) {
        match role {
            Role::Qp {
                qpn,
                is_reliable,
                signals_all,
                send_cq,
                ..
            } => {
                let qp = Qp {
                    is_reliable,
                    signals_all,
                    send_cq,
                    receive_queue: srq.unwrap_or(object).serial,
                    peer: None,
                    sends: Queue::new(),
                    arriving: Queue::new(),
                    has_gap: false,
                    has_gap_at_sender: false,
                };
                self.qps.insert(object.serial, qp);
                self.by_number
                    .entry(Qpn::new(qpn))
                    .or_default()
                    .push(object.clone());
            }
            Role::AddressHandle(address) => _ = self.address_handles.insert(object.serial, address),
            Role::Other => {}
        }
    }

    pub fn connect(&mut self, qp: &Object, peer: (Qpn, Address)) {
        if let Some(qp) = self.qps.get_mut(&qp.serial) {
            qp.peer = Some(peer);
        }
    }

    /// Empties the queues of a QP or an SRQ, and returns the work that they held.
    pub fn reset(&mut self, object: &Object) -> Queue {
        let mut abandoned = self.receives.remove(&object.serial).unwrap_or_default();
        if let Some(qp) = self.qps.get_mut(&object.serial) {
            abandoned.append(&mut qp.sends);
            qp.arriving.clear();
        }
        abandoned
    }

    /// As [`Requests::reset`], for an object that is gone.
    pub fn destroy(&mut self, object: &Object) -> Queue {
        let abandoned = self.reset(object);
        self.qps.remove(&object.serial);
        self.address_handles.remove(&object.serial);
        if let Some(qpn) = object.qpn
            && let Some(same) = self.by_number.get_mut(&qpn)
        {
            same.retain(|other| other.serial != object.serial);
            if same.is_empty() {
                self.by_number.remove(&qpn);
            }
        }
        abandoned
    }

    /// Stops following the present QPs of a process that has lost records.
    pub fn note_gap(&mut self, process: &Process) {
        let objects = self.by_number.values().flatten();
        for object in objects.filter(|it| it.process.index == process.index) {
            if let Some(qp) = self.qps.get_mut(&object.serial) {
                qp.has_gap = true;
                qp.sends.clear();
                qp.arriving.clear();
                self.receives.remove(&qp.receive_queue);
            }
        }
    }

    /// The QP of this process that has the number.
    pub fn qp(&self, process: &Process, qpn: Qpn) -> Option<&Rc<Object>> {
        self.by_number
            .get(&qpn)?
            .iter()
            .rfind(|it| it.process.index == process.index)
    }

    /// The QP that a request of `sender` is for. Loopback and link-local addresses and LIDs recur on
    /// every host, so the sender's own host is preferred.
    pub fn responder(
        &self,
        sender: &Object,
        wqe: &Wqe,
        ah: Option<&Rc<Object>>,
    ) -> Option<Rc<Object>> {
        if !wqe.opcode.takes_receive() && !wqe.opcode.is_one_sided() {
            return None;
        }
        let (qpn, address) = match ah {
            Some(ah) => (
                Qpn::new(wqe.destination),
                *self.address_handles.get(&ah.serial)?,
            ),
            None => self.qps.get(&sender.serial)?.peer?,
        };
        let network = self.hosts.get(&sender.process.index)?.0;
        let candidates = self.by_number.get(&qpn)?.iter().filter_map(|qp| {
            let (its_network, addresses) = self.hosts.get(&qp.process.index)?;
            addresses
                .contains(&address)
                .then_some((qp, *its_network == network))
        });
        candidates
            .max_by_key(|(_, is_near)| *is_near)
            .map(|(qp, _)| qp.clone())
    }

    /// Returns how much the work's queue now holds.
    pub fn post(&mut self, work: &Rc<Work>) -> usize {
        let qp = self.qps.get_mut(&work.queue.serial);
        let has_gap = qp.as_ref().is_some_and(|qp| qp.has_gap);
        let depth = match qp {
            _ if has_gap => 0,
            _ if work.wqe.opcode == Opcode::Receive => {
                append(self.receives.entry(work.queue.serial).or_default(), work)
            }
            Some(qp) => append(&mut qp.sends, work),
            None => 0,
        };
        let responder = work
            .responder
            .as_ref()
            .filter(|_| work.wqe.opcode.takes_receive());
        if let Some(responder) = responder.and_then(|it| self.qps.get_mut(&it.serial)) {
            responder.has_gap_at_sender |= has_gap;
            if !responder.has_gap && !responder.has_gap_at_sender {
                append(&mut responder.arriving, work);
            }
        }
        depth
    }

    /// Takes back work that the library has refused.
    pub fn withdraw(&mut self, work: &Rc<Work>) {
        let remove = |queue: Option<&mut Queue>| {
            let queue = queue?;
            queue.remove(queue.iter().rposition(|other| Rc::ptr_eq(other, work))?)
        };
        match work.wqe.opcode {
            Opcode::Receive => remove(self.receives.get_mut(&work.queue.serial)),
            _ => remove(self.qps.get_mut(&work.queue.serial).map(|qp| &mut qp.sends)),
        };
        let responder = work
            .responder
            .as_ref()
            .and_then(|it| self.qps.get_mut(&it.serial));
        remove(responder.map(|qp| &mut qp.arriving));
    }

    pub fn complete(&mut self, qp: Rc<Object>, cqe: Cqe) -> Completed {
        let mut completed = Completed {
            cqe,
            qp,
            work: None,
            unsignaled: Vec::new(),
            depth: 0,
            sent: None,
        };
        let Some(qp) = self
            .qps
            .get_mut(&completed.qp.serial)
            .filter(|qp| !qp.has_gap)
        else {
            return completed;
        };
        // A completion with an error has no opcode, and an unsignaled request can give one.
        let is_receive = cqe.operation().map(CompletionOpcode::is_receive);
        if is_receive != Some(true) && cqe.cq == qp.send_cq {
            let can_complete =
                |wqe: &Wqe| cqe.status != 0 || qp.signals_all || wqe.flags & Wqe::SIGNALED != 0;
            if let Some(at) = qp
                .sends
                .iter()
                .position(|it| it.wqe.id == cqe.id && can_complete(&it.wqe))
            {
                completed.unsignaled = qp.sends.drain(..at).collect();
                completed.work = qp.sends.pop_front();
                completed.depth = qp.sends.len();
                return completed;
            }
        }
        if let Some(queue) = self
            .receives
            .get_mut(&qp.receive_queue)
            .filter(|_| is_receive != Some(false))
        {
            let at = queue.iter().position(|it| it.wqe.id == cqe.id);
            completed.work = at.and_then(|at| queue.remove(at));
            completed.depth = queue.len();
        }
        if is_receive == Some(true) && !qp.has_gap_at_sender {
            completed.sent = qp.take_arrival(&cqe);
        }
        completed
    }
}

impl Qp {
    /// The send that a successful receive has got.
    fn take_arrival(&mut self, cqe: &Cqe) -> Option<Rc<Work>> {
        if self.is_reliable {
            return self.arriving.pop_front();
        }
        let is_of_sender =
            |work: &Work| self.peer.is_some() || work.queue.qpn == Some(Qpn::new(cqe.source));
        let header = if self.peer.is_some() { 0 } else { GRH };
        let fits = |work: &Rc<Work>| {
            is_of_sender(work) && work.wqe.len.saturating_add(header) == u64::from(cqe.len)
        };
        let at = self.arriving.iter().position(fits)?;
        // The sender's earlier messages were dropped.
        let earlier: Vec<_> = self
            .arriving
            .drain(..at)
            .filter(|work| !is_of_sender(work))
            .collect();
        let sent = self.arriving.pop_front();
        earlier
            .into_iter()
            .rev()
            .for_each(|work| self.arriving.push_front(work));
        sent
    }
}
