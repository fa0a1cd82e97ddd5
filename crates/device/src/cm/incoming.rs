//! Turns what the protocol reports into new ids and events.

use std::time::Instant;

use softverbs_model::{Mtu, QpType, ReadDepths};
use softverbs_os::emergency_heap;
use softverbs_roce::cm::{self, CmMessage, CommId, IpCmHeader, Mad, Padded, SidrStatus};

use super::events::{Event, Queued, Target};
use super::failures::NotDelivered;
use super::id::{Ends, IdStage, IdState, Ownership};
use super::route::{self, Route};
use super::terms::{self, Negotiated, Offer};
use super::transport::CmPeer;
use super::{IdKey, Manager, State};

impl Manager {
    /// Hands a new request to its listener, or turns it away.
    pub(super) fn admit(
        &self,
        state: &mut State,
        now: Instant,
        id: CommId,
        peer: CmPeer,
        mad: &Mad,
    ) {
        let Err(denial) = self.enqueue(state, id, peer, mad) else {
            return;
        };
        let call = IpCmHeader::parse(&mad.message).map(|(call, _)| call);
        // A caller in this very process logs its own failure.
        if peer != CmPeer::Own || !matches!(denial, NotDelivered::NoListener) {
            self.log_denial(denial, call.map(|call| [call.source, call.destination]));
        }
        let machine = &mut state.machine;
        match (denial.reason(), &mad.message) {
            _ if matches!(denial, NotDelivered::BacklogFull) => {}
            (Some(reason), CmMessage::Req(_)) => {
                let _ = machine.reject(now, id, reason, Padded::default());
            }
            _ => machine.send(peer, mad.rejection().expect("a request can be refused")),
        }
        // A retry of a request that no program has seen can be refused again with no state kept.
        machine.forget(now, id);
    }

    fn enqueue(
        &self,
        state: &mut State,
        id: CommId,
        peer: CmPeer,
        mad: &Mad,
    ) -> Result<(), NotDelivered> {
        let (call, data) = IpCmHeader::parse(&mad.message).ok_or(NotDelivered::OtherService)?;
        let key = state
            .ports
            .listener(call.space, call.destination)
            .ok_or(NotDelivered::NoListener)?;
        let listener = state.entry(key).map_err(|_| NotDelivered::NoListener)?;
        let is_private = listener
            .ends
            .source
            .is_some_and(|source| source.ip().is_loopback());
        if is_private && !peer.is_on_host() {
            return Err(NotDelivered::PrivateListener);
        }

        let port = &self.links.device.adapter.port;
        let route = Route::new(port, call.destination.ip(), call.source.ip());
        let mut route = route.ok_or(NotDelivered::OtherInterface)?;
        let (stage, offer) = match &mad.message {
            CmMessage::Req(request) => {
                let takes = terms::transport(listener.qp_type) == Some(request.transport);
                if !takes || listener.qp_type == QpType::XrcSend {
                    return Err(NotDelivered::Transport(listener.qp_type));
                }
                let mtu = Mtu::try_from(u32::from(request.mtu)).ok();
                let mtu = mtu.filter(|&mtu| mtu <= port.mtu || peer.is_on_host());
                route.follow(&request.path, mtu.ok_or(NotDelivered::Mtu(port.mtu))?);
                let (terms, offer) = Negotiated::consider(request, mad.modifier, self.max_depth());
                (IdStage::Connection(id, terms), offer)
            }
            _ if listener.qp_type == QpType::Ud => (IdStage::Lookup(id), Offer::default()),
            _ => return Err(NotDelivered::NoListener),
        };
        if !peer.may_claim(&self.links.device.adapter, &call, &route) {
            return Err(NotDelivered::Addresses);
        }
        if emergency_heap::check().is_err() {
            return Err(NotDelivered::NoMemory);
        }
        match &mut listener.stage {
            IdStage::Listening(room @ 1..) => *room -= 1,
            _ => return Err(NotDelivered::BacklogFull),
        }

        let queue = listener.queue.clone();
        let child = IdState {
            stage,
            ownership: Ownership::Waiting(key),
            options: listener.options,
            ends: Ends {
                source: Some(route::scoped(port, call.destination)),
                destination: Some(route::scoped(port, call.source)),
                route: Some(route),
            },
            ..IdState::new(queue.clone(), listener.space, listener.qp_type)
        };
        let child = state.insert(child);
        state.by_connection.insert(id, child);
        state.published.add(child);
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
        self.log_failure(entry, &happened);
        let (stage, event) = match (happened, entry.stage) {
            (cm::CmProtocolEvent::Accepted(reply, options), IdStage::Connection(_, mut terms)) => {
                let offer = terms.settle(&reply, options, self.max_depth());
                (IdStage::Connection(id, terms), Event::Response(offer))
            }
            (cm::CmProtocolEvent::Accepted(..), _) => return,
            (cm::CmProtocolEvent::Established, stage) => (stage, Event::Established),
            (cm::CmProtocolEvent::Rejected(reason, data), _) => {
                (IdStage::Ended, Event::Rejected(reason, data.0.into()))
            }
            (cm::CmProtocolEvent::TimedOut, _) => (IdStage::Ended, Event::TimedOut),
            // A fault has broken it, and the program has been told.
            (
                cm::CmProtocolEvent::Disconnected | cm::CmProtocolEvent::DisconnectTimedOut,
                IdStage::Disconnected(_),
            ) => {
                return;
            }
            (cm::CmProtocolEvent::Disconnected, _) => (
                IdStage::Disconnected(id),
                Event::Disconnected { timed_out: false },
            ),
            (cm::CmProtocolEvent::DisconnectTimedOut, _) => (
                IdStage::Disconnected(id),
                Event::Disconnected { timed_out: true },
            ),
            (cm::CmProtocolEvent::TimeWaitOver, _) => (IdStage::Ended, Event::TimeWaitOver),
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
                (IdStage::Ended, event)
            }
        };
        entry.stage = stage;
        entry.report(key, event);
        if let IdStage::Ended = stage {
            if let Ownership::Waiting(listener) = entry.ownership {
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
    fn withdraw(&mut self, listener: IdKey, child: IdKey) {
        self.ids.remove(&child);
        if let Ok(IdState {
            stage: IdStage::Listening(room),
            queue,
            ..
        }) = self.entry(listener)
        {
            *room += 1;
            queue.purge(listener.0, |queued| queued.child == Some(child));
        }
    }
}
