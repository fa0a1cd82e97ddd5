//! Big-endian bit fields. A message lists its fields once, in [`Layout::fields`], and that one
//! list both reads and writes it.

use softverbs_model::{Gid, Psn, Qpn};

/// Something that is laid out as a sequence of bit fields.
pub(super) trait Layout {
    /// Passes each field to `cursor`, in wire order.
    fn fields(&mut self, cursor: &mut Cursor<'_>);
}

/// A value that fits in a bit field.
pub(super) trait Field: Copy {
    fn from_bits(bits: u128) -> Self;
    fn to_bits(self) -> u128;
}

/// Implements [`Field`] from a pair of conversions.
macro_rules! field {
    ($type:ty, $from:expr, $to:expr) => {
        impl $crate::cm::bits::Field for $type {
            fn from_bits(bits: u128) -> Self {
                $from(bits)
            }
            fn to_bits(self) -> u128 {
                $to(self)
            }
        }
    };
}
pub(super) use field;

field!(bool, |bits| bits != 0, u128::from);
field!(u8, |bits| bits as u8, u128::from);
field!(u16, |bits| bits as u16, u128::from);
field!(u32, |bits| bits as u32, u128::from);
field!(u64, |bits| bits as u64, u128::from);
field!(Qpn, |bits| Qpn::new(bits as u32), |qpn: Qpn| qpn
    .get()
    .into());
field!(Psn, |bits| Psn::new(bits as u32), |psn: Psn| psn
    .get()
    .into());
field!(Gid, |bits: u128| Gid(bits.to_be_bytes()), |gid: Gid| {
    u128::from_be_bytes(gid.0)
});

enum Bytes<'a> {
    Read(&'a [u8]),
    Write(&'a mut [u8]),
}

/// A position in a message that is being read or written.
pub(super) struct Cursor<'a> {
    bytes: Bytes<'a>,
    bit: usize,
}

impl<'a> Cursor<'a> {
    /// A cursor that fills fields from `bytes`, which must hold the whole layout.
    pub(super) fn reading(bytes: &'a [u8]) -> Self {
        Self {
            bytes: Bytes::Read(bytes),
            bit: 0,
        }
    }

    /// A cursor that stores fields in `zeros`, which must hold the whole layout.
    pub(super) fn writing(zeros: &'a mut [u8]) -> Self {
        Self {
            bytes: Bytes::Write(zeros),
            bit: 0,
        }
    }

    /// Reads or writes `value` as the next `width` bits. Higher bits of the value are not written.
    pub(super) fn field<T: Field>(&mut self, value: &mut T, width: usize) {
        let positions = self.bit..self.bit + width;
        match &mut self.bytes {
            Bytes::Read(bytes) => {
                let bit = |at: usize| u128::from((bytes[at / 8] >> (7 - at % 8)) & 1);
                *value = T::from_bits(positions.fold(0, |bits, at| (bits << 1) | bit(at)));
            }
            Bytes::Write(bytes) => {
                let bits = value.to_bits();
                for (shift, at) in positions.rev().enumerate() {
                    bytes[at / 8] |= ((bits >> shift) as u8 & 1) << (7 - at % 8);
                }
            }
        }
        self.bit += width;
    }

    /// Reads or writes bits `shift..shift + width` of `value`, for a field that is split over
    /// several places in a message.
    pub(super) fn split_field(&mut self, value: &mut u32, shift: usize, width: usize) {
        let mut split_field = *value >> shift;
        self.field(&mut split_field, width);
        *value |= split_field << shift;
    }

    /// Reads or writes `value` as the next bytes. The cursor must be at a byte boundary.
    pub(super) fn bytes(&mut self, value: &mut [u8]) {
        let range = self.bit / 8..self.bit / 8 + value.len();
        match &mut self.bytes {
            Bytes::Read(bytes) => value.copy_from_slice(&bytes[range]),
            Bytes::Write(bytes) => bytes[range].copy_from_slice(value),
        }
        self.bit += value.len() * 8;
    }

    /// Skips `width` reserved or unused bits, which are sent as zero and ignored on arrival.
    pub(super) fn skip(&mut self, width: usize) {
        self.bit += width;
    }

    /// How many bits have been read or written.
    pub(super) fn position(&self) -> usize {
        self.bit
    }
}
