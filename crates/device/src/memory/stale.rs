//! Telling the user of a request that reaches pages which have left their addresses.
//!
//! The request succeeds, as on an adapter, but the program does not see those bytes where it expects.

use softverbs_model::trace::{Hint, UnmapCause};
use softverbs_model::{Key, KeyKind, KeyUse, Qpn};
use softverbs_os::{log, trace};

use crate::arena::ProcessView;
use crate::arena::owner::StaleAccess;
use crate::process::Device;

impl StaleAccess {
    /// Tells the checker of a remote access, and returns whether it has reported it. It finds the use of
    /// an lkey at the post.
    fn trace(self) -> bool {
        self.is_remote
            && trace::emit(|| Hint::StaleAccess {
                qpn: Qpn::new(self.qpn),
                rkey: Key(self.key),
                address: self.address,
                len: self.len,
                is_forked: self.how == UnmapCause::Forked as u8,
            })
    }
}

impl Device {
    /// Reports an access to this process's memory.
    pub(crate) fn report_stale(&self, touch: StaleAccess) {
        if touch.trace() || !touch.is_remote && trace::is_on() {
            return;
        }
        // The fork itself has been logged.
        let how = UnmapCause::from_number(touch.how).filter(|how| *how != UnmapCause::Forked);
        let Some(how) = how else { return };
        let (StaleAccess { address, len, .. }, verb) = (touch, how.verb());
        let (qpn, key) = (Qpn::new(touch.qpn), Key(touch.key));
        let side = if touch.is_remote { "rkey" } else { "lkey" };
        self.adapter.log.warn(
            log::kind("stale registration"),
            format_args!(
                "QP {qpn}: stale registration: {len} bytes at {address:#x} with {side} {key} lie in \
                 memory that was {verb} after it was registered; as on an adapter, the request uses \
                 the old pages"
            ),
        );
    }
}

impl ProcessView<'_> {
    #[cold]
    pub(super) fn report_stale(&self, wanted: &KeyUse, how: UnmapCause) {
        let touch = StaleAccess {
            qpn: wanted.qpn.get(),
            key: wanted.key.0,
            is_remote: wanted.side == KeyKind::Remote,
            address: wanted.address,
            len: wanted.len,
            how: how as u8,
        };
        let is_first = || (self.key_slot(wanted.key)).is_some_and(|slot| slot.is_first_report());
        if self.keys.is_some() || !touch.trace() && is_first() {
            self.owner.inspect(|owner| owner.report_stale(touch));
        }
    }
}
