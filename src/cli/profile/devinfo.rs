//! Picks the devices out of the text of `ibv_devinfo -v`, as people paste it: among prompts and prose,
//! quoted in a mail, with any indentation.

use softverbs_model::text_file;

/// One `key: value`.
#[derive(Clone, Debug)]
pub struct Field {
    pub line: usize,
    pub key: String,
    pub value: String,
}

/// The fields of a device or of a port, in order. A line with no colon is a key with no value.
#[derive(Debug, Default)]
pub struct Fields(pub Vec<Field>);

#[derive(Debug)]
pub struct Device {
    /// Its `hca_id`.
    pub name: Field,
    pub fields: Fields,
    pub ports: Vec<Fields>,
}

impl Fields {
    pub fn get(&self, key: &str) -> Option<&Field> {
        self.0.iter().find(|field| field.key == key)
    }

    /// The flags that are listed under `heading`, each as the bit of its place in `names`.
    pub fn flags(&self, heading: &str, names: &[&str]) -> u32 {
        let under = self
            .0
            .iter()
            .skip_while(|field| field.key != heading)
            .skip(1);
        let listed = under.take_while(|field| !field.key.ends_with("_caps"));
        let bits = listed.filter_map(|field| names.iter().position(|name| *name == field.key));
        bits.fold(0, |mask, bit| mask | 1 << bit)
    }
}

impl Field {
    /// The first word of the value, in decimal or hexadecimal, with or without one of its units.
    pub fn number(&self) -> Option<u64> {
        let word = self.value.split_whitespace().next()?.to_ascii_lowercase();
        let units = ["bytes", "x"];
        let digits = units.iter().find_map(|unit| word.strip_suffix(unit));
        let digits = digits.unwrap_or(&word);
        match digits.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => digits.parse().ok(),
        }
    }

    /// The number in brackets, as in `10.0 Gbps (4)`.
    pub fn code(&self) -> Option<u64> {
        let (_, rest) = self.value.rsplit_once('(')?;
        rest.split_once(')')?.0.parse().ok()
    }
}

impl Device {
    pub fn active_port(&self) -> Option<&Fields> {
        let is_active = |port: &&Fields| port.get("state").and_then(Field::code) == Some(4);
        self.ports.iter().find(is_active)
    }
}

pub fn devices(text: &str) -> Vec<Device> {
    let mut devices: Vec<Device> = Vec::new();
    // What stands before `hca_id`, such as the name of a host, also stands before the lines below.
    let mut margin = "";
    for (number, line) in text_file::lines(text) {
        if let Some(at) = line.find("hca_id:") {
            margin = &line[..at];
            devices.push(Device {
                name: field(number, &line[at..]),
                fields: Fields::default(),
                ports: Vec::new(),
            });
        } else if let Some(device) = devices.last_mut() {
            let field = field(number, line.strip_prefix(margin).unwrap_or(line));
            if field.key == "port" {
                device.ports.push(Fields::default());
            }
            let fields = device.ports.last_mut().unwrap_or(&mut device.fields);
            fields.0.push(field);
        }
    }
    devices
}

fn field(line: usize, text: &str) -> Field {
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '>');
    let (key, value) = text.split_once(':').unwrap_or((text, ""));
    Field {
        line,
        key: key.split_whitespace().collect::<Vec<_>>().join(" "),
        value: value.trim().into(),
    }
}
