//! The objects of the traced processes, by the addresses that the programs have for them.

use std::collections::HashMap;
use std::rc::Rc;

use softverbs_model::Qpn;
use softverbs_model::text::plain;

use super::calls::{Object, Process};
use super::record::{Field, FieldValue};

#[derive(Default)]
pub struct Objects {
    /// The live objects of each process, by the process's index.
    live: HashMap<usize, HashMap<u64, Rc<Object>>>,
    count: u64,
}

impl Objects {
    pub fn create(
        &mut self,
        process: &Rc<Process>,
        address: u64,
        name: &str,
        qpn: Option<Qpn>,
    ) -> Rc<Object> {
        self.count += 1;
        let object = Rc::new(Object {
            serial: self.count,
            process: process.clone(),
            name: plain(name),
            qpn,
        });
        self.live
            .entry(process.index)
            .or_default()
            .insert(address, object.clone());
        object
    }

    pub fn get(&self, process: &Process, address: u64) -> Option<&Rc<Object>> {
        self.live.get(&process.index)?.get(&address)
    }

    /// The object at `address`, unless that is null. One whose creation was not recorded is named after
    /// its address.
    pub fn find(&mut self, process: &Rc<Process>, address: u64) -> Option<Rc<Object>> {
        let known = self.get(process, address).cloned();
        (address != 0).then(|| {
            known.unwrap_or_else(|| self.create(process, address, &format!("{address:#x}"), None))
        })
    }

    /// As [`Objects::find`], for a QP whose number is known.
    pub fn find_qp(&mut self, process: &Rc<Process>, address: u64, qpn: Qpn) -> Rc<Object> {
        let known = self
            .get(process, address)
            .filter(|it| it.qpn == Some(qpn))
            .cloned();
        known.unwrap_or_else(|| self.create(process, address, "qp", Some(qpn)))
    }

    pub fn destroy(&mut self, process: &Process, address: u64) -> Option<Rc<Object>> {
        self.live.get_mut(&process.index)?.remove(&address)
    }

    /// Forgets the objects of a process that has ended, and returns them in the order of their creation.
    pub fn destroy_all(&mut self, process: &Process) -> Vec<Rc<Object>> {
        let mut all = Vec::from_iter(
            self.live
                .remove(&process.index)
                .unwrap_or_default()
                .into_values(),
        );
        all.sort_by_key(|object| object.serial);
        all
    }

    pub fn name(&self, process: &Process, address: u64) -> String {
        match self.get(process, address) {
            Some(object) => object.to_string(),
            None if address == 0 => "NULL".into(),
            None => format!("{address:#x}"),
        }
    }

    /// The name and the value of each field, as text that is safe to print.
    pub fn fields(&self, process: &Process, fields: Vec<Field>) -> Vec<(String, String)> {
        let text = |value| match value {
            FieldValue::Text(text) => plain(&text),
            FieldValue::Object(address) => self.name(process, address),
        };
        fields
            .into_iter()
            .map(|field| (plain(&field.name), text(field.value)))
            .collect()
    }
}
