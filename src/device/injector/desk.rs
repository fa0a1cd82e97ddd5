//! Where a running device takes the orders of `softverbs inject`, from its own user only.
//!
//! An order is one message on a new connection: a spec, or [`CLEAR`]. The answer is [`DONE`], or the
//! reason for a refusal.

use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;

use crate::device::engine::{Task, Watched};
use crate::device::{Adapter, Device};
use crate::model::injection::Injection;
use crate::model::{Block, Result};
use crate::os::socket::{Connection, Listener, Name};
use crate::os::{Doing, lock};

pub const CLEAR: &str = "clear";
pub const DONE: &str = "done";

pub fn name(block: Block) -> Name {
    Name::new(format_args!("faults/{}", block.0))
}

#[derive(Debug)]
pub(super) struct Desk {
    this: Weak<Self>,
    device: Weak<Device>,
    listener: Mutex<Option<Watched<Listener>>>,
    /// Those whose order has not come yet.
    calls: Mutex<Vec<Watched<Connection>>>,
}

impl Desk {
    pub fn open(device: &Arc<Device>) -> Result<Arc<Self>> {
        let desk = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            device: Arc::downgrade(device),
            listener: Mutex::default(),
            calls: Mutex::default(),
        });
        let listener = match Listener::bind(&name(device.block())) {
            // The block's last owner is in the middle of dying. All but `inject` works without.
            Err(Errno::ADDRINUSE) => return Ok(desk),
            bound => bound.doing("listen on a socket")?,
        };
        let mut watched = lock(&desk.listener);
        *watched = Some(device.engine.watch(listener, desk.this.clone())?);
        drop(watched);
        Ok(desk)
    }
}

fn obey(adapter: &Adapter, order: &[u8]) -> String {
    let order = String::from_utf8_lossy(order);
    let outcome = match &*order {
        CLEAR => {
            adapter.disarm(|_| true);
            Ok(())
        }
        spec => (spec.parse()).and_then(|fault| Adapter::arm_on([adapter], &fault).map(drop)),
    };
    outcome.map_or_else(|refusal| refusal.to_string(), |()| DONE.into())
}

impl Task for Desk {
    fn run(&self) {
        let Some(device) = self.device.upgrade() else {
            return;
        };
        let calls = &mut *lock(&self.calls);
        let next = || lock(&self.listener).as_ref()?.accept().ok()?;
        let watch = |call| device.engine.watch(call, self.this.clone()).ok();
        calls.extend(std::iter::from_fn(next).filter_map(watch));
        calls.retain(|call| match call.receive(&mut [0; Injection::MAX_LEN]) {
            Err(Errno::AGAIN) => true,
            // One who has given up on a stopped process has said that nothing was done.
            Ok((order, _)) if !call.has_hung_up() => {
                let _ = call.send(obey(&device.adapter, order).as_bytes(), &[]);
                false
            }
            _ => false,
        });
    }
}
