//! Hashes that stand for names and keys.

/// A hash of a name that ignores letter case.
///
/// It is the same in every process and release (FNV-1a), because stores keep it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Id(u32);

impl Id {
    pub(crate) const EMPTY: Id = Id(0x811c_9dc5);
    const PRIME: u32 = 0x0100_0193;

    pub(crate) const fn from_number(number: u32) -> Id {
        Id(number)
    }

    pub(crate) const fn as_number(self) -> u32 {
        self.0
    }

    pub(crate) const fn of(name: &str) -> Id {
        Id::EMPTY.and(name)
    }

    /// For keys and ids, in which letter case matters.
    pub(crate) fn exactly(bytes: &[u8]) -> Id {
        let mix = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(Id::PRIME);
        Id(bytes.iter().fold(Id::EMPTY.0, mix))
    }

    pub(crate) const fn and(self, name: &str) -> Id {
        let (mut id, mut at) = (self, 0);
        while at < name.len() {
            id = id.and_byte(name.as_bytes()[at]);
            at += 1;
        }
        id
    }

    pub(crate) const fn and_byte(self, byte: u8) -> Id {
        Id((self.0 ^ byte.to_ascii_lowercase() as u32).wrapping_mul(Id::PRIME))
    }

    pub(crate) const fn and_number(self, number: u64) -> Id {
        let low = (self.0 ^ number as u32)
            .wrapping_mul(Id::PRIME)
            .rotate_left(15);
        Id((low ^ (number >> 32) as u32).wrapping_mul(Id::PRIME))
    }

    pub(crate) const fn and_id(self, other: Id) -> Id {
        self.and_number(other.0 as u64)
    }
}
