//! The names of a quota's unit and bucket, in a form that is cheap to copy.

use arrayvec::ArrayString;

use crate::base::Id;

/// The name that a server gives a quota.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bucket {
    id: Id,
    /// Longer names are cut for display; they still differ by their hash.
    name: ArrayString<64>,
}

impl Bucket {
    pub(crate) fn new(name: &str) -> Bucket {
        let cut = || {
            let mut start = ArrayString::new();
            let _full = name.chars().try_for_each(|letter| start.try_push(letter));
            start
        };
        Bucket {
            id: Id::of(name),
            name: ArrayString::from(name).unwrap_or_else(|_| cut()),
        }
    }

    pub(crate) fn id(&self) -> Id {
        self.id
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.name
    }
}

/// What a quota counts, in one spelling: lower case, words joined by `-`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Unit {
    id: Id,
    /// Empty for requests, so that the usual unit is a constant.
    name: ArrayString<{ Unit::MAX_LEN }>,
}

impl Unit {
    /// Longer names are cut for display; they still differ by their hash.
    const MAX_LEN: usize = 32;
    pub(crate) const REQUESTS: Unit = Unit {
        id: Id::of("requests"),
        name: ArrayString::new_const(),
    };
    pub(crate) const CONCURRENT: Id = Id::of("concurrent-requests");

    pub(crate) fn new(name: &str) -> Unit {
        Unit::from_words(name.split(['-', '_', ' ']).filter(|word| !word.is_empty()))
    }

    /// A unit as a store has it. The name may have been cut, so the id comes beside it.
    #[cfg_attr(not(any(feature = "file", feature = "redis")), allow(dead_code))]
    pub(crate) fn stored(id: Id, name: &str) -> Unit {
        Unit {
            id,
            ..Unit::new(name)
        }
    }

    pub(crate) fn from_words<'a>(words: impl IntoIterator<Item = &'a str>) -> Unit {
        let (mut id, mut name) = (Id::EMPTY, ArrayString::new());
        for word in words {
            for part in [if name.is_empty() { "" } else { "-" }, word] {
                id = id.and(part);
                for letter in part.chars() {
                    let _cut = name.try_push(letter.to_ascii_lowercase());
                }
            }
        }
        match name.as_str() {
            "" | "req" | "reqs" | "request" | "requests" | "call" | "calls" => Unit::REQUESTS,
            "concurrent" | "concurrency" => Unit::new("concurrent-requests"),
            _ => Unit { id, name },
        }
    }

    pub(crate) fn id(&self) -> Id {
        self.id
    }

    pub(crate) fn as_str(&self) -> &str {
        if self.name.is_empty() {
            "requests"
        } else {
            &self.name
        }
    }
}
