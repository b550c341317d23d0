//! The same state in a file or in Redis.

#[cfg(feature = "file")]
mod file;
mod record;
#[cfg(feature = "redis")]
mod redis;

#[cfg(feature = "file")]
pub use self::file::FileStore;
#[cfg(feature = "redis")]
pub use self::redis::RedisStore;

/// A place outside the process to keep state in, for [`Builder::store`](crate::Builder::store). This trait
/// is sealed.
pub trait Store: sealed::Store {}

impl crate::Builder {
    /// Keeps the state in a file or in Redis as well.
    pub fn store(mut self, store: impl Store) -> Self {
        self.keeper = Some(store.into_keeper().0);
        self
    }
}

pub(crate) mod sealed {
    use std::sync::Arc;

    #[derive(Debug)]
    pub struct Keeper(pub(crate) Arc<dyn crate::runtime::Keeper>);

    pub trait Store {
        fn into_keeper(self) -> Keeper;
    }
}
