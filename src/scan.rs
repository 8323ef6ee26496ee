//! Looks through short texts sixteen bytes at a time.
//!
//! A block has no early exit, so it compiles to vector instructions. The last block overlaps the
//! one before it, so there is no tail to take byte by byte.

const BLOCK: usize = 16;

#[inline]
pub fn any_byte(text: &[u8], test: impl Fn(u8) -> bool) -> bool {
    let in_block = |block: &[u8; BLOCK]| block.iter().fold(false, |any, &byte| any | test(byte));
    match text.last_chunk() {
        Some(last) => in_block(last) || text.as_chunks().0.iter().any(in_block),
        None => text.iter().any(|&byte| test(byte)),
    }
}

/// Whether any two neighbours pass the test.
#[inline]
pub fn any_pair(text: &[u8], test: impl Fn(u8, u8) -> bool) -> bool {
    let in_block = |block: &[u8; BLOCK + 1]| {
        (0..BLOCK).fold(false, |any, at| any | test(block[at], block[at + 1]))
    };
    match text.last_chunk() {
        Some(last) => in_block(last) || text.array_windows().step_by(BLOCK).any(in_block),
        None => text.array_windows().any(|&[first, second]| test(first, second)),
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_byte_or_pair_is_found_wherever_it_stands(before in "a{0,40}", middle in "b{0,2}", after in "a{0,40}") {
        let text = [before, middle.clone(), after].concat().into_bytes();
        proptest::prop_assert_eq!(any_byte(&text, |byte| byte == b'b'), !middle.is_empty());
        proptest::prop_assert_eq!(any_pair(&text, |a, b| [a, b] == *b"bb"), middle.len() == 2);
    }
}
