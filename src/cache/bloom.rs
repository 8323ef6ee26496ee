//! A Bloom filter of stored URLs, so that nearly every miss costs one read of memory.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

const MIN_WORDS: usize = 1 << 8;
/// With this many URLs to a word, about one lookup in 100 is a false positive.
const URLS_PER_WORD: usize = 5;

pub struct BloomFilter {
    words: Box<[AtomicU64]>,
    added: AtomicUsize,
}

impl BloomFilter {
    /// Leaves room for twice as many URLs.
    pub fn for_about(urls: usize) -> Self {
        let words = (2 * urls / URLS_PER_WORD).next_power_of_two().max(MIN_WORDS);
        Self { words: (0..words).map(|_| AtomicU64::new(0)).collect(), added: AtomicUsize::new(0) }
    }

    /// Until the disk has been read, any URL may be there.
    pub fn unknown() -> Self {
        Self { words: [AtomicU64::new(u64::MAX)].into(), added: AtomicUsize::new(0) }
    }

    fn word_and_bits(&self, hash: u64) -> (&AtomicU64, u64) {
        let bit = |shift: u32| 1 << (hash >> shift & 63);
        let bits = bit(40) | bit(46) | bit(52) | bit(58);
        (&self.words[hash as usize & (self.words.len() - 1)], bits)
    }

    pub fn add(&self, hash: u64) {
        let (word, bits) = self.word_and_bits(hash);
        if word.fetch_or(bits, Relaxed) & bits != bits {
            self.added.fetch_add(1, Relaxed);
        }
    }

    pub fn may_hold(&self, hash: u64) -> bool {
        let (word, bits) = self.word_and_bits(hash);
        word.load(Relaxed) & bits == bits
    }

    /// Nothing can be taken out, so a crowded filter must be rebuilt.
    pub fn is_crowded(&self) -> bool {
        self.added.load(Relaxed) > self.words.len() * URLS_PER_WORD
    }
}
