use proptest::prelude::*;

use super::WidestOperation::{Atomic, Bind, Rdma, Send};
use super::file::BUILT_IN;
use super::*;

const TYPES: [QpType; 3] = [QpType::Rc, QpType::Uc, QpType::Ud];

fn named(name: &str) -> Profile {
    name.parse().unwrap()
}

fn asking(send_sges: u32, inline: u32) -> Capacities {
    Capacities {
        sends: 1,
        receives: 1,
        send_sges,
        receive_sges: send_sges,
        inline,
    }
}

fn mistake(text: &str) -> String {
    Profile::from_toml(text).unwrap_err().to_string()
}

/// Generates the built-in profiles, and profiles with any valid WQE layout.
fn profiles() -> impl Strategy<Value = Profile> {
    let sizes = (16..300u32, 16..=4096u32, 0..130u32);
    let headers = (0..200u32, 0..200u32, 0..20u32, 0..130u32);
    let made_up = (sizes, headers).prop_filter_map("no room", |((min, max, step), headers)| {
        let (connected, datagram, inline, segment) = headers;
        Profile::from_toml(&format!(
            "version = 1\n[entry]\nmin_size = {min}\nmax_size = {max}\nstep = {step}\n\
             connected_header = {connected}\ndatagram_header = {datagram}\n\
             inline_header = {inline}\ninline_segment = {segment}"
        ))
        .ok()
    });
    let built_in = BUILT_IN.map(|(name, _)| named(name)).to_vec();
    prop_oneof![proptest::sample::select(built_in), made_up]
}

proptest! {
    #[test]
    fn what_is_reported_can_be_created_and_no_more(profile in profiles(), sges in 0.0..=1.0, inline in 0.0..=1.0) {
        for qp_type in TYPES {
            let most = (profile.reported_sges(), profile.wqe.max_inline(qp_type));
            let part = |most: u32, share: f64| (f64::from(most) * share) as u32;
            for (sges, inline) in [most, (part(most.0, sges), part(most.1, inline))] {
                let granted = profile.grant(qp_type, Bind, asking(sges, inline)).unwrap();
                prop_assert!(granted.send_sges >= sges && (inline..=most.1).contains(&granted.inline));
                prop_assert_eq!(profile.grant(qp_type, Bind, granted), Ok(granted));
            }
            prop_assert!(profile.grant(qp_type, Bind, asking(most.0 + 1, 0)).is_err());
            prop_assert!(profile.grant(qp_type, Bind, asking(1, most.1 + 1)).is_err());
        }
    }

    #[test]
    fn an_overstated_max_sge_cannot_be_created(mut profile in profiles()) {
        profile.quirks.overstated_max_sge = true;
        for qp_type in TYPES {
            prop_assert!(profile.grant(qp_type, Bind, asking(profile.reported_sges(), 0)).is_err());
        }
    }

    #[test]
    fn what_is_shown_loads_again(profile in profiles(), description in "[\\PC&&[^\u{fffd}]]*") {
        let profile = Profile { description: description.parse().unwrap(), ..profile };
        prop_assert_eq!(Profile::from_toml(&profile.to_string()), Ok(profile));
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(at in 0..2000usize, len in 0..20usize, new in ".{0,4}") {
        let mut text = named("mlx4").to_string();
        let at = at % (text.len() - len);
        text.replace_range(at..at + len, &new);
        if let Err(mistake) = Profile::from_toml(&text) {
            prop_assert!(mistake.line.is_some() && !mistake.cause.contains(char::is_control), "{mistake}");
        }
    }
}

#[test]
fn the_entries_give_each_adapter_its_known_figures() {
    for (name, sges, connected, datagram) in [
        ("default", 32, 1024, 1024),
        ("mthca-memfull", 59, 972, 940),
        ("mthca-memfree", 27, 460, 428),
        ("mlx4", 32, 912, 884),
        ("mlx5", 30, 828, 956),
        ("rxe", 32, 512, 512),
    ] {
        let profile = named(name);
        let inline = TYPES.map(|qp_type| profile.wqe.max_inline(qp_type));
        assert_eq!(
            (profile.reported_sges(), inline),
            (sges, [connected, connected, datagram]),
            "{name}"
        );
    }
}

#[test]
fn mlx4_spends_a_header_on_each_64_bytes_of_inline_data() {
    let granted = |sges, inline| {
        named("mlx4")
            .grant(QpType::Rc, Bind, asking(sges, inline))
            .unwrap()
            .inline
    };
    assert_eq!(
        [0, 28, 29, 88, 89, 209].map(|inline| granted(1, inline)),
        [28, 28, 88, 88, 208, 448]
    );
    assert_eq!(
        [2, 3, 30, 31].map(|sges| granted(sges, 0)),
        [28, 88, 448, 912]
    );
}

#[test]
fn mlx5_has_only_the_headers_of_the_operations_that_are_named() {
    let inline = |qp_type, widest| {
        let granted = named("mlx5").grant(qp_type, widest, asking(1, 0));
        granted.unwrap().inline
    };
    let widths = [Send, Rdma, Atomic, Bind];
    assert_eq!(widths.map(|it| inline(QpType::Rc, it)), [44, 28, 12, 60]);
    assert_eq!(
        widths.map(|it| inline(QpType::XrcSend, it)),
        [28, 12, 60, 44]
    );
    assert_eq!(inline(QpType::Ud, Send), 60);
}

proptest! {
    #[test]
    fn what_is_granted_covers_the_wish_and_can_be_asked_for_again(
        profile in profiles(), rounds: bool, largest in 0..4_000_000u32,
        depth in 0..20_000u32, sges in 0..33u32, inline in 0..300u32,
    ) {
        let wqe = WqeLayout { round_up_queues: rounds, max_queue_size: largest, ..profile.wqe };
        let profile = Profile { wqe, ..profile };
        let wanted = Capacities { sends: depth, receives: depth, ..asking(sges, inline) };
        if let Ok(granted) = profile.grant(QpType::Rc, Bind, wanted) {
            prop_assert!(granted.sends >= depth && granted.receives >= depth && granted.receive_sges >= sges);
            prop_assert_eq!(profile.grant(QpType::Rc, Bind, granted), Ok(granted));
        }
    }
}

#[test]
fn a_file_changes_only_what_it_names() {
    let text = "version = 1\nextends = 'mthca-memfree'\n[quirks]\noverstated_max_sge = true";
    let (profile, mut expected) = (Profile::from_toml(text).unwrap(), named("mthca-memfree"));
    expected.quirks.overstated_max_sge = true;
    assert_eq!(profile, expected);
    assert_eq!(profile.reported_sges(), 30);
}

#[test]
fn a_file_of_version_1_opens_whole() {
    let text = include_str!("../../../../tests/data/version-1/profile.toml");
    let shown = Profile::from_toml(text).unwrap().to_string();
    let shown: Vec<_> = shown
        .lines()
        .flat_map(|line| line.split(" #").next())
        .collect();
    for line in text
        .lines()
        .filter(|line| line.contains(" = ") && !line.starts_with("version"))
    {
        assert!(shown.contains(&line), "{line}");
    }
}

#[test]
fn a_mistake_is_given_its_line_and_its_cause() {
    for (text, expected) in [
        ("", "line 1: the file must begin with `version = 1`"),
        (
            "colour = 1\nversion = 2",
            "line 2: version is 2: the file is for a newer softverbs; this one reads version 1",
        ),
        (
            "version = '1'",
            "line 1: version is \"1\": it must be the number 1",
        ),
        (
            "hca_id:\tmlx4_0",
            "line 1: this is not TOML; `softverbs profile import` reads the output of ibv_devinfo",
        ),
    ] {
        assert_eq!(mistake(text), expected);
    }
    for (rest, expected) in [
        (
            "[limts]",
            "line 2: \"limts\" is not known; did you mean limits?",
        ),
        (
            "[limits]\nmax_sges = 4",
            "line 3: \"max_sges\" is not known; did you mean max_sge?",
        ),
        ("max_sge = 4", "line 2: max_sge belongs in [limits]"),
        (
            "[port]\nextends = 'mlx4'",
            "line 3: extends belongs above the first table",
        ),
        ("limits = 4", "line 2: [limits] must be a table"),
        (
            "[limits]\nmax_qp = 0",
            "line 3: max_qp is 0: it must be a whole number from 1 to 2147483647",
        ),
        (
            "[limits]\nmax_sge = 65",
            "line 3: max_sge is 65: an entry of 1024 bytes holds only 64; raise max_size in [entry]",
        ),
        (
            "[entry]\ndatagram_header = 1020",
            "line 2: an entry of 1024 bytes has no room for a list behind its headers",
        ),
        (
            "[port]\nmax_mtu = 1500",
            "line 3: max_mtu is 1500: it must be one of [256, 512, 1024, 2048, 4096]",
        ),
        (
            "[features]\nxrc = 'no'",
            "line 3: xrc is \"no\": it must be true or false",
        ),
        (
            "[device]\nfw_ver = 2.4",
            "line 3: fw_ver is 2.4: it must be text in quotes",
        ),
        (
            "[device]\nfw_ver = \"\\u001b[2J\"",
            r#"line 3: fw_ver is "\u{1b}[2J": it must be one line, with no control characters"#,
        ),
        ("[limits]\nmax_qp = 1\nmax_qp = 2", "line 4: duplicate key"),
    ] {
        assert_eq!(mistake(&format!("version = 1\n{rest}")), expected);
    }
    assert!(mistake("version = 1\nextends = 'mxl5'").ends_with("did you mean mlx5?"));
}

#[test]
fn a_file_extends_the_one_beside_it_but_not_itself() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, rest: &str| {
        let path = folder.path().join(name);
        std::fs::write(&path, format!("version = 1\n{rest}")).unwrap();
        path.to_str().unwrap().parse::<Profile>()
    };
    write("base.toml", "[limits]\nmax_qp = 7").unwrap();
    assert_eq!(
        write("top.toml", "extends = 'base.toml'")
            .unwrap()
            .limits
            .max_qp,
        7
    );
    assert_eq!(
        write("base.toml", "\nextends = './top.toml'")
            .unwrap_err()
            .to_string(),
        "line 3: extends is \"./top.toml\": line 2: extends is \"base.toml\": the profiles extend each other in a circle"
    );
}
