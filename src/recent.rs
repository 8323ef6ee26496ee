//! What one thread has lately looked up, so that it need not ask what all threads share.

use std::hash::Hash;

use foldhash::HashMap;

const MOST: usize = 4096;

/// It forgets all at once when full, which costs a look-up nothing.
pub struct Recent<K, V>(HashMap<K, V>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq, V> Recent<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key)
    }

    pub fn note(&mut self, key: K, value: V) {
        if self.0.len() == MOST {
            self.0.clear();
        }
        self.0.insert(key, value);
    }
}
