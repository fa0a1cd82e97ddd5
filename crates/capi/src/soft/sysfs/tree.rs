//! The device's files, as the kernel would show those of a PCI adapter. `store` writes them to disk.

use std::fmt::Display;

use crate::soft::devices::VerbsDevice;
use crate::soft::verbs::port_attributes;
use softverbs_abi::IBV_PORT_ACTIVE;
use softverbs_device::Adapter;
use softverbs_device::counters::Counters;
use softverbs_model::{GidType, LinkLayer, Port};

const MELLANOX: u32 = 0x15b3;

#[derive(Debug, Hash)]
pub enum SysfsNode {
    Directory,
    /// A file of one line.
    Line(String),
    /// A link to a path of the tree, or to an absolute one.
    Link(String),
}

/// Nodes by their path from the root. Directories above a node are implied.
#[derive(Debug, Default, Hash)]
pub struct SysfsTree(pub Vec<(String, SysfsNode)>);

impl SysfsTree {
    pub fn of(devices: &[VerbsDevice]) -> Self {
        let mut tree = Self::default();
        tree.line("sys/class/infiniband_verbs", "abi_version", 6);
        // Programs check that the nodes are character devices, which they may read and write.
        tree.link("dev/infiniband", "rdma_cm", "/dev/null");
        // It is shown only on a machine that has no PCI bus of its own.
        tree.0
            .push(("sys/bus/pci/devices".into(), SysfsNode::Directory));
        for device in devices {
            tree.device(&device.adapter);
            tree.port(&device.adapter, device.driver.faults.is_port_down());
        }
        tree
    }

    fn device(&mut self, adapter: &Adapter) {
        let (name, interface) = (adapter.name(), &adapter.port.interface.name);
        let identity = &adapter.profile().identity;
        let guid = hex_groups(&adapter.guid().to_be_bytes());
        self.0
            .extend(Self::of_counters(adapter, Counters::default()).0);

        let pci = &pci_directory(adapter);
        self.line(pci, "vendor", format!("{:#06x}", identity.pci_vendor_id));
        self.line(pci, "device", format!("{:#06x}", identity.vendor_part_id));
        self.line(pci, "numa_node", -1);
        self.link(
            &format!("{pci}/net"),
            interface,
            format!("/sys/class/net/{interface}"),
        );

        let device = &device_directory(adapter);
        self.link("sys/class/infiniband", name, device);
        self.link(device, "device", pci);
        self.line(device, "node_type", "1: CA");
        self.line(device, "node_desc", "softverbs");
        if !identity.board_id.as_str().is_empty() {
            self.line(device, "board_id", &identity.board_id);
        }
        let model = match identity.pci_vendor_id {
            MELLANOX => format!("MT{}", identity.vendor_part_id),
            _ => "softverbs".into(),
        };
        self.line(device, "hca_type", model);
        self.line(device, "hw_rev", format!("{:x}", identity.hw_ver));
        self.line(device, "fw_ver", &identity.fw_ver);
        self.line(device, "node_guid", &guid);
        self.line(device, "sys_image_guid", &guid);
        self.line(device, "uevent", format!("NAME={name}"));

        // As in `ibv_device.dev_name`.
        let node = &format!("uverbs{}", adapter.place);
        let verbs = &format!("{pci}/infiniband_verbs/{node}");
        self.link("sys/class/infiniband_verbs", node, verbs);
        self.link(verbs, "device", pci);
        self.line(verbs, "ibdev", name);
        self.line(verbs, "abi_version", 1);
        self.link("dev/infiniband", node, "/dev/null");
    }

    /// Only the counter files. The libc hooks recognise them by how their names begin.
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

    fn port(&mut self, adapter: &Adapter, is_down: bool) {
        let (directory, port) = (&port_directory(adapter), &adapter.port);
        let attributes = port_attributes(adapter, is_down);
        let link_layer = match port.link_layer {
            LinkLayer::Ethernet => "Ethernet",
            LinkLayer::InfiniBand => "InfiniBand",
        };
        let link = &adapter.profile().port;
        let gigabits = f64::from(link.rate()) / 10.0;
        let rate = format!("{gigabits} Gb/sec ({}X {})", link.lanes, link.speed);
        let (state, physical_state) = match attributes.state {
            IBV_PORT_ACTIVE => ("4: ACTIVE", "5: LinkUp"),
            _ => ("1: DOWN", "2: Polling"),
        };
        self.line(directory, "state", state);
        self.line(directory, "phys_state", physical_state);
        self.line(directory, "link_layer", link_layer);
        self.line(directory, "rate", rate);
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
            .push((format!("{directory}/gid_attrs/ndevs"), SysfsNode::Directory));
        for index in port.table.len()..port.gid_tbl_len {
            self.line(directory, &format!("gids/{index}"), hex_groups(&[0; 16]));
        }
        for (index, (gid, gid_type)) in port.table.iter().enumerate() {
            let gid_type = match gid_type {
                GidType::RoceV2 => "RoCE v2",
                GidType::RoceV1 | GidType::InfiniBand => "IB/RoCE v1",
            };
            self.line(directory, &format!("gids/{index}"), hex_groups(&gid.0));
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
        self.0.push((
            format!("{directory}/{name}"),
            SysfsNode::Line(text.to_string()),
        ));
    }

    fn link(&mut self, directory: &str, name: &str, target: impl Into<String>) {
        self.0.push((
            format!("{directory}/{name}"),
            SysfsNode::Link(target.into()),
        ));
    }
}

/// The device's PCI address. It is among the last of the last bus, where no real device is likely to be.
fn pci_directory(adapter: &Adapter) -> String {
    let slot = 0x1f - adapter.place;
    format!("sys/devices/pci0000:ff/0000:ff:{slot:02x}.7")
}

fn device_directory(adapter: &Adapter) -> String {
    format!("{}/infiniband/{}", pci_directory(adapter), adapter.name())
}

fn port_directory(adapter: &Adapter) -> String {
    format!("{}/ports/{}", device_directory(adapter), Port::NUMBER)
}

/// `fe80:0000:...`, with no group shortened.
fn hex_groups(bytes: &[u8]) -> String {
    let groups = bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}
