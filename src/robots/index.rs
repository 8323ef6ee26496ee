//! Finds the winning rule of a group without trying every rule.
//!
//! Rules are bucketed by their literal start, which is all that comes before a `*` or `$`.
//! One binary search finds the buckets that a path starts with. Within a bucket, a sieve of
//! the byte pairs that a rule needs rules out most wildcards in a few instructions.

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
    pattern: Range<u32>,
    literal_len: u32,
    rule: u32,
    allow: bool,
}

impl Candidate {
    /// The longest wins, then Allow, then the first in the file.
    fn rank(&self) -> (usize, bool, Reverse<u32>) {
        (self.pattern.len(), self.allow, Reverse(self.rule))
    }

    fn literal(&self) -> Range<u32> {
        self.pattern.start..self.pattern.start + self.literal_len
    }
}

#[derive(Debug)]
struct Bucket {
    key: u128,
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
    /// For each candidate, the pairs that it has after its literal start.
    needs: Box<[Pairs]>,
    /// In the order of their literal starts.
    buckets: Box<[Bucket]>,
}

/// A set of byte pairs, which may seem to hold more than it does.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Pairs([u64; 2]);

impl Pairs {
    fn with(self, text: &[u8]) -> Self {
        text.array_windows().fold(self, |Self([low, high]), &[first, next]| {
            let [first, next] = [first, next].map(u32::from);
            Self([low | 1 << ((first * 5 + next) % 64), high | 1 << ((first + next * 8) % 64)])
        })
    }

    fn holds(self, needed: Self) -> bool {
        (needed.0[0] & !self.0[0]) | (needed.0[1] & !self.0[1]) == 0
    }
}

pub fn part<'a, T>(whole: &'a [T], range: &Range<u32>) -> &'a [T] {
    &whole[range.start as usize..range.end as usize]
}

/// A text's first bytes as a number that sorts as the text does, since no spelling holds a zero.
fn key(text: &[u8]) -> u128 {
    match text.first_chunk() {
        Some(&start) => u128::from_be_bytes(start),
        None => {
            let mut start = [0; 16];
            start[..text.len()].copy_from_slice(text);
            u128::from_be_bytes(start)
        }
    }
}

impl Index {
    /// Indexes the rules whose positions are `chosen`.
    pub fn new(text: &[u8], rules: &[Rule], chosen: impl Iterator<Item = u32> + Clone) -> Self {
        let lengths = chosen.clone().map(|position| rules[position as usize].value.len());
        let mut patterns = Vec::with_capacity(lengths.clone().sum());
        let mut keyed = Vec::with_capacity(lengths.count());
        for position in chosen {
            let (rule, start) = (&rules[position as usize], patterns.len());
            spell_pattern(part(text, &rule.value), &mut patterns);
            let pattern = &patterns[start..];
            let literal = &pattern[..memchr::memchr2(b'*', b'$', pattern).unwrap_or(pattern.len())];
            let candidate = Candidate {
                pattern: start as u32..patterns.len() as u32,
                literal_len: literal.len() as u32,
                rule: position,
                allow: rule.allow,
            };
            keyed.push((key(literal), candidate));
        }
        let literal = |it: &Candidate| part(&patterns, &it.literal());
        keyed.sort_unstable_by_key(|(key, _)| *key);
        for same in keyed.chunk_by_mut(|a, b| a.0 == b.0) {
            same.sort_unstable_by_key(|(_, it)| (literal(it), Reverse(it.rank())));
        }

        let mut buckets: Vec<Bucket> = Vec::with_capacity(keyed.len());
        let mut end = 0;
        for same in keyed.chunk_by(|a, b| a.0 == b.0 && literal(&a.1) == literal(&b.1)) {
            let (key, first) = &same[0];
            let mut parent = (buckets.len() as u32).checked_sub(1);
            while let Some(bucket) = parent.map(|at| &buckets[at as usize])
                && !bucket.starts(&patterns, *key, literal(first))
            {
                parent = bucket.parent;
            }
            let candidates = end..end + same.len() as u32;
            end = candidates.end;
            buckets.push(Bucket { key: *key, literal: first.literal(), candidates, parent });
        }
        let needs = keyed.iter().map(|(_, it)| {
            let rest = &part(&patterns, &it.pattern)[it.literal_len as usize..];
            rest.split(|byte| matches!(byte, b'*' | b'$')).fold(Pairs::default(), Pairs::with)
        });
        Self {
            needs: needs.collect(),
            candidates: keyed.into_iter().map(|(_, candidate)| candidate).collect(),
            buckets: buckets.into(),
            patterns: patterns.into(),
        }
    }

    /// The position of the rule that decides, if any matches.
    pub fn winner(&self, path: &Spelling) -> Option<u32> {
        let has_query = |it: &Candidate| part(&self.patterns, &it.pattern).contains(&b'?');
        let best = match path.loose() {
            None => self.best(path.exact(), |_| true),
            Some(loose) => {
                let found =
                    [self.best(path.exact(), |it| !has_query(it)), self.best(loose, has_query)];
                found.into_iter().flatten().max_by_key(|it| it.rank())
            }
        };
        best.map(|candidate| candidate.rule)
    }

    /// Those whose literal start the path begins with, longest first.
    fn buckets_for(&self, path: &[u8]) -> impl Iterator<Item = &Bucket> {
        // Whatever the path starts with sorts before it, and so also starts the last bucket that does.
        let key = key(path);
        let mut end = self.buckets.partition_point(|bucket| bucket.key <= key);
        if self.buckets[..end].last().is_some_and(|bucket| bucket.key == key) {
            end =
                self.buckets[..end].partition_point(|it| part(&self.patterns, &it.literal) <= path);
        }
        let parent = |bucket: &&Bucket| bucket.parent.map(|at| &self.buckets[at as usize]);
        std::iter::successors(self.buckets[..end].last(), parent)
            .skip_while(move |bucket| !bucket.starts(&self.patterns, key, path))
    }

    fn best(&self, path: &[u8], applies: impl Fn(&Candidate) -> bool) -> Option<&Candidate> {
        let (mut pairs, mut subject) = (None, Subject::new(path));
        let mut best: Option<&Candidate> = None;
        for bucket in self.buckets_for(path) {
            let mut candidates = part(&self.candidates, &bucket.candidates);
            if let Some(best) = best {
                candidates =
                    &candidates[..candidates.partition_point(|it| it.rank() > best.rank())];
            }
            let is_literal = |it: &Candidate| it.literal_len as usize == it.pattern.len();
            let has = match candidates {
                [] => continue,
                [only] if is_literal(only) => Pairs::default(),
                _ => *pairs.get_or_insert_with(|| Pairs::default().with(path)),
            };
            let needs = part(&self.needs, &bucket.candidates);
            let sieved = candidates.iter().zip(needs).filter(|&(_, &needs)| has.holds(needs));
            let found = sieved.map(|(it, _)| it).find(|it| {
                applies(it)
                    && (is_literal(it) || subject.matches(part(&self.patterns, &it.pattern)))
            });
            best = found.or(best);
        }
        best
    }
}

impl Bucket {
    /// Whether a text, which has that key, begins with this bucket's literal.
    fn starts(&self, patterns: &[u8], key: u128, text: &[u8]) -> bool {
        let same_bytes = (self.key ^ key).leading_zeros() as usize / 8;
        same_bytes >= self.literal.len()
            || self.key == key && text.starts_with(part(patterns, &self.literal))
    }
}
