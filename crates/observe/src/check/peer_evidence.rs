//! What a process can add to a finding about one of its QPs, whichever process has made that.

use serde::{Deserialize, Serialize};

use super::draft::Draft;
use super::program::{Program, Receive};
use super::rule::{Rule, Severity};
use super::rules::buffers::POLL_FIRST;
use super::rules::queues::Limit;
use softverbs_model::{AttributeMask, CompletionError, DropReason, Key, KeyProblem, QpState, Qpn};
use softverbs_os::stack::CallSite;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerQuery {
    qpn: u32,
    topic: Topic,
}

impl PeerQuery {
    pub fn new(qpn: Qpn, topic: Topic) -> Self {
        Self {
            qpn: qpn.get(),
            topic,
        }
    }

    pub fn qpn(&self) -> Qpn {
        Qpn::new(self.qpn)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    /// How far has it come, or where did it end?
    State,
    /// Where was the attribute with this mask set?
    Attribute(u32),
    /// What became of the region with this key?
    Key { key: u32, is_unknown: bool },
    /// Where did these bytes of a region lose their pages?
    Hole { key: u32, address: u64, len: u32 },
    /// Which receive has this key, and what became of its region?
    ReceiveKey { key: u32, is_unknown: bool },
    /// Which receive has this many bytes?
    ReceiveRoom(u64),
    /// Why has it no receive?
    Receives,
    /// Has an injected fault struck the process? A refusal on the wire does not say.
    Faults,
    /// Can the process have told anyone, between these times, that a message had come?
    Heard { since: u64, until: u64 },
}

impl Topic {
    /// What the responder can say of a fault.
    pub fn of(fault: &CompletionError) -> Option<Self> {
        let attribute = |mask: AttributeMask| Self::Attribute(mask.bits());
        Some(match *fault {
            CompletionError::RemoteKey(fault) => Self::Key {
                key: fault.key.0,
                is_unknown: fault.problem == KeyProblem::Unknown,
            },
            CompletionError::ReceiveKey(fault) => Self::ReceiveKey {
                key: fault.key.0,
                is_unknown: fault.problem == KeyProblem::Unknown,
            },
            CompletionError::ReceiveTooSmall { room, .. } => Self::ReceiveRoom(room),
            CompletionError::RnrRetryExceeded => Self::Receives,
            CompletionError::Nak(_) => Self::Faults,
            CompletionError::ReadDepth { .. } => attribute(AttributeMask::MAX_DEST_RD_ATOMIC),
            CompletionError::QpAccess(_) => attribute(AttributeMask::ACCESS_FLAGS),
            CompletionError::Mtu { .. } => attribute(AttributeMask::PATH_MTU),
            CompletionError::RetryExceeded(DropReason::Psn { .. }) => {
                attribute(AttributeMask::RQ_PSN)
            }
            CompletionError::RetryExceeded(DropReason::Qkey { .. }) => {
                attribute(AttributeMask::QKEY)
            }
            CompletionError::RetryExceeded(DropReason::ConnectedElsewhere(..)) => {
                attribute(AttributeMask::DEST_QPN)
            }
            // Whoever has its block now is somebody else.
            CompletionError::RetryExceeded(
                DropReason::NoProcess(_) | DropReason::UnusablePeer(..),
            ) => return None,
            CompletionError::RetryExceeded(_) => Self::State,
            _ => return None,
        })
    }
}

/// An answer, with stacks of type `S`.
#[derive(Debug, Serialize, Deserialize)]
pub struct PeerEvidence<S> {
    pub verdict: Verdict,
    pub facts: Vec<String>,
    pub stacks: Vec<S>,
}

impl<S> Default for PeerEvidence<S> {
    fn default() -> Self {
        Self {
            verdict: Verdict::Stands,
            facts: Vec::new(),
            stacks: Vec::new(),
        }
    }
}

/// What an answer makes of the finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Stands,
    /// The program may well be right.
    Excused,
    /// It cannot be right.
    Certain,
    /// It is right.
    Dismissed,
    Deregistered,
    DeregisteredInFlight,
}

impl Verdict {
    pub fn amend(self, draft: Draft) -> Draft {
        match self {
            Self::Stands | Self::Dismissed => draft,
            Self::Excused => Draft { severity: Severity::Warning, ..draft },
            Self::Certain => Draft { severity: Severity::Error, ..draft },
            Self::Deregistered => Draft {
                message: draft.message.replace("that no region has", "that was deregistered"),
                ..draft.help("keep the region registered until nobody can use its keys, and give out the new keys after registering again")
            },
            Self::DeregisteredInFlight => Draft {
                rule: Rule::DeregisteredInFlight,
                message: "a region was deregistered while a posted request still needed it".into(),
                ..draft.help(POLL_FIRST)
            },
        }
    }
}

type Answer = PeerEvidence<(String, CallSite)>;

impl Answer {
    fn at<'a>(&mut self, label: impl ToString, site: impl Into<Option<&'a CallSite>>) {
        self.stacks
            .extend(site.into().map(|site| (label.to_string(), site.clone())));
    }
}

/// The name of an attribute in `struct ibv_qp_attr`.
pub fn member(attribute: AttributeMask) -> String {
    match attribute {
        AttributeMask::ACCESS_FLAGS => "qp_access_flags".into(),
        AttributeMask::DEST_QPN => "dest_qp_num".into(),
        AttributeMask::MAX_QP_RD_ATOMIC => "max_rd_atomic".into(),
        AttributeMask::AV => "ah_attr".into(),
        _ => attribute.to_string().replace("IBV_QP_", "").to_lowercase(),
    }
}

impl Program {
    pub fn evidence_for(&mut self, question: &PeerQuery) -> Answer {
        let (qpn, mut answer) = (question.qpn(), Answer::default());
        match question.topic {
            Topic::State => self.tell_state(qpn, &mut answer),
            Topic::Attribute(mask) => {
                let attribute = AttributeMask::from_bits_retain(mask);
                let site = self
                    .qps
                    .get(&qpn)
                    .and_then(|qp| qp.connection.set_at(attribute));
                answer.at(format!("peer's {} set", member(attribute)), site);
            }
            Topic::Key { key, is_unknown } => self.tell_key(Key(key), is_unknown, &mut answer),
            Topic::Hole { key, address, len } => {
                self.tell_key(Key(key), false, &mut answer);
                let hole = self.region(Key(key)).and_then(|(_, registration)| {
                    registration.hole_in(&registration.locate(address, len.into())?)
                });
                if let Some(hole) = hole {
                    answer.at(hole.how.verb(), &hole.site);
                }
            }
            Topic::ReceiveKey { key, is_unknown } => {
                let has_key =
                    |receive: &Receive| receive.pieces.iter().any(|piece| piece.sge.lkey.0 == key);
                let receive = self.tell_receive(qpn, has_key, &mut answer);
                let mut pieces = receive.into_iter().flat_map(|receive| &receive.pieces);
                let was_live =
                    pieces.any(|piece| piece.sge.lkey.0 == key && piece.region.is_some());
                self.tell_key(Key(key), is_unknown, &mut answer);
                if is_unknown && was_live {
                    answer.verdict = Verdict::DeregisteredInFlight;
                }
            }
            Topic::ReceiveRoom(room) => {
                _ = self.tell_receive(qpn, |receive| receive.room() == room, &mut answer)
            }
            Topic::Receives => self.tell_receives(qpn, &mut answer),
            Topic::Faults if self.faults.have_struck => answer.verdict = Verdict::Dismissed,
            Topic::Faults => {}
            // The receiver has gone, and this process has its block.
            Topic::Heard { since, .. } if since < self.block_since => {}
            Topic::Heard { since, until } => {
                answer.verdict = match (self.heard.any(since..until), self.spoke.any(since..until))
                {
                    (Some(false), _) => Verdict::Certain,
                    (_, Some(true)) => Verdict::Dismissed,
                    _ => Verdict::Stands,
                };
                if answer.verdict == Verdict::Certain {
                    answer.facts.push(
                        "the receiver had not polled the message, so it cannot have replied".into(),
                    );
                }
            }
        }
        answer
    }

    fn tell_state(&self, qpn: Qpn, answer: &mut Answer) {
        let Some((qp, object)) = self
            .qps
            .get(&qpn)
            .and_then(|qp| Some((qp, self.objects.get(&qp.handle)?)))
        else {
            return;
        };
        if self.faults.have_struck && qp.connection.state >= Some(QpState::Rtr) {
            answer.verdict = Verdict::Dismissed;
            return;
        }
        answer.at("peer created", &object.created);
        match (&object.destroyed, qp.connection.state) {
            (Some(site), state) => {
                answer.at("peer destroyed", site);
                if state >= Some(QpState::Rtr) {
                    answer.verdict = Verdict::Excused;
                }
            }
            (None, Some(state)) => answer.at(
                format!("peer moved to {state}"),
                qp.connection.set_at(AttributeMask::STATE),
            ),
            (None, None) => answer
                .facts
                .push("the peer has never called ibv_modify_qp on it".into()),
        }
    }

    fn tell_key(&self, key: Key, is_unknown: bool, answer: &mut Answer) {
        match self.region(key) {
            Some((object, _)) => {
                answer.at("registered", &object.created);
                answer.at("deregistered", object.destroyed.as_ref());
                if is_unknown && object.destroyed.is_some() {
                    answer.verdict = Verdict::Deregistered;
                }
            }
            None if is_unknown && self.region(Key(key.0.swap_bytes())).is_some() => {
                answer.facts.push(format!(
                    "a region has the key {:#x}: the byte order is wrong",
                    key.0.swap_bytes()
                ));
            }
            None if is_unknown => answer
                .facts
                .push("no current or recent registration has had this key".into()),
            None => {}
        }
    }

    /// Names the receive that fails, which then needs no finding of its own.
    fn tell_receive<'a>(
        &'a mut self,
        qpn: Qpn,
        is_it: impl Fn(&Receive) -> bool,
        answer: &mut Answer,
    ) -> Option<&'a Receive> {
        self.qps
            .entry(qpn)
            .and_modify(|qp| qp.connection.is_explained = true);
        let receive = self
            .receives
            .get(&self.queue_of(qpn)?)?
            .posted
            .iter()
            .find(|receive| is_it(receive))?;
        answer.at("receive posted", &receive.site);
        Some(receive)
    }

    fn tell_receives(&self, qpn: Qpn, answer: &mut Answer) {
        let Some((handle, queue)) = self
            .queue_of(qpn)
            .and_then(|handle| self.receives.get_key_value(&handle))
        else {
            return;
        };
        answer.at("last receive posted", queue.last_post.as_ref());
        if queue.last_post.is_none() {
            answer
                .facts
                .push(format!("no receive has ever been posted for QP {qpn}"));
            answer.at("peer created", self.created(*handle));
        } else if !queue.posted.is_empty() {
            answer.facts.push(format!(
                "messages that the peer has received and not polled: {}",
                queue.posted.len()
            ));
        }
        if let Limit::Fired { .. } = queue.limit {
            answer
                .facts
                .push("its SRQ has raised the limit event, and has not been armed again".into());
        }
    }
}
