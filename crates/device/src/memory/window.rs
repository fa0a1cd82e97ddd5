//! Memory windows, which a send queue binds and invalidates.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use softverbs_model::profile::require;
use softverbs_model::{Bind, CompletionError, DeliveryError, Key, Region, Result};
use softverbs_os::lock;

use super::Memory;
use super::access::KeyScope;
use super::domain::Pd;
use super::keys::KeyEntry;
use crate::process::context::Context;
use crate::runtime::life::{Claim, Life};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Serves every QP of its protection domain, and is bound again at will.
    One,
    /// Serves the QP that bound it, until it is invalidated.
    Two,
}

#[derive(Debug)]
pub struct Window {
    pub context: Arc<Context>,
    memory: Arc<Memory>,
    /// Its key before the first bind.
    pub key: Key,
    life: Life,
}

impl Window {
    pub fn new(pd: &Pd, window_type: WindowType) -> Result<Self> {
        let memory = &pd.memory;
        require!(memory.device.limits().max_mw > 0, "a memory window")?;
        let has_type =
            window_type == WindowType::One || memory.device.profile().features.type_2_windows;
        require!(has_type, "a type 2 window")?;
        let life = Life::new(
            "window",
            vec![pd.life.claim()?, memory.quotas.windows.claim(1)?],
        );
        let entry = KeyEntry::new(memory)?;
        let key = entry.key;
        lock(&memory.windows.0).windows.insert(
            key.id(),
            State {
                entry,
                window_type,
                pd: pd.number,
                region: None,
            },
        );
        Ok(Self {
            context: Arc::clone(&pd.context),
            memory: Arc::clone(&pd.memory),
            key,
            life,
        })
    }

    pub fn destroy(&self) -> Result<()> {
        let _claims = self.life.end()?;
        let memory = &self.memory;
        // Until its users are done, a change to its region's pages must still find it.
        memory.withdraw_key(self.key.id());
        let state = lock(&memory.windows.0).windows.remove(&self.key.id());
        if let Some(state) = state {
            // A bind may have come in between.
            state.entry.withdraw(memory);
            state.entry.release(memory);
        }
        Ok(())
    }
}

/// A device's windows and the regions that they may be bound to, by key id.
#[derive(Debug, Default)]
pub(crate) struct Windows(Mutex<Tables>);

#[derive(Debug, Default)]
struct Tables {
    windows: BTreeMap<u32, State>,
    bindable: BTreeMap<u32, Arc<Life>>,
}

#[derive(Debug)]
struct State {
    entry: KeyEntry,
    window_type: WindowType,
    pd: u32,
    /// The id of the region that it is bound to.
    region: Option<(u32, Claim)>,
}

impl State {
    fn bound(&self, memory: &Memory) -> Option<Region> {
        memory.device.view().region(self.entry.key)
    }

    /// Unbinds the window. Returns `Busy` while a peer is in the middle of using it.
    fn close(&mut self, memory: &Memory) -> Result<(), DeliveryError> {
        let view = memory.device.view();
        memory.invalidate_key(self.entry.key.id());
        if view
            .header()
            .pins
            .uses(|id| id == self.entry.key.id())
            .any(|begun| begun.holder(&view).is_some())
        {
            return Err(DeliveryError::Busy);
        }
        self.region = None;
        Ok(())
    }
}

impl Tables {
    fn window(
        windows: &mut BTreeMap<u32, State>,
        key: Key,
        scope: KeyScope,
    ) -> Result<&mut State, CompletionError> {
        let window = windows
            .get_mut(&key.id())
            .ok_or(CompletionError::Window("the key is not that of a window"))?;
        match window.pd == scope.pd {
            true => Ok(window),
            false => Err(CompletionError::Window(
                "the window and the QP are in different protection domains",
            )),
        }
    }
}

impl Windows {
    pub fn set_bindable(&self, lkey: Key, region: Option<&Arc<Life>>) {
        let bindable = &mut lock(&self.0).bindable;
        match region {
            Some(life) => bindable.insert(lkey.id(), Arc::clone(life)),
            None => bindable.remove(&lkey.id()),
        };
    }

    /// Calls `visit` with the ids of a region's windows. None is bound meanwhile.
    pub fn with_bound_to<T>(&self, region: u32, visit: impl FnOnce(Vec<u32>) -> T) -> T {
        let tables = lock(&self.0);
        let is_bound = |state: &State| matches!(state.region, Some((id, _)) if id == region);
        let bound = tables.windows.iter().filter(|(_, state)| is_bound(state));
        visit(bound.map(|(id, _)| *id).collect())
    }

    /// Releases the regions of the windows that peers have invalidated, if `region` is in use. A peer
    /// cannot do that itself.
    pub fn release_closed(&self, memory: &Memory, region: &Life) {
        if region.check_unused().is_err() {
            let mut tables = lock(&self.0);
            for window in tables.windows.values_mut() {
                if window.region.is_some() && window.bound(memory).is_none() {
                    let _still_in_use = window.close(memory);
                }
            }
        }
    }

    pub fn bind(&self, memory: &Memory, bind: &Bind, scope: KeyScope) -> Result<(), DeliveryError> {
        let Tables { windows, bindable } = &mut *lock(&self.0);
        let window = Tables::window(windows, bind.key, scope)?;
        let qpn = Some(scope.qpn).filter(|_| window.window_type == WindowType::Two);
        if qpn.is_some() && window.bound(memory).is_some() {
            return Err(CompletionError::Window(
                "a type 2 window must be invalidated before it is bound again",
            )
            .into());
        }
        if bind.len == 0 {
            return if qpn.is_none() {
                window.close(memory)
            } else {
                Err(CompletionError::Window("a type 2 window cannot be empty").into())
            };
        }
        let claim = bindable
            .get(&bind.region.id())
            .and_then(|life| life.claim().ok());
        let region = memory.device.view().region(bind.region);
        let region = region.filter(|region| region.lkey == Some(bind.region));
        let opened = region
            .ok_or(CompletionError::Window("the region is not registered"))?
            .window(bind, scope.pd, qpn)?;
        let claim = claim.ok_or(CompletionError::Window("the region is being deregistered"))?;
        window.close(memory)?;
        window.region = Some((bind.region.id(), claim));
        let extents = memory.device.key_table.extents(bind.region.id());
        (window.entry).publish_with(memory, &opened, extents);
        Ok(())
    }

    pub fn invalidate(
        &self,
        memory: &Memory,
        key: Key,
        scope: KeyScope,
    ) -> Result<(), DeliveryError> {
        let windows = &mut lock(&self.0).windows;
        let window = Tables::window(windows, key, scope)?;
        if window.window_type == WindowType::One {
            return Err(CompletionError::Window(
                "a type 1 window cannot be invalidated; bind it with the length 0",
            )
            .into());
        }
        if let Some(bound) = window.bound(memory) {
            if bound.rkey != Some(key) {
                return Err(CompletionError::Window("the window is bound with another key").into());
            }
            if bound.qpn != Some(scope.qpn) {
                return Err(CompletionError::Window("the window is bound to another QP").into());
            }
        }
        window.close(memory)
    }
}
