//! The device's files, as the kernel would show a PCI adapter's. This is data: `store` writes it.

use std::fmt::Display;

use crate::capi::query::port_attributes;
use crate::device::Adapter;
use crate::device::counters::Counters;
use crate::model::{LinkLayer, Port};

/// The last address of the last bus, where no real device is likely to be.
const PCI_DEVICE: &str = "sys/devices/pci0000:ff/0000:ff:1f.7";
/// The name of the character device, as in `ibv_device.dev_name`.
const VERBS_DEVICE: &str = "uverbs0";

#[derive(Debug, Hash)]
pub enum Node {
    Directory,
    /// A file of one line.
    Line(String),
    /// A link to a path of the tree, or to an absolute one.
    Link(String),
}

/// Nodes by their path from the root. Directories above a node are implied.
#[derive(Debug, Default, Hash)]
pub struct Tree(pub Vec<(String, Node)>);

impl Tree {
    pub fn of(adapter: &Adapter) -> Self {
        let (name, interface) = (adapter.name(), &adapter.port.interface.name);
        let guid = in_groups(&adapter.guid().to_be_bytes());
        let mut tree = Self::of_counters(adapter, Counters::default());

        tree.line(PCI_DEVICE, "vendor", format!("{:#06x}", Adapter::VENDOR));
        tree.line(PCI_DEVICE, "device", format!("{:#06x}", Adapter::PART));
        tree.line(PCI_DEVICE, "numa_node", -1);
        tree.link(
            &format!("{PCI_DEVICE}/net"),
            interface,
            format!("/sys/class/net/{interface}"),
        );

        let device = device_directory(adapter);
        tree.link("sys/class/infiniband", name, &device);
        tree.link(&device, "device", PCI_DEVICE);
        tree.line(&device, "node_type", "1: CA");
        tree.line(&device, "node_desc", "softverbs");
        tree.line(&device, "board_id", "softverbs");
        tree.line(&device, "hca_type", "softverbs");
        tree.line(&device, "fw_ver", Adapter::FIRMWARE);
        tree.line(&device, "node_guid", &guid);
        tree.line(&device, "sys_image_guid", &guid);
        tree.line(&device, "uevent", format!("NAME={name}"));
        tree.port(adapter);

        let verbs = format!("{PCI_DEVICE}/infiniband_verbs/{VERBS_DEVICE}");
        tree.line("sys/class/infiniband_verbs", "abi_version", 6);
        tree.link("sys/class/infiniband_verbs", VERBS_DEVICE, &verbs);
        tree.link(&verbs, "device", PCI_DEVICE);
        tree.line(&verbs, "ibdev", name);
        tree.line(&verbs, "abi_version", 1);

        // Programs check that these are character devices, which they may read and write.
        tree.link("dev/infiniband", VERBS_DEVICE, "/dev/null");
        tree.link("dev/infiniband", "rdma_cm", "/dev/null");
        tree
    }

    /// Just the counter files. `hooks.c` knows them by how their names begin.
    pub fn of_counters(adapter: &Adapter, totals: Counters) -> Self {
        let directory = &format!("{}/counters", port_directory(adapter));
        let mut tree = Self::default();
        // InfiniBand counts data in words of four bytes.
        tree.line(directory, "port_xmit_data", totals.sent_bytes / 4);
        tree.line(directory, "port_rcv_data", totals.received_bytes / 4);
        tree.line(directory, "port_xmit_packets", totals.sent_packets);
        tree.line(directory, "port_rcv_packets", totals.received_packets);
        let directory = &format!("{}/hw_counters", port_directory(adapter));
        totals
            .incidents()
            .for_each(|(name, count)| tree.line(directory, name, count));
        tree
    }

    fn port(&mut self, adapter: &Adapter) {
        let (directory, port) = (&port_directory(adapter), &adapter.port);
        let attributes = port_attributes(adapter);
        let (link_layer, gid_type) = match port.link_layer {
            LinkLayer::Ethernet => ("Ethernet", "RoCE v2"),
            LinkLayer::InfiniBand => ("InfiniBand", "IB/RoCE v1"),
        };
        self.line(directory, "state", "4: ACTIVE");
        self.line(directory, "phys_state", "5: LinkUp");
        self.line(directory, "link_layer", link_layer);
        self.line(directory, "rate", "100 Gb/sec (4X EDR)");
        self.line(
            directory,
            "cap_mask",
            format!("{:#010x}", attributes.port_cap_flags),
        );
        self.line(directory, "lid", format!("{:#x}", attributes.lid));
        self.line(directory, "lid_mask_count", attributes.lmc);
        self.line(directory, "sm_lid", format!("{:#x}", attributes.sm_lid));
        self.line(directory, "sm_sl", attributes.sm_sl);
        self.line(directory, "pkeys/0", format!("{:#x}", Port::PKEY));
        self.0
            .push((format!("{directory}/gid_attrs/ndevs"), Node::Directory));
        for index in port.gids.len()..port.gid_table_len() {
            self.line(directory, &format!("gids/{index}"), in_groups(&[0; 16]));
        }
        for (index, gid) in port.gids.iter().enumerate() {
            self.line(directory, &format!("gids/{index}"), in_groups(&gid.0));
            self.line(directory, &format!("gid_attrs/types/{index}"), gid_type);
            if port.link_layer == LinkLayer::Ethernet {
                self.line(
                    directory,
                    &format!("gid_attrs/ndevs/{index}"),
                    &port.interface.name,
                );
            }
        }
    }

    fn line(&mut self, directory: &str, name: &str, text: impl Display) {
        self.0
            .push((format!("{directory}/{name}"), Node::Line(text.to_string())));
    }

    fn link(&mut self, directory: &str, name: &str, target: impl Into<String>) {
        self.0
            .push((format!("{directory}/{name}"), Node::Link(target.into())));
    }
}

fn device_directory(adapter: &Adapter) -> String {
    format!("{PCI_DEVICE}/infiniband/{}", adapter.name())
}

fn port_directory(adapter: &Adapter) -> String {
    format!("{}/ports/{}", device_directory(adapter), Port::NUMBER)
}

/// `fe80:0000:...`, with no group shortened.
fn in_groups(bytes: &[u8]) -> String {
    let groups = bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}
