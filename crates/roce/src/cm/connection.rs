//! The state machine of one end of a connection or a SIDR look-up (InfiniBand specification,
//! chapter 12).

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::liveness::Process;
use super::mad::{CmMessage, Mad};
use super::message::{
    CmRep, CmTransportType, CommId, Confirmation, Disconnect, Ids, Mra, Padded, Reject,
    RejectReason, SidrRep, Subject,
};
use super::retry::{CmTimeouts, Retry, timeout};
use super::{CmOutput, CmProtocolEvent, WrongState};
use softverbs_model::Qpn;

/// The service timeout in our MRAs: 69 s, which is Linux's `CMA_CM_MRA_SETTING`.
const SERVICE_TIMEOUT: u8 = 24;

/// How long packets of a closed connection may still be in flight: 2.1 s.
const TIME_WAIT: u8 = 19;

/// How long a REJ or SIDR_REP is kept, in case it is lost and the request is retransmitted.
const LINGER: Duration = Duration::from_secs(20);

/// How long to wait before retransmitting a request that found the peer's UDP port closed.
const BOUNCE_RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    LookupSent,
    LookupReceived,
    /// We rejected a REQ or answered a SIDR_REQ, and keep the answer for duplicates.
    Answered,
    /// The connection can be forgotten.
    Closed,
}

/// The current time, and the queue for the outputs of one state transition.
pub(super) struct Step<'a, A> {
    pub(super) now: Instant,
    pub(super) outputs: &'a mut VecDeque<CmOutput<A>>,
}

#[derive(Debug)]
pub(super) struct Connection<A> {
    pub(super) peer: A,
    pub(super) ids: Ids,
    pub(super) state: State,
    pub(super) deadline: Option<Instant>,
    pub(super) transport: CmTransportType,
    /// Known from the peer's REQ or REP.
    pub(super) remote_guid: Option<u64>,
    remote_qpn: Option<Qpn>,
    local_qpn: Qpn,
    guid: u64,
    transaction: u64,
    timeouts: CmTimeouts,
    /// Our latest message, which is retransmitted on a timeout or in answer to a duplicate.
    latest: Option<Box<Mad>>,
    retry: Option<Retry>,
    /// Whether our request has already found the peer's UDP port closed once.
    has_bounced: bool,
}

impl<A: Copy> Connection<A> {
    /// The transaction id of an exchange that this end starts.
    fn own_transaction(id: CommId) -> u64 {
        id.0.into()
    }

    fn new(peer: A, ids: Ids, guid: u64, state: State) -> Self {
        Self {
            peer,
            ids,
            state,
            deadline: None,
            remote_guid: None,
            remote_qpn: None,
            transport: CmTransportType::RC,
            local_qpn: Qpn::default(),
            guid,
            transaction: Self::own_transaction(ids.local),
            timeouts: CmTimeouts::DEFAULT,
            latest: None,
            retry: None,
            has_bounced: false,
        }
    }

    /// Creates the active end, and sends `message`, which is a REQ or SIDR_REQ.
    pub(super) fn active(
        step: &mut Step<'_, A>,
        peer: A,
        guid: u64,
        message: CmMessage,
        modifier: u32,
    ) -> Self {
        let mut connection = Self::new(peer, message.ids(), guid, State::LookupSent);
        if let CmMessage::Req(request) = &message {
            connection.state = State::RequestSent;
            connection.local_qpn = request.qpn;
            connection.transport = request.transport;
            connection.timeouts = CmTimeouts {
                timeout: request.remote_response_timeout,
                retries: request.max_retries,
            };
        }
        connection.send_and_wait(step, connection.state, message, modifier);
        connection
    }

    /// Creates the passive end for `mad`, which is a REQ or SIDR_REQ.
    pub(super) fn passive(id: CommId, peer: A, guid: u64, mad: &Mad) -> Self {
        let ids = Ids {
            local: id,
            remote: mad.message.ids().local,
        };
        let mut connection = Self::new(peer, ids, guid, State::LookupReceived);
        connection.transaction = mad.transaction;
        if let CmMessage::Req(request) = &mad.message {
            connection.state = State::RequestReceived;
            connection.remote_guid = Some(request.guid);
            connection.remote_qpn = Some(request.qpn);
            connection.transport = request.transport;
            connection.timeouts = CmTimeouts {
                timeout: request.local_response_timeout,
                retries: request.max_retries,
            };
        }
        connection
    }

    /// The peer and its QP number, in the states in which that QP belongs to this connection.
    pub(super) fn held_qp(&self) -> Option<(A, Qpn)> {
        use State::{Established, ReplyReceived, ReplySent, RequestReceived};
        let holds = matches!(
            self.state,
            RequestReceived | ReplySent | ReplyReceived | Established
        );
        Some((self.peer, self.remote_qpn.filter(|_| holds)?))
    }

    /// The peer's process, in the states in which the program must be told if it dies.
    pub(super) fn awaited_process(&self) -> Option<Process<A>> {
        let awaits = self.held_qp().is_some() || self.state == State::DisconnectSent;
        Some((self.peer, self.remote_guid.filter(|_| awaits)?))
    }

    /// Handles an ICMP "port unreachable" for our REQ or SIDR_REQ. A kernel's RoCE port is always
    /// open, but a softverbs server opens it only when it listens, and may have published its
    /// address just before that. So only the second such error counts as the REJ that a kernel
    /// would send.
    pub(super) fn request_bounced(&mut self, step: &mut Step<'_, A>) {
        if !matches!(self.state, State::RequestSent | State::LookupSent) {
            return;
        }
        if !std::mem::replace(&mut self.has_bounced, true) {
            self.deadline = Some(step.now + BOUNCE_RETRY_DELAY);
        } else if let Some(rejection) = self.latest().and_then(Mad::rejection) {
            self.receive(step, rejection);
        }
    }

    pub(super) fn accept(
        &mut self,
        step: &mut Step<'_, A>,
        reply: CmRep,
        modifier: u32,
    ) -> Result<(), WrongState> {
        self.require(State::RequestReceived)?;
        self.local_qpn = reply.qpn_for(self.transport);
        let reply = CmRep {
            ids: self.ids,
            guid: self.guid,
            ..reply
        };
        self.send_and_wait(step, State::ReplySent, CmMessage::Rep(reply), modifier);
        Ok(())
    }

    pub(super) fn confirm(&mut self, step: &mut Step<'_, A>) -> Result<(), WrongState> {
        self.require(State::ReplyReceived)?;
        self.enter(step, State::Established);
        self.send(step, CmMessage::Rtu(self.confirmation()), 0);
        Ok(())
    }

    pub(super) fn assume_established(&mut self, step: &mut Step<'_, A>) -> Result<(), WrongState> {
        self.require(State::ReplySent)?;
        self.enter(step, State::Established);
        self.report(step, CmProtocolEvent::Established);
        Ok(())
    }

    pub(super) fn reject(
        &mut self,
        step: &mut Step<'_, A>,
        reason: RejectReason,
        private: Padded<148>,
    ) -> Result<(), WrongState> {
        let (subject, next) = match self.state {
            State::RequestReceived => (Subject::Request, State::Answered),
            State::ReplyReceived => (Subject::Reply, State::TimeWait),
            State::ReplySent => (Subject::Other, State::TimeWait),
            State::RequestSent => (Subject::Other, State::Closed),
            _ => return Err(WrongState),
        };
        let mut reject = Reject {
            ids: self.ids,
            subject,
            reason,
            private,
            ..Default::default()
        };
        if reason == RejectReason::TIMEOUT {
            // Linux finds the withdrawn request by the GUID in the additional reject information.
            reject.info_length = 8;
            reject.info.0[..8].copy_from_slice(&self.guid.to_be_bytes());
        }
        self.enter(step, next);
        self.send(step, CmMessage::Rej(reject), 0);
        Ok(())
    }

    pub(super) fn answer(
        &mut self,
        step: &mut Step<'_, A>,
        reply: SidrRep,
    ) -> Result<(), WrongState> {
        self.require(State::LookupReceived)?;
        self.enter(step, State::Answered);
        let reply = SidrRep {
            request_id: self.ids.remote,
            ..reply
        };
        self.send(step, CmMessage::SidrRep(reply), 0);
        Ok(())
    }

    pub(super) fn disconnect(&mut self, step: &mut Step<'_, A>) -> Result<(), WrongState> {
        match (self.state, self.remote_qpn) {
            (State::Established, Some(remote_qpn)) => {
                self.transaction = Self::own_transaction(self.ids.local);
                let request = Disconnect {
                    ids: self.ids,
                    remote_qpn,
                    ..Default::default()
                };
                self.send_and_wait(step, State::DisconnectSent, CmMessage::Dreq(request), 0);
            }
            (State::DisconnectReceived, _) => {
                self.enter(step, State::TimeWait);
                self.send(step, CmMessage::Drep(self.confirmation()), 0);
            }
            _ => return Err(WrongState),
        }
        Ok(())
    }

    /// Sends the REJ, DREQ, DREP or SIDR_REP that ends the connection from its current state.
    pub(super) fn close(&mut self, step: &mut Step<'_, A>) -> Result<(), WrongState> {
        match self.state {
            State::RequestSent => self.reject(step, RejectReason::TIMEOUT, Padded::default()),
            State::RequestReceived | State::ReplySent | State::ReplyReceived => {
                self.reject(step, RejectReason::CONSUMER, Padded::default())
            }
            State::Established | State::DisconnectReceived => self.disconnect(step),
            State::LookupReceived => self.answer(step, SidrRep::rejection()),
            State::LookupSent => {
                self.enter(step, State::Closed);
                Ok(())
            }
            State::DisconnectSent | State::TimeWait | State::Answered | State::Closed => Ok(()),
        }
    }

    pub(super) fn latest(&self) -> Option<&Mad> {
        self.latest.as_deref()
    }

    /// Handles the death of the peer, by reporting the message that its kernel would have sent.
    pub(super) fn peer_died(&mut self, step: &mut Step<'_, A>) {
        let rejected = |reason| Some(CmProtocolEvent::Rejected(reason, Padded::default()));
        let (next, event) = match self.state {
            State::RequestSent | State::ReplySent | State::ReplyReceived => {
                (State::Closed, rejected(RejectReason::CONSUMER))
            }
            State::RequestReceived => (State::Closed, rejected(RejectReason::TIMEOUT)),
            State::Established | State::DisconnectSent => {
                (State::TimeWait, Some(CmProtocolEvent::Disconnected))
            }
            State::LookupSent => (
                State::Closed,
                Some(CmProtocolEvent::LookupAnswered(SidrRep::rejection())),
            ),
            State::DisconnectReceived => (State::TimeWait, None),
            State::LookupReceived | State::Answered | State::Closed => (State::Closed, None),
            State::TimeWait => return,
        };
        self.enter(step, next);
        if let Some(event) = event {
            self.report(step, event);
        }
    }

    /// Handles the deadline: retransmits, gives up, or ends the time-wait.
    pub(super) fn expire(&mut self, step: &mut Step<'_, A>) {
        if let Some(retry) = &mut self.retry
            && retry.again(step.now)
        {
            self.deadline = Some(step.now + retry.interval());
            return self.retransmit(step);
        }
        let (next, event) = match self.state {
            State::DisconnectSent => (State::TimeWait, CmProtocolEvent::DisconnectTimedOut),
            State::TimeWait => (State::Closed, CmProtocolEvent::TimeWaitOver),
            State::Answered => return self.enter(step, State::Closed),
            _ => (State::Closed, CmProtocolEvent::TimedOut),
        };
        self.enter(step, next);
        self.report(step, event);
    }

    /// Processes a message that is addressed to this connection.
    pub(super) fn receive(&mut self, step: &mut Step<'_, A>, mad: Mad) {
        match (self.state, mad.message) {
            (State::RequestReceived, CmMessage::Req(_)) => self.send_mra(step, Subject::Request),
            (State::ReplyReceived, CmMessage::Rep(_)) => self.send_mra(step, Subject::Reply),
            (State::ReplySent | State::Answered, CmMessage::Req(_) | CmMessage::SidrReq(_))
            | (State::Established, CmMessage::Rep(_)) => self.retransmit(step),
            (State::RequestSent, CmMessage::Rep(reply)) => {
                self.ids.remote = reply.ids.local;
                self.remote_guid = Some(reply.guid);
                self.remote_qpn = Some(reply.qpn_for(self.transport));
                self.enter(step, State::ReplyReceived);
                self.report(step, CmProtocolEvent::Accepted(reply, mad.modifier));
            }
            (_, CmMessage::Mra(mra)) if self.awaits_answer_to(mra.subject) => {
                if let Some(retry) = &mut self.retry {
                    retry.extend(step.now, mra.service_timeout);
                }
            }
            (State::ReplySent, CmMessage::Rtu(_)) => {
                self.enter(step, State::Established);
                self.report(step, CmProtocolEvent::Established);
            }
            (
                State::RequestSent | State::RequestReceived | State::ReplySent,
                CmMessage::Rej(reject),
            ) => {
                self.enter(step, State::Closed);
                self.report(
                    step,
                    CmProtocolEvent::Rejected(reject.reason, reject.private),
                );
            }
            (
                State::ReplyReceived | State::Established | State::DisconnectSent,
                CmMessage::Rej(reject),
            ) => {
                self.enter(step, State::TimeWait);
                self.report(
                    step,
                    CmProtocolEvent::Rejected(reject.reason, reject.private),
                );
            }
            (_, CmMessage::Dreq(request)) if request.remote_qpn == self.local_qpn => {
                self.receive_disconnect(step, mad.transaction);
            }
            (State::DisconnectSent, CmMessage::Drep(_)) => {
                self.enter(step, State::TimeWait);
                self.report(step, CmProtocolEvent::Disconnected);
            }
            (State::LookupSent, CmMessage::SidrRep(reply)) => {
                self.enter(step, State::Closed);
                self.report(step, CmProtocolEvent::LookupAnswered(reply));
            }
            // Ignore a duplicate, or a message that a later one has overtaken.
            _ => {}
        }
    }

    fn receive_disconnect(&mut self, step: &mut Step<'_, A>, transaction: u64) {
        match self.state {
            State::ReplySent | State::Established => {
                if self.state == State::ReplySent {
                    // The RTU was lost: only an established peer sends a DREQ.
                    self.report(step, CmProtocolEvent::Established);
                }
                self.transaction = transaction;
                self.enter(step, State::DisconnectReceived);
                self.report(step, CmProtocolEvent::Disconnected);
            }
            State::DisconnectSent | State::TimeWait => {
                if self.state == State::DisconnectSent {
                    self.enter(step, State::TimeWait);
                    self.report(step, CmProtocolEvent::Disconnected);
                }
                self.transaction = transaction;
                self.send(step, CmMessage::Drep(self.confirmation()), 0);
            }
            _ => {}
        }
    }

    fn awaits_answer_to(&self, subject: Subject) -> bool {
        matches!(
            (self.state, subject),
            (State::RequestSent, Subject::Request) | (State::ReplySent, Subject::Reply)
        )
    }

    fn require(&self, state: State) -> Result<(), WrongState> {
        if self.state == state {
            Ok(())
        } else {
            Err(WrongState)
        }
    }

    pub(super) fn enter(&mut self, step: &Step<'_, A>, state: State) {
        self.state = state;
        self.latest = None;
        self.retry = None;
        self.deadline = match state {
            State::TimeWait => Some(step.now + timeout(TIME_WAIT)),
            State::Answered => Some(step.now + LINGER),
            _ => None,
        };
    }

    /// Sends a message that needs an answer, and waits for the answer in `state`.
    fn send_and_wait(
        &mut self,
        step: &mut Step<'_, A>,
        state: State,
        message: CmMessage,
        modifier: u32,
    ) {
        self.enter(step, state);
        let retry = self.retry.insert(Retry::new(self.timeouts));
        self.deadline = Some(step.now + retry.interval());
        self.send(step, message, modifier);
    }

    fn send(&mut self, step: &mut Step<'_, A>, message: CmMessage, modifier: u32) {
        self.latest = Some(Box::new(Mad {
            transaction: self.transaction,
            modifier,
            message,
        }));
        self.retransmit(step);
    }

    fn retransmit(&self, step: &mut Step<'_, A>) {
        if let Some(mad) = &self.latest {
            step.outputs
                .push_back(CmOutput::Send(self.peer, Mad::clone(mad)));
        }
    }

    /// Answers a duplicate REQ or REP with an MRA, because the program has not responded to it yet.
    fn send_mra(&mut self, step: &mut Step<'_, A>, subject: Subject) {
        let mra = Mra {
            ids: self.ids,
            subject,
            service_timeout: SERVICE_TIMEOUT,
            ..Default::default()
        };
        self.send(step, CmMessage::Mra(mra), 0);
    }

    fn confirmation(&self) -> Confirmation {
        Confirmation {
            ids: self.ids,
            ..Default::default()
        }
    }

    pub(super) fn report(&self, step: &mut Step<'_, A>, event: CmProtocolEvent) {
        step.outputs
            .push_back(CmOutput::Event(self.ids.local, event));
    }
}
