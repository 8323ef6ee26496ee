//! Looks through short texts a block at a time.
//!
//! A block has no early exit, so it compiles to vector instructions. The last block overlaps the
//! one before it, so there is no tail to take byte by byte.

#[inline]
pub fn any_byte(text: &[u8], test: impl Fn(u8) -> bool) -> bool {
    any_between(text, text, |byte, _| test(byte))
}

/// Whether any two neighbours pass the test.
#[inline]
pub fn any_pair(text: &[u8], test: impl Fn(u8, u8) -> bool) -> bool {
    let [_, nexts @ ..] = text else { return false };
    any_between(&text[..nexts.len()], nexts, test)
}

#[inline]
fn any_between(left: &[u8], right: &[u8], test: impl Fn(u8, u8) -> bool) -> bool {
    in_blocks::<16>(left, right, &test)
        .or_else(|| in_blocks::<8>(left, right, &test))
        .unwrap_or_else(|| left.iter().zip(right).any(|(&a, &b)| test(a, b)))
}

/// `None` if the texts are shorter than a block.
#[inline]
fn in_blocks<const N: usize>(
    left: &[u8],
    right: &[u8],
    test: impl Fn(u8, u8) -> bool,
) -> Option<bool> {
    let in_block = |(left, right): (&[u8; N], &[u8; N])| {
        (0..N).fold(0, |any, at| any | u8::from(test(left[at], right[at]))) != 0
    };
    let blocks = left.as_chunks().0.iter().zip(right.as_chunks().0);
    let last = in_block((left.last_chunk()?, right.last_chunk()?));
    Some(blocks.fold(last, |any, block| any | in_block(block)))
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_byte_or_pair_is_found_wherever_it_stands(before in "a{0,40}", middle in "b{0,2}", after in "a{0,20}") {
        let text = [before, middle.clone(), after].concat().into_bytes();
        proptest::prop_assert_eq!(any_byte(&text, |byte| byte == b'b'), !middle.is_empty());
        proptest::prop_assert_eq!(any_pair(&text, |a, b| [a, b] == *b"bb"), middle.len() == 2);
    }
}
