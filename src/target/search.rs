//! Finds the pieces of many patterns in one long path.

/// For each byte, the set of places in the path where it stands. A piece is then found by
/// intersecting those sets, 64 places at a time, which no choice of bytes makes slow.
pub struct Places {
    /// `words` for each byte value.
    sets: Vec<u64>,
    words: usize,
    length: usize,
}

impl Places {
    pub fn of(path: &[u8]) -> Self {
        let words = path.len() / 64 + 2;
        let mut sets = vec![0; 256 * words];
        for (at, &byte) in path.iter().enumerate() {
            sets[usize::from(byte) * words + at / 64] |= 1 << (at % 64);
        }
        Self { sets, words, length: path.len() }
    }

    /// Bit n says whether `byte` stands at `from + n`.
    fn from(&self, byte: u8, from: usize) -> u64 {
        let pair = &self.sets[usize::from(byte) * self.words + from / 64..][..2];
        ((u128::from(pair[1]) << 64 | u128::from(pair[0])) >> (from % 64)) as u64
    }

    /// The first place from `start` on where the piece stands.
    pub fn find(&self, piece: &[u8], start: usize) -> Option<usize> {
        // The byte that ruled out one block is likely to rule out the next.
        let mut selective = 0;
        for block in (start..=self.length.checked_sub(piece.len())?).step_by(64) {
            let mut possible = u64::MAX;
            for at in (selective..piece.len()).chain(0..selective) {
                possible &= self.from(piece[at], block + at);
                if possible == 0 {
                    selective = at;
                    break;
                }
            }
            if possible != 0 {
                return Some(block + possible.trailing_zeros() as usize);
            }
        }
        None
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn it_finds_what_a_plain_search_finds(path in "[ab]{0,300}", piece in "[ab]{0,9}", start in 0..300usize) {
        let start = start.min(path.len());
        let expected = path[start..].find(&piece).map(|at| start + at);
        proptest::prop_assert_eq!(Places::of(path.as_bytes()).find(piece.as_bytes(), start), expected);
    }
}
