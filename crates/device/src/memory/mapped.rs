//! Finding registered memory of this process that has been unmapped or protected since, by a call
//! that no hook saw.
//!
//! The kernel checks the pages as it copies to another process, but our own copy would crash. So a copy
//! for the wire, which happens at a time that the program does not choose, checks them first. A wrong key
//! is left for the copy to find.

use std::ops::Range;

use softverbs_model::{Access, Backing, KeyError, KeyProblem, KeyUse, Sge};
use softverbs_os::pages::MappingProbe;

use super::access::KeyScope;
use crate::arena::ProcessView;

/// As many bytes as a batch of packets carries.
const AHEAD: u32 = 1 << 16;

/// Some bytes of a message.
#[derive(Clone, Copy, Debug)]
pub struct MessagePart {
    pub offset: u32,
    pub len: u32,
    /// Whether more may follow.
    pub goes_on: bool,
}

impl ProcessView<'_> {
    /// Checks `part` of an access.
    pub(crate) fn check_pages(
        &self,
        probe: &mut MappingProbe,
        wanted: &KeyUse,
        part: Range<u32>,
    ) -> Result<(), KeyError> {
        if !self.memory.is_own() {
            return Ok(());
        }
        // The check may fault a page in, so a deregistration must wait for it. Only our own threads can
        // hold the pins that we need.
        let _pin = loop {
            match self.pin(wanted.key.id()) {
                Ok(pin) => break pin,
                Err(_) => std::thread::yield_now(),
            }
        };
        let Ok(Backing::Pages(start)) = self.check_key(wanted) else {
            return Ok(());
        };
        let write = !(wanted.needs - Access::REMOTE_READ).is_empty();
        let (address, ahead) = (
            start + u64::from(part.start),
            AHEAD.min(wanted.len - part.end),
        );
        (probe.is_usable(address, part.end - part.start, ahead, write))
            .then_some(())
            .ok_or_else(|| wanted.error(KeyProblem::Unmapped))
    }

    /// Checks `part` of a work request's list.
    pub(crate) fn check_list_pages(
        &self,
        probe: &mut MappingProbe,
        scope: KeyScope,
        list: impl Iterator<Item = Sge> + Clone,
        part: MessagePart,
        needs: Access,
    ) -> Result<(), KeyError> {
        // A buffer that is to be filled is undefined until its completion.
        if needs == Access::LOCAL_WRITE
            && !part.goes_on
            && self.memory.is_own()
            && let Some(piece) = Sge::slice(list.clone(), part.offset, part.len).next()
            && piece.length == part.len
            && self.with_piece(scope, piece, |buffer| Ok(probe.can_overwrite(buffer))) == Ok(true)
        {
            return Ok(());
        }
        let mut left = part.len;
        let with_next = left.saturating_add(if part.goes_on { AHEAD } else { 0 });
        for piece in Sge::slice(list, part.offset, with_next) {
            if left == 0 {
                break;
            }
            let len = left.min(piece.length);
            self.check_pages(probe, &scope.local(piece, needs), 0..len)?;
            left -= len;
        }
        Ok(())
    }
}
