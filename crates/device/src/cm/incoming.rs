//! Turns what the protocol reports into new ids and events.

use std::time::Instant;

use super::events::{Event, Queued, Target};
use super::id::{Ends, Entry, Stage, Standing};
use super::route::{self, Route};
use super::terms::{self, Offer, Terms};
use super::transport::Peer;
use super::{Key, Manager, State};
use softverbs_model::{Mtu, QpType, ReadDepths};
use softverbs_os::{emergency_heap, log};
use softverbs_roce::cm::{
    self, CmMessage, CommId, IpCmHeader, Mad, Padded, RejectReason, SidrStatus,
};

/// Why a request does not reach a program.
enum Denial {
    NoListener,
    Rejected(RejectReason),
    /// As in Linux, the request is dropped, so that one of its retries gets in.
    BacklogFull,
}

impl Manager {
    /// Hands a new request to its listener, or turns it away.
    pub(super) fn admit(&self, state: &mut State, now: Instant, id: CommId, peer: Peer, mad: &Mad) {
        let Err(denial) = self.enqueue(state, id, peer, mad) else {
            return;
        };
        let machine = &mut state.machine;
        match (denial, &mad.message) {
            (Denial::BacklogFull, _) => {
                let text =
                    "a listener's backlog is full, so a connection request must wait for its retry";
                self.links.device.log().warn(log::kind("backlog"), text);
            }
            (Denial::Rejected(reason), CmMessage::Req(_)) => {
                let _ = machine.reject(now, id, reason, Padded::default());
            }
            _ => machine.send(peer, mad.rejection().expect("a request can be refused")),
        }
        // A refusal that took no program is repeated just as well without memory.
        machine.forget(now, id);
    }

    fn enqueue(&self, state: &mut State, id: CommId, peer: Peer, mad: &Mad) -> Result<(), Denial> {
        let (call, data) = IpCmHeader::parse(&mad.message).ok_or(Denial::NoListener)?;
        let key = state
            .ports
            .listener(call.space, call.destination)
            .ok_or(Denial::NoListener)?;
        let listener = state.entry(key).map_err(|_| Denial::NoListener)?;
        let is_private = listener
            .ends
            .source
            .is_some_and(|source| source.ip().is_loopback());
        if is_private && !peer.is_on_host() {
            return Err(Denial::NoListener);
        }

        let port = &self.links.device.adapter.port;
        let route = Route::new(port, call.destination.ip(), call.source.ip());
        let mut route = route.ok_or(Denial::NoListener)?;
        let (stage, offer) = match &mad.message {
            CmMessage::Req(request) => {
                let takes = terms::transport(listener.qp_type) == Some(request.transport);
                if !takes || listener.qp_type == QpType::XrcSend {
                    return Err(Denial::Rejected(RejectReason::INVALID_TRANSPORT));
                }
                let mtu = Mtu::try_from(u32::from(request.mtu)).ok();
                let mtu = mtu.filter(|&mtu| mtu <= port.mtu || peer.is_on_host());
                route.follow(
                    &request.path,
                    mtu.ok_or(Denial::Rejected(RejectReason::INVALID_MTU))?,
                );
                let (terms, offer) = Terms::consider(request, mad.modifier, self.max_depth());
                (Stage::Connection(id, terms), offer)
            }
            _ if listener.qp_type == QpType::Ud => (Stage::Lookup(id), Offer::default()),
            _ => return Err(Denial::NoListener),
        };
        if !peer.vouches_for(&self.links.device.adapter, &call, &route) {
            return Err(Denial::Rejected(RejectReason::INVALID_GID));
        }
        if emergency_heap::check().is_err() {
            return Err(Denial::Rejected(RejectReason::NO_RESOURCES));
        }
        match &mut listener.stage {
            Stage::Listening(room @ 1..) => *room -= 1,
            _ => return Err(Denial::BacklogFull),
        }

        let queue = listener.queue.clone();
        let child = Entry {
            stage,
            standing: Standing::Waiting(key),
            options: listener.options,
            ends: Ends {
                source: Some(route::scoped(port, call.destination)),
                destination: Some(route::scoped(port, call.source)),
                route: Some(route),
            },
            ..Entry::new(queue.clone(), listener.space, listener.qp_type)
        };
        let child = state.insert(child);
        state.by_connection.insert(id, child);
        let event = Event::Request(Offer {
            data: data.into(),
            ..offer
        });
        queue.push(
            key.0,
            Queued {
                owner: key,
                child: Some(child),
                event,
            },
        );
        Ok(())
    }

    /// Reports what happened to a connection, unless its id is gone.
    pub(super) fn report(&self, state: &mut State, id: CommId, happened: cm::CmProtocolEvent) {
        let Some(&key) = state.by_connection.get(&id) else {
            return;
        };
        let Ok(entry) = state.entry(key) else { return };
        let (stage, event) = match (happened, entry.stage) {
            (cm::CmProtocolEvent::Accepted(reply, options), Stage::Connection(_, mut terms)) => {
                let offer = terms.settle(&reply, options, self.max_depth());
                (Stage::Connection(id, terms), Event::Response(offer))
            }
            (cm::CmProtocolEvent::Accepted(..), _) => return,
            (cm::CmProtocolEvent::Established, stage) => (stage, Event::Established),
            (cm::CmProtocolEvent::Rejected(reason, data), _) => {
                (Stage::Ended, Event::Rejected(reason, data.0.into()))
            }
            (cm::CmProtocolEvent::TimedOut, _) => (Stage::Ended, Event::TimedOut),
            // A fault has broken it, and the program has been told.
            (
                cm::CmProtocolEvent::Disconnected | cm::CmProtocolEvent::DisconnectTimedOut,
                Stage::Disconnected(_),
            ) => {
                return;
            }
            (cm::CmProtocolEvent::Disconnected, _) => (
                Stage::Disconnected(id),
                Event::Disconnected { timed_out: false },
            ),
            (cm::CmProtocolEvent::DisconnectTimedOut, _) => (
                Stage::Disconnected(id),
                Event::Disconnected { timed_out: true },
            ),
            (cm::CmProtocolEvent::TimeWaitOver, _) => (Stage::Ended, Event::TimeWaitOver),
            (cm::CmProtocolEvent::LookupAnswered(reply), _) => {
                let data = reply.private.0.into();
                let event = match entry
                    .ends
                    .route
                    .filter(|_| reply.status == SidrStatus::FOUND)
                {
                    Some(route) => {
                        let target = Target {
                            address: route.address(),
                            qpn: reply.qpn,
                            qkey: reply.qkey,
                        };
                        Event::Found(target, data)
                    }
                    None => Event::NotFound(reply.status, data),
                };
                (Stage::Ended, event)
            }
        };
        entry.stage = stage;
        entry.report(key, event);
        if let Stage::Ended = stage {
            if let Standing::Waiting(listener) = entry.standing {
                state.withdraw(listener, key);
            }
            state.by_connection.remove(&id);
        }
    }

    fn max_depth(&self) -> ReadDepths {
        self.links.device.limits().read_depths()
    }
}

impl State {
    /// Takes back a request that its sender gave up on before the program saw it.
    fn withdraw(&mut self, listener: Key, child: Key) {
        self.ids.remove(&child);
        if let Ok(Entry {
            stage: Stage::Listening(room),
            queue,
            ..
        }) = self.entry(listener)
        {
            *room += 1;
            queue.purge(listener.0, |queued| queued.child == Some(child));
        }
    }
}
