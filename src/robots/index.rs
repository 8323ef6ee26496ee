//! Finds the winning rule of a group without trying every rule.
//!
//! Rules are bucketed by their literal start, which is all that comes before a `*` or `$`.
//! One binary search finds the buckets that a path starts with. Within a bucket, a set of
//! the byte pairs that a rule needs rules out most wildcards in one instruction.

use std::cmp::Reverse;
use std::ops::Range;

use crate::target::{Spelling, Subject, spell_pattern};

/// A rule as its file has it.
#[derive(Debug, Clone)]
pub struct Rule {
    pub allow: bool,
    pub line: u32,
    /// Where its value stands in the text.
    pub value: Range<u32>,
}

#[derive(Debug)]
struct Candidate {
    /// The pairs of bytes that the pattern has after its literal start.
    needs: [u64; 2],
    pattern: Range<u32>,
    literal_len: u32,
    rule: u32,
    allow: bool,
    has_query: bool,
}

impl Candidate {
    /// The longest wins, then Allow, then the first in the file.
    fn rank(&self) -> (usize, bool, Reverse<u32>) {
        (self.pattern.len(), self.allow, Reverse(self.rule))
    }
}

#[derive(Debug)]
struct Bucket {
    literal: Range<u32>,
    /// Best first.
    candidates: Range<u32>,
    /// The bucket with the longest literal start that this one's begins with.
    parent: Option<u32>,
}

#[derive(Debug)]
pub struct Index {
    patterns: Box<[u8]>,
    candidates: Box<[Candidate]>,
    /// In the order of their literal starts.
    buckets: Box<[Bucket]>,
}

pub fn part<'a, T>(whole: &'a [T], range: &Range<u32>) -> &'a [T] {
    &whole[range.start as usize..range.end as usize]
}

fn byte_pairs(text: &[u8]) -> [u64; 2] {
    let mut set = [0; 2];
    for pair in text.windows(2) {
        let bit = (u32::from(pair[0]) << 8 | u32::from(pair[1])).wrapping_mul(0x9E37_79B1) >> 25;
        set[bit as usize >> 6] |= 1 << (bit & 63);
    }
    set
}

impl Index {
    /// Indexes the rules whose positions are `chosen`.
    pub fn new(text: &[u8], rules: &[Rule], chosen: impl Iterator<Item = u32>) -> Self {
        let is_operator = |byte: &u8| matches!(byte, b'*' | b'$');
        let mut patterns = Vec::new();
        let mut candidates = Vec::new();
        for position in chosen {
            let rule = &rules[position as usize];
            let start = patterns.len();
            spell_pattern(part(text, &rule.value), &mut patterns);
            let pattern = &patterns[start..];
            let literal_len = memchr::memchr2(b'*', b'$', pattern).unwrap_or(pattern.len());
            let pieces = pattern[literal_len..].split(is_operator).map(byte_pairs);
            candidates.push(Candidate {
                needs: pieces.fold([0; 2], |all, piece| [all[0] | piece[0], all[1] | piece[1]]),
                pattern: start as u32..patterns.len() as u32,
                literal_len: literal_len as u32,
                rule: position,
                allow: rule.allow,
                has_query: pattern.contains(&b'?'),
            });
        }
        let literal_range = |it: &Candidate| it.pattern.start..it.pattern.start + it.literal_len;
        let literal = |it: &Candidate| part(&patterns, &literal_range(it));
        candidates.sort_by(|a, b| literal(a).cmp(literal(b)).then_with(|| b.rank().cmp(&a.rank())));

        let mut buckets: Vec<Bucket> = Vec::new();
        let mut end = 0;
        for same in candidates.chunk_by(|a, b| literal(a) == literal(b)) {
            let mut parent = (buckets.len() as u32).checked_sub(1);
            while let Some(bucket) = parent.map(|at| &buckets[at as usize])
                && !literal(&same[0]).starts_with(part(&patterns, &bucket.literal))
            {
                parent = bucket.parent;
            }
            let start = end;
            end += same.len() as u32;
            buckets.push(Bucket {
                literal: literal_range(&same[0]),
                candidates: start..end,
                parent,
            });
        }
        Self { patterns: patterns.into(), candidates: candidates.into(), buckets: buckets.into() }
    }

    /// The position of the rule that decides, if any matches.
    pub fn winner(&self, path: &Spelling) -> Option<u32> {
        let best = match path.loose() {
            None => self.best(path.exact(), |_| true),
            Some(loose) => {
                let found = [
                    self.best(path.exact(), |it| !it.has_query),
                    self.best(loose, |it| it.has_query),
                ];
                found.into_iter().flatten().max_by_key(|it| it.rank())
            }
        };
        best.map(|candidate| candidate.rule)
    }

    fn best(&self, path: &[u8], applies: impl Fn(&Candidate) -> bool) -> Option<&Candidate> {
        let literal = |bucket: &Bucket| part(&self.patterns, &bucket.literal);
        // Whatever the path starts with sorts before it, and so also starts the last bucket that does.
        let last = self.buckets.partition_point(|bucket| literal(bucket) <= path).checked_sub(1)?;
        let shared =
            literal(&self.buckets[last]).iter().zip(path).take_while(|(a, b)| a == b).count();
        let ancestors = std::iter::successors(Some(&self.buckets[last]), |bucket| {
            bucket.parent.map(|at| &self.buckets[at as usize])
        });

        let (mut pairs, mut subject) = (None, Subject::new(path));
        let mut best: Option<&Candidate> = None;
        for bucket in ancestors.filter(|bucket| bucket.literal.len() <= shared) {
            let mut candidates = part(&self.candidates, &bucket.candidates);
            if let Some(best) = best {
                candidates =
                    &candidates[..candidates.partition_point(|it| it.rank() > best.rank())];
            }
            let found = candidates.iter().find(|it| {
                if it.literal_len as usize == it.pattern.len() {
                    return applies(it);
                }
                let has = pairs.get_or_insert_with(|| byte_pairs(path));
                (it.needs[0] & !has[0]) | (it.needs[1] & !has[1]) == 0
                    && applies(it)
                    && subject.matches(part(&self.patterns, &it.pattern))
            });
            best = found.or(best);
        }
        best
    }
}
