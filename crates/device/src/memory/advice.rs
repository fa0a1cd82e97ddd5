//! `ibv_advise_mr`: checking and prefetching on-demand pages.

use softverbs_model::profile::require;
use softverbs_model::{Access, Backing, Error, KeyProblem, MemoryProblem, Qpn, Result, Sge};
use softverbs_os::pages;

use super::access::KeyScope;
use super::domain::Pd;

/// What a program wants done with on-demand pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    Prefetch,
    PrefetchForWrite,
    /// Only those pages that are present.
    PrefetchPresent,
}

impl Pd {
    /// Checks on-demand ranges, and faults small ones in.
    pub fn advise(&self, advice: Advice, list: &[Sge]) -> Result<()> {
        let features = self.context.device.profile().features;
        require!(features.on_demand_paging, "on-demand paging")?;
        let write = advice == Advice::PrefetchForWrite;
        let needs = if write {
            Access::LOCAL_WRITE
        } else {
            Access::empty()
        };
        let scope = KeyScope {
            pd: self.number,
            qpn: Qpn::default(),
        };
        for sge in list {
            match self
                .context
                .device
                .view()
                .check_key(&scope.local(*sge, needs))
                .map_err(|fault| fault.problem)
            {
                Ok(Backing::OnDemand(_)) if advice == Advice::PrefetchPresent => {}
                Ok(Backing::OnDemand(address)) => pages::check(address, sge.length.into(), write)?,
                Ok(_) => {
                    return Err(Error::Invalid(
                        "advice needs a region with IBV_ACCESS_ON_DEMAND",
                    ));
                }
                Err(KeyProblem::OutOfBounds { .. }) => {
                    return Err(Error::BadMemory {
                        address: sge.addr,
                        problem: MemoryProblem::Outside,
                    });
                }
                Err(KeyProblem::OtherPd | KeyProblem::Lacks(_)) => {
                    return Err(Error::Os {
                        doing: "prefetch with this lkey",
                        errno: libc::EPERM,
                    });
                }
                Err(_) => return Err(Error::NotLive("region")),
            }
        }
        Ok(())
    }
}
