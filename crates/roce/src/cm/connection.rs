//! One end of one connection or service look-up: the states of the specification's chapter 12.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::liveness::Process;
use super::mad::{CmMessage, Mad};
use super::message::{
    CmRep, CmTransportType, CommId, Confirmation, Disconnect, Ids, Padded, Receipt, Reject,
    RejectReason, SidrRep, Subject,
};
use super::retry::{CmTimeouts, Retry, timeout};
use super::{CmOutput, CmProtocolEvent, WrongState};
use softverbs_model::Qpn;

/// What we ask for in an MRA: 69 s, as Linux does.
const SERVICE_TIMEOUT: u8 = 24;

/// How long packets of a closed connection may still be on their way: 2.1 s.
const TIME_WAIT: u8 = 19;

/// How long a final answer is kept, in case it was lost and the question is asked again.
const LINGER: Duration = Duration::from_secs(20);

/// How long a request waits to be sent again, after it has found the peer's port closed.
const SECOND_CHANCE: Duration = Duration::from_millis(250);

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
    /// We refused a request or answered a look-up.
    Answered,
    /// Nothing is left to do or to remember.
    Closed,
}

/// The time of a step, and where its results go.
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
    patience: CmTimeouts,
    /// Our latest message, to repeat on a time-out or for a duplicate.
    latest: Option<Box<Mad>>,
    retry: Option<Retry>,
    /// Whether our request has found the peer's port closed.
    has_bounced: bool,
}

impl<A: Copy> Connection<A> {
    /// The transaction id of an exchange that we open.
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
            patience: CmTimeouts::DEFAULT,
            latest: None,
            retry: None,
            has_bounced: false,
        }
    }

    /// The active end, which sends the REQ or SIDR_REQ `message`.
    pub(super) fn call(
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
            connection.patience = CmTimeouts {
                timeout: request.remote_response_timeout,
                retries: request.max_retries,
            };
        }
        connection.ask(step, connection.state, message, modifier);
        connection
    }

    /// The passive end, which got the REQ or SIDR_REQ `mad`.
    pub(super) fn called(id: CommId, peer: A, guid: u64, mad: &Mad) -> Self {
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
            connection.patience = CmTimeouts {
                timeout: request.local_response_timeout,
                retries: request.max_retries,
            };
        }
        connection
    }

    /// The peer and its QP, while that belongs to this connection.
    pub(super) fn held_qp(&self) -> Option<(A, Qpn)> {
        use State::{Established, ReplyReceived, ReplySent, RequestReceived};
        let holds = matches!(
            self.state,
            RequestReceived | ReplySent | ReplyReceived | Established
        );
        Some((self.peer, self.remote_qpn.filter(|_| holds)?))
    }

    /// The peer's process, while its death would be news to the program.
    pub(super) fn awaited_process(&self) -> Option<Process<A>> {
        let awaits = self.held_qp().is_some() || self.state == State::DisconnectSent;
        Some((self.peer, self.remote_guid.filter(|_| awaits)?))
    }

    /// Our REQ or SIDR_REQ has found the peer's port closed. A kernel's is always open, but a server
    /// of ours opens it only when it listens, and may have told its port just before. So only the second
    /// time counts as the refusal that a kernel would send.
    pub(super) fn request_bounced(&mut self, step: &mut Step<'_, A>) {
        if !matches!(self.state, State::RequestSent | State::LookupSent) {
            return;
        }
        if !std::mem::replace(&mut self.has_bounced, true) {
            self.deadline = Some(step.now + SECOND_CHANCE);
        } else if let Some(refusal) = self.latest().and_then(Mad::rejection) {
            self.receive(step, refusal);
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
        self.ask(step, State::ReplySent, CmMessage::Rep(reply), modifier);
        Ok(())
    }

    pub(super) fn confirm(&mut self, step: &mut Step<'_, A>) -> Result<(), WrongState> {
        self.require(State::ReplyReceived)?;
        self.enter(step, State::Established);
        self.say(step, CmMessage::Rtu(self.confirmation()), 0);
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
            // Linux finds the withdrawn request by this.
            reject.info_length = 8;
            reject.info.0[..8].copy_from_slice(&self.guid.to_be_bytes());
        }
        self.enter(step, next);
        self.say(step, CmMessage::Rej(reject), 0);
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
        self.say(step, CmMessage::SidrRep(reply), 0);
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
                self.ask(step, State::DisconnectSent, CmMessage::Dreq(request), 0);
            }
            (State::DisconnectReceived, _) => {
                self.enter(step, State::TimeWait);
                self.say(step, CmMessage::Drep(self.confirmation()), 0);
            }
            _ => return Err(WrongState),
        }
        Ok(())
    }

    /// The program has no more use for the connection: says whatever goodbye is due.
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

    /// The peer is known to be dead: reports the goodbye that its kernel would have sent.
    pub(super) fn orphan(&mut self, step: &mut Step<'_, A>) {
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

    /// The deadline has come.
    pub(super) fn expire(&mut self, step: &mut Step<'_, A>) {
        if let Some(retry) = &mut self.retry
            && retry.again(step.now)
        {
            self.deadline = Some(step.now + retry.interval());
            return self.repeat(step);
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

    /// Takes a message that is addressed to this connection.
    pub(super) fn receive(&mut self, step: &mut Step<'_, A>, mad: Mad) {
        match (self.state, mad.message) {
            (State::RequestReceived, CmMessage::Req(_)) => self.stall(step, Subject::Request),
            (State::ReplyReceived, CmMessage::Rep(_)) => self.stall(step, Subject::Reply),
            (State::ReplySent | State::Answered, CmMessage::Req(_) | CmMessage::SidrReq(_))
            | (State::Established, CmMessage::Rep(_)) => self.repeat(step),
            (State::RequestSent, CmMessage::Rep(reply)) => {
                self.ids.remote = reply.ids.local;
                self.remote_guid = Some(reply.guid);
                self.remote_qpn = Some(reply.qpn_for(self.transport));
                self.enter(step, State::ReplyReceived);
                self.report(step, CmProtocolEvent::Accepted(reply, mad.modifier));
            }
            (_, CmMessage::Mra(receipt)) if self.awaits_answer_to(receipt.subject) => {
                if let Some(retry) = &mut self.retry {
                    retry.extend(step.now, receipt.service_timeout);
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
            // A duplicate, or a message that was overtaken.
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
                self.say(step, CmMessage::Drep(self.confirmation()), 0);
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

    /// Sends a message that needs an answer, and waits for that in `state`.
    fn ask(&mut self, step: &mut Step<'_, A>, state: State, message: CmMessage, modifier: u32) {
        self.enter(step, state);
        let retry = self.retry.insert(Retry::new(self.patience));
        self.deadline = Some(step.now + retry.interval());
        self.say(step, message, modifier);
    }

    fn say(&mut self, step: &mut Step<'_, A>, message: CmMessage, modifier: u32) {
        self.latest = Some(Box::new(Mad {
            transaction: self.transaction,
            modifier,
            message,
        }));
        self.repeat(step);
    }

    fn repeat(&self, step: &mut Step<'_, A>) {
        if let Some(mad) = &self.latest {
            step.outputs
                .push_back(CmOutput::Send(self.peer, Mad::clone(mad)));
        }
    }

    /// Answers a duplicate of a message that the program is still thinking about.
    fn stall(&mut self, step: &mut Step<'_, A>, subject: Subject) {
        let receipt = Receipt {
            ids: self.ids,
            subject,
            service_timeout: SERVICE_TIMEOUT,
            ..Default::default()
        };
        self.say(step, CmMessage::Mra(receipt), 0);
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
