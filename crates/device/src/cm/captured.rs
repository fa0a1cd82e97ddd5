//! Gives the CM messages that stay on this host their connection's addresses in a capture. Wireshark
//! needs those to tie the messages to the connection's packets.

use std::collections::{HashMap, VecDeque};

use softverbs_model::Gid;
use softverbs_roce::cm::{CmMessage, CommId, IpCmHeader, Mad};

/// The most connections whose addresses are remembered. A connection's last messages outlive its id.
const REMEMBERED: usize = 1 << 16;

/// The client's and the server's address of each connection, by the client's communication id. That
/// begins with its process's block, and so is unique on the host.
#[derive(Default)]
pub(super) struct Addresses {
    by_client: HashMap<CommId, [Gid; 2]>,
    oldest_first: VecDeque<CommId>,
}

impl Addresses {
    /// Remembers the addresses in a request.
    pub fn learn(&mut self, mad: &Mad) {
        let ends = match (&mad.message, IpCmHeader::parse(&mad.message)) {
            (CmMessage::Req(request), _) => [request.path.local_gid, request.path.remote_gid],
            (_, Some((call, _))) => [call.source.ip().into(), call.destination.ip().into()],
            (_, None) => return,
        };
        let client = mad.message.ids().local;
        if self.by_client.insert(client, ends).is_none() {
            self.oldest_first.push_back(client);
        }
        if self.oldest_first.len() > REMEMBERED
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_client.remove(&oldest);
        }
    }

    /// The source and the destination of a message.
    pub fn of(&self, mad: &Mad) -> Option<[Gid; 2]> {
        let ids = mad.message.ids();
        let answer = || {
            self.by_client
                .get(&ids.remote)
                .map(|[client, server]| [*server, *client])
        };
        self.by_client.get(&ids.local).copied().or_else(answer)
    }
}
