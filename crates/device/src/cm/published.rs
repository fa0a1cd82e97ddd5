//! Keeps the arena's list of listeners and unfinished connections up to date, for `softverbs ps`.

use std::collections::BTreeSet;

use softverbs_os::clock;
use softverbs_roce::cm::Handshake;

use super::id::{IdStage, IdState, Ownership};
use super::{IdKey, Manager, State};
use crate::arena::Header;
use crate::arena::cm_ids::{CmId, CmState, SHOWN};

pub(super) struct Published {
    slots: [Option<CmId>; SHOWN],
    /// The ids that wait for a free slot.
    waiting: BTreeSet<IdKey>,
}

impl Default for Published {
    fn default() -> Self {
        Self {
            slots: [None; SHOWN],
            waiting: BTreeSet::new(),
        }
    }
}

impl Published {
    /// Shows an id for as long as it listens, or until its connection is established or has failed.
    pub fn add(&mut self, key: IdKey) {
        self.waiting.insert(key);
    }
}

impl State {
    fn describe(&self, key: IdKey) -> Option<CmId> {
        let IdState {
            stage,
            ownership,
            space,
            ends,
            ..
        } = self.ids.get(&key)?;
        let state = match *stage {
            IdStage::Listening(_) => CmState::Listening,
            _ => match self.machine.handshake(stage.connection()?)? {
                Handshake::RequestSent => CmState::Connecting,
                Handshake::RequestReceived if *ownership == Ownership::Offered => {
                    CmState::Requested
                }
                Handshake::RequestReceived => CmState::Queued,
                Handshake::ReplySent => CmState::Accepted,
                Handshake::ReplyReceived => CmState::Responded,
            },
        };
        Some(CmId::new(
            key.0,
            state,
            *space as u16,
            [ends.source, ends.destination],
        ))
    }
}

impl Manager {
    /// Looks only at the ids that are shown, so it takes no longer with many connections.
    pub(super) fn publish(&self, state: &mut State) {
        let facts = &self.links.device.arena.header::<Header>().about.cm;
        for slot in 0..SHOWN {
            let old = state.published.slots[slot];
            let mut new = old.and_then(|old| state.describe(IdKey(old.key)));
            while new.is_none()
                && let Some(key) = state.published.waiting.pop_first()
            {
                new = state.describe(key);
            }
            let identity = |id: Option<CmId>| id.map(|id| (id.key, id.state));
            if identity(new) != identity(old) {
                new.iter_mut().for_each(|id| id.since = clock());
                state.published.slots[slot] = new;
                facts.set(slot, new);
            }
        }
    }
}
