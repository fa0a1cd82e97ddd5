//! The object behind a program's `ibv_context` pointer.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::table::{self, CObject, DestroyOrder, VerbsObject};
use softverbs_abi::*;
use softverbs_device::{Context, Driver, Session};
use softverbs_model::Result;

pub struct ContextObject {
    pub session: Session,
    pub context: Arc<Context>,
    /// The address of its `ibv_context`, under which its objects are registered.
    pub address: AtomicUsize,
}

impl ContextObject {
    pub fn open(driver: &Driver, address: usize) -> Result<Self> {
        let session = driver.open()?;
        Ok(Self {
            context: Arc::clone(&session.context),
            session,
            address: address.into(),
        })
    }
}

impl VerbsObject for ContextObject {
    type C = verbs_context;
    type Public = ibv_context;
    const OFFSET: usize = offset_of!(verbs_context, context);
    const NAME: &str = "context";
    const DESTROY_ORDER: DestroyOrder = DestroyOrder::Context;

    fn destroy(&self) -> Result<()> {
        self.session
            .close(|| table::destroy_all_of(self.address.load(Relaxed)));
        Ok(())
    }
}

/// The live context at `context`. The pointer is looked up, and not followed.
pub fn find_context(context: *const ibv_context) -> Result<Arc<CObject<ContextObject>>> {
    table::find(context)
}

/// Fails unless an object of the context `owner` belongs to the context that the call was given.
pub fn check_same_context(context: *const ibv_context, owner: &Context) -> Result<()> {
    find_context(context)?.context.check_same(owner)
}
