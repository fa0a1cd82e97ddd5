//! Conversions between `enum ibv_rate`, megabits a second and multiples of 2.5 Gb/s.

use crate::soft::entry::exported;
use crate::support::convention::OrZero;
use softverbs_abi::*;

struct Rate {
    code: u32,
    /// The signalling rate, which for some is above the nominal one.
    mbps: c_int,
    /// The multiple of 2.5 Gb/s. Of the FDR and EDR rates, only 28 Gb/s has one.
    multiple: Option<c_int>,
}

const fn rate(code: u32, mbps: c_int, multiple: Option<c_int>) -> Rate {
    Rate {
        code,
        mbps,
        multiple,
    }
}

const RATES: &[Rate] = &[
    rate(IBV_RATE_2_5_GBPS, 2_500, Some(1)),
    rate(IBV_RATE_5_GBPS, 5_000, Some(2)),
    rate(IBV_RATE_10_GBPS, 10_000, Some(4)),
    rate(IBV_RATE_14_GBPS, 14_062, None),
    rate(IBV_RATE_20_GBPS, 20_000, Some(8)),
    rate(IBV_RATE_25_GBPS, 25_781, None),
    rate(IBV_RATE_28_GBPS, 28_125, Some(11)),
    rate(IBV_RATE_30_GBPS, 30_000, Some(12)),
    rate(IBV_RATE_40_GBPS, 40_000, Some(16)),
    rate(IBV_RATE_50_GBPS, 53_125, Some(20)),
    rate(IBV_RATE_56_GBPS, 56_250, None),
    rate(IBV_RATE_60_GBPS, 60_000, Some(24)),
    rate(IBV_RATE_80_GBPS, 80_000, Some(32)),
    rate(IBV_RATE_100_GBPS, 103_125, None),
    rate(IBV_RATE_112_GBPS, 112_500, None),
    rate(IBV_RATE_120_GBPS, 120_000, Some(48)),
    rate(IBV_RATE_168_GBPS, 168_750, None),
    rate(IBV_RATE_200_GBPS, 206_250, None),
    rate(IBV_RATE_300_GBPS, 309_375, None),
    rate(IBV_RATE_400_GBPS, 425_000, Some(160)),
    rate(IBV_RATE_600_GBPS, 637_500, Some(240)),
    rate(IBV_RATE_800_GBPS, 850_000, Some(320)),
    rate(IBV_RATE_1200_GBPS, 1_275_000, Some(480)),
];

fn by_code(code: u32) -> Option<&'static Rate> {
    RATES.iter().find(|rate| rate.code == code)
}

fn code_where(matches: impl Fn(&&Rate) -> bool) -> u32 {
    RATES
        .iter()
        .find(matches)
        .map_or(IBV_RATE_MAX, |rate| rate.code)
}

exported!(
    fn ibv_rate_to_mult(code: u32) -> OrZero<c_int> {
        Ok(by_code(code).and_then(|rate| rate.multiple).unwrap_or(-1))
    }

    fn ibv_rate_to_mbps(code: u32) -> OrZero<c_int> {
        Ok(by_code(code).map_or(-1, |rate| rate.mbps))
    }

    fn mult_to_ibv_rate(multiple: c_int) -> OrZero<u32> {
        Ok(code_where(|rate| rate.multiple == Some(multiple)))
    }

    fn mbps_to_ibv_rate(mbps: c_int) -> OrZero<u32> {
        Ok(code_where(|rate| rate.mbps == mbps))
    }
);
