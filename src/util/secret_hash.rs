//! Tells things apart without giving them away.

use std::hash::{BuildHasher, DefaultHasher, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

const MAX_BYTES: usize = 64 << 10;

/// A hash of the first bytes that it is given, however they are split. Its key is never written
/// down, so it does not help to guess them, and it changes when the gate restarts.
#[derive(Clone)]
pub struct SecretHash(Arc<Mutex<(DefaultHasher, usize)>>);

impl SecretHash {
    pub fn of(bytes: &[u8]) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let hash = Self(Arc::new(Mutex::new((KEY.build_hasher(), 0))));
        hash.add(bytes);
        hash
    }

    pub fn add(&self, bytes: &[u8]) {
        let (hasher, count) = &mut *self.0.lock();
        let bytes = &bytes[..bytes.len().min(MAX_BYTES - *count)];
        hasher.write(bytes);
        *count += bytes.len();
    }

    /// `None` until it has been given a byte.
    pub fn value(&self) -> Option<u32> {
        let (hasher, count) = &*self.0.lock();
        (*count > 0).then(|| hasher.finish() as u32)
    }
}
