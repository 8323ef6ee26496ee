//! Finds the winning rule of a group without trying every rule.
//!
//! Rules are bucketed by their literal start, which is all that comes before a `*` or `$`.
//! One binary search finds the buckets that a path starts with. Within a bucket, a sieve of
//! the byte pairs that a rule needs rules out most wildcards in a few instructions.

use std::cmp::Reverse;
use std::ops::Range;

use crate::target::{Spelling, Subject, spell_pattern};

/// Up to this, looking at all of them at once beats a search, whose every step waits for the last.
const FEW_BUCKETS: usize = 48;

/// A rule as its file has it.
#[derive(Debug, Clone)]
pub struct Rule {
    pub allow: bool,
    pub line: u32,
    /// Where its value stands in the text.
    pub value: Range<u32>,
}

#[derive(Debug, Clone)]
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
    key: u64,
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

/// The byte pairs of a text, hashed in two ways into sets of 64. The second is a second opinion.
type Pairs = [u64; 2];

fn pairs<const WAY: usize>(text: &[u8]) -> u64 {
    let add = |set: u64, piece: &[u8]| {
        piece.array_windows().fold(set, |set, &[first, next]| {
            let [first, next] = [first, next].map(u32::from);
            set | 1 << ([first * 4 + next, first + next * 8][WAY] % 64)
        })
    };
    // Blocks that overlap leave no tail, whose length the processor could not predict.
    let Some(last) = text.last_chunk::<9>() else { return add(0, text) };
    text.array_windows::<9>().step_by(8).fold(add(0, last), |set, block| add(set, block))
}

pub fn part<'a, T>(whole: &'a [T], range: &Range<u32>) -> &'a [T] {
    &whole[range.start as usize..range.end as usize]
}

/// A text's first bytes, which as a number sort as the text does, since no spelling holds a zero.
fn start<const N: usize>(text: &[u8]) -> [u8; N] {
    text.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; N];
        padded[..text.len()].copy_from_slice(text);
        padded
    })
}

fn is_operator(byte: u8) -> bool {
    (byte == b'*') | (byte == b'$')
}

impl Index {
    /// Indexes the rules whose positions are `chosen`.
    pub fn new(text: &[u8], rules: &[Rule], chosen: impl Iterator<Item = u32> + Clone) -> Self {
        let lengths = chosen.clone().map(|position| rules[position as usize].value.len());
        let mut patterns = Vec::with_capacity(lengths.clone().sum());
        let mut unsorted = Vec::with_capacity(lengths.count());
        // Twelve bytes of a literal and its place in one number, which sorts quicker than a pair.
        let mut order = Vec::with_capacity(unsorted.capacity());
        for position in chosen {
            let (rule, from) = (&rules[position as usize], patterns.len());
            spell_pattern(part(text, &rule.value), &mut patterns);
            let pattern = &patterns[from..];
            let literal = &pattern[..memchr::memchr2(b'*', b'$', pattern).unwrap_or(pattern.len())];
            order.push(u128::from_be_bytes(start(literal)) >> 32 << 32 | unsorted.len() as u128);
            unsorted.push(Candidate {
                pattern: from as u32..patterns.len() as u32,
                literal_len: literal.len() as u32,
                rule: position,
                allow: rule.allow,
            });
        }
        let literal = |it: &Candidate| part(&patterns, &it.literal());
        let candidate = |number: &u128| &unsorted[*number as u32 as usize];
        let start_alike = |a: &u128, b: &u128| a >> 32 == b >> 32;
        order.sort_unstable();
        for same in order.chunk_by_mut(start_alike) {
            same.sort_unstable_by_key(|it| (literal(candidate(it)), Reverse(candidate(it).rank())));
        }

        let mut buckets: Vec<Bucket> = Vec::with_capacity(order.len());
        let mut end = 0;
        for same in order
            .chunk_by(|a, b| start_alike(a, b) && literal(candidate(a)) == literal(candidate(b)))
        {
            let (key, first) = ((same[0] >> 64) as u64, candidate(&same[0]));
            let mut parent = (buckets.len() as u32).checked_sub(1);
            while let Some(bucket) = parent.map(|at| &buckets[at as usize])
                && !bucket.starts(&patterns, key, literal(first))
            {
                parent = bucket.parent;
            }
            let candidates = end..end + same.len() as u32;
            end = candidates.end;
            buckets.push(Bucket { key, literal: first.literal(), candidates, parent });
        }
        let candidates: Box<[_]> = order.iter().map(candidate).cloned().collect();
        let needs = candidates.iter().map(|it| {
            let rest = &part(&patterns, &it.pattern)[it.literal_len as usize..];
            if rest.is_empty() {
                return [0; 2];
            }
            let pieces = rest.split(|&byte| is_operator(byte));
            pieces
                .fold([0; 2], |all, piece| [all[0] | pairs::<0>(piece), all[1] | pairs::<1>(piece)])
        });
        Self {
            needs: needs.collect(),
            candidates,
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
    #[inline(always)]
    fn buckets_for(&self, path: &[u8]) -> impl Iterator<Item = &Bucket> {
        // Whatever the path starts with sorts before it, and so also starts the last bucket that does.
        let key = u64::from_be_bytes(start(path));
        let is_before = |bucket: &Bucket| bucket.key <= key;
        let mut end = match self.buckets.len() {
            ..=FEW_BUCKETS => self.buckets.iter().filter(|it| is_before(it)).count(),
            _ => self.buckets.partition_point(is_before),
        };
        if self.buckets[..end].last().is_some_and(|bucket| bucket.key == key) {
            end =
                self.buckets[..end].partition_point(|it| part(&self.patterns, &it.literal) <= path);
        }
        let parent = |bucket: &&Bucket| bucket.parent.map(|at| &self.buckets[at as usize]);
        std::iter::successors(self.buckets[..end].last(), parent)
            .skip_while(move |bucket| !bucket.starts(&self.patterns, key, path))
    }

    fn best(&self, path: &[u8], applies: impl Fn(&Candidate) -> bool) -> Option<&Candidate> {
        let (mut first_way, mut second_way, mut subject) = (None, None, Subject::new(path));
        let mut best: Option<&Candidate> = None;
        for bucket in self.buckets_for(path) {
            let mut candidates = part(&self.candidates, &bucket.candidates);
            if let Some(best) = best {
                candidates =
                    &candidates[..candidates.partition_point(|it| it.rank() > best.rank())];
            }
            let is_literal = |it: &Candidate| it.literal_len as usize == it.pattern.len();
            let lacks = match candidates {
                [] => continue,
                [only] if is_literal(only) => 0,
                _ => !*first_way.get_or_insert_with(|| pairs::<0>(path)),
            };
            let needs = part(&self.needs, &bucket.candidates);
            let mut sieved =
                candidates.iter().zip(needs).filter(|(_, needs)| needs[0] & lacks == 0);
            let mut matches = |it: &Candidate, needs: &Pairs| {
                needs[1] & !*second_way.get_or_insert_with(|| pairs::<1>(path)) == 0
                    && subject.matches(part(&self.patterns, &it.pattern))
            };
            let found = sieved
                .find(|(it, needs)| applies(it) && (is_literal(it) || matches(it, needs)))
                .map(|(it, _)| it);
            best = found.or(best);
        }
        best
    }
}

impl Bucket {
    /// Whether a text, which has that key, begins with this bucket's literal.
    fn starts(&self, patterns: &[u8], key: u64, text: &[u8]) -> bool {
        let past_literal = u64::MAX.unbounded_shr(8 * self.literal.len() as u32);
        key & !past_literal == self.key
            && (self.literal.len() <= size_of::<u64>()
                || text.starts_with(part(patterns, &self.literal)))
    }
}
