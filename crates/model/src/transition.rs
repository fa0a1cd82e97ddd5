//! The QP state machine: which transitions exist, and which attributes each needs and allows.
//!
//! The table follows the one that Linux applies to every adapter: `qp_state_table`, which
//! `ib_modify_qp_is_ok` checks, in drivers/infiniband/core/verbs.c.

use super::QpState::{Error as Failed, Init, Reset, Rtr, Rts, Sqd, Sqe};
use super::QpType::{Rc, Uc, Ud, XrcReceive, XrcSend};
use super::{AttributeMask, Error, Limits, Port, QpAttributes, QpState, QpType, Quantity, Result};

/// The arguments of `ibv_modify_qp`. Only the fields that `mask` selects are meaningful.
#[derive(Clone, Copy, Debug)]
pub struct QpChange {
    pub mask: AttributeMask,
    pub state: QpState,
    /// `cur_qp_state`: the state that the program believes the QP to be in.
    pub assumed_state: QpState,
    pub attributes: QpAttributes,
}

macro_rules! mask {
    ($($flag:ident)|*) => { AttributeMask::empty() $(| AttributeMask::$flag)* };
}

/// The required and the optional attributes of a transition, if it exists.
fn rule(qp_type: QpType, from: QpState, to: QpState) -> Option<(AttributeMask, AttributeMask)> {
    let access_or_qkey = if qp_type == Ud {
        mask!(QKEY)
    } else {
        mask!(ACCESS_FLAGS)
    };
    let path = mask!(AV | PATH_MTU | DEST_QPN | RQ_PSN);
    let retries = mask!(TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC);
    let migration = mask!(ALT_PATH | PATH_MIG_STATE);
    let running = match qp_type {
        Ud => mask!(CUR_STATE) | access_or_qkey,
        Uc | XrcSend => mask!(CUR_STATE) | access_or_qkey | migration,
        Rc | XrcReceive => mask!(CUR_STATE | MIN_RNR_TIMER) | access_or_qkey | migration,
    };
    Some(match (from, to, qp_type) {
        (Reset, Failed, _) => return None,
        (_, Reset | Failed, _) => (mask!(), mask!()),
        (Reset, Init, _) => (mask!(PKEY_INDEX | PORT) | access_or_qkey, mask!()),
        (Init, Init, _) => (mask!(), mask!(PKEY_INDEX | PORT) | access_or_qkey),
        (Init, Rtr, Ud) => (mask!(), mask!(PKEY_INDEX) | access_or_qkey),
        (Init, Rtr, Uc | XrcSend) => (path, mask!(ALT_PATH | PKEY_INDEX) | access_or_qkey),
        (Init, Rtr, Rc | XrcReceive) => (
            path | mask!(MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
            mask!(ALT_PATH | PKEY_INDEX) | access_or_qkey,
        ),
        (Rtr, Rts, Ud | Uc) => (mask!(SQ_PSN), running),
        (Rtr, Rts, Rc | XrcSend) => (mask!(SQ_PSN) | retries, running),
        (Rtr, Rts, XrcReceive) => (mask!(SQ_PSN | TIMEOUT), running),
        (Rts | Sqd, Rts, _) => (mask!(), running),
        (Rts, Sqd, _) => (mask!(), mask!(EN_SQD_ASYNC_NOTIFY)),
        (Sqd, Sqd, Ud) => (mask!(), mask!(PKEY_INDEX) | access_or_qkey),
        (Sqd, Sqd, _) => {
            let own = match qp_type {
                Rc => mask!(PORT | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER) | retries,
                XrcSend => mask!(PORT) | retries,
                XrcReceive => mask!(PORT | TIMEOUT | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
                Uc | Ud => mask!(),
            };
            (
                mask!(),
                mask!(AV | PKEY_INDEX) | access_or_qkey | migration | own,
            )
        }
        (Sqe, Rts, Ud | Uc) => (mask!(), mask!(CUR_STATE) | access_or_qkey),
        _ => return None,
    })
}

impl QpChange {
    /// The change as it reaches an adapter. Linux drops the attributes of the half that an XRC QP
    /// lacks (`modify_qp_mask` in uverbs_cmd.c), and drivers cut timers and retry counts to the
    /// width of their fields in the QP context.
    pub fn normalized(mut self, qp_type: QpType) -> Self {
        self.mask -= match qp_type {
            XrcSend => mask!(MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER),
            XrcReceive => mask!(MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY),
            Rc | Uc | Ud => mask!(),
        };
        let attributes = &mut self.attributes;
        attributes.timeout &= 0x1f;
        attributes.min_rnr_timer &= 0x1f;
        attributes.retry_count &= 7;
        attributes.rnr_retry &= 7;
        self
    }

    /// Validates the change for a QP in state `from`, and returns the new state.
    pub fn check(
        &self,
        qp_type: QpType,
        from: QpState,
        limits: &Limits,
        port: &Port,
    ) -> Result<QpState> {
        let to = self.check_mask(qp_type, from)?;
        self.check_values(limits, port)?;
        Ok(to)
    }

    fn check_mask(&self, qp_type: QpType, from: QpState) -> Result<QpState> {
        let mask = self.mask;
        let to = if mask.contains(mask!(STATE)) {
            self.state
        } else {
            from
        };
        if mask.contains(mask!(RATE_LIMIT)) {
            return Err(Error::Unsupported("packet pacing"));
        }
        let (required, optional) =
            rule(qp_type, from, to).ok_or(Error::NoSuchTransition { from, to })?;
        let missing = required - mask;
        let surplus = mask - (required | optional | mask!(STATE));
        if !(missing | surplus).is_empty() {
            Err(Error::TransitionMask {
                qp_type,
                from,
                to,
                missing,
                surplus,
            })
        } else if mask.contains(mask!(CUR_STATE)) && self.assumed_state != from {
            Err(Error::Invalid(
                "cur_qp_state is not the state that the QP is in",
            ))
        } else if mask.contains(mask!(ALT_PATH)) {
            Err(Error::Unsupported("an alternate path"))
        } else {
            Ok(to)
        }
    }

    fn check_values(&self, limits: &Limits, port: &Port) -> Result<()> {
        let given = &self.attributes;
        if self.mask.contains(mask!(PORT)) {
            Port::check_number(given.port.into())?;
        }
        let at_most = |flag, name: Quantity, value: u16, max| match self.mask.contains(flag) {
            true => Error::check_range(name, value, 0, max),
            false => Ok(()),
        };
        at_most(mask!(PKEY_INDEX), "pkey_index".into(), given.pkey_index, 0)?;
        #[rustfmt::skip]
        let bounded = [
            (mask!(MAX_QP_RD_ATOMIC), Quantity::MaxRdAtomic, given.max_rd_atomic, limits.max_qp_init_rd_atom),
            (mask!(MAX_DEST_RD_ATOMIC), Quantity::MaxDestRdAtomic, given.max_dest_rd_atomic, limits.max_qp_rd_atom),
        ];
        for (flag, name, value, max) in bounded {
            at_most(flag, name, value.into(), max)?;
        }
        if self.mask.contains(mask!(PATH_MTU)) && given.path_mtu > port.max_mtu {
            return Err(Error::Invalid("path_mtu is above the port's max_mtu"));
        }
        if self.mask.contains(mask!(AV)) {
            port.check_address(&given.address)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(qp_type: QpType, from: QpState, state: QpState, mask: AttributeMask) -> String {
        let mask = mask | mask!(STATE);
        let change = QpChange {
            mask,
            state,
            assumed_state: Reset,
            attributes: QpAttributes::default(),
        };
        change
            .check_mask(qp_type, from)
            .map_or_else(|error| error.to_string(), |to| to.to_string())
    }

    #[test]
    fn a_wrong_mask_names_what_is_missing_and_what_is_surplus() {
        assert_eq!(
            verdict(Rc, Reset, Init, mask!(PORT | QKEY)),
            "RC QP from RESET to INIT: the mask lacks IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX, \
             and must not have IBV_QP_QKEY"
        );
    }

    #[test]
    fn states_cannot_be_skipped() {
        assert_eq!(
            verdict(Ud, Init, Rts, mask!(SQ_PSN)),
            "a QP cannot go from INIT to RTS"
        );
        assert_eq!(
            verdict(Rc, Failed, Rts, mask!()),
            "a QP cannot go from ERR to RTS"
        );
    }

    #[test]
    fn every_state_but_reset_leads_to_reset_and_to_error() {
        assert_eq!(verdict(Uc, Reset, Reset, mask!()), "RESET");
        assert_eq!(
            verdict(Uc, Reset, Failed, mask!()),
            "a QP cannot go from RESET to ERR"
        );
        for from in [Init, Rtr, Rts, Sqd, Sqe, Failed] {
            assert_eq!(verdict(Uc, from, Reset, mask!()), "RESET");
            assert_eq!(verdict(Uc, from, Failed, mask!()), "ERR");
        }
    }
}
