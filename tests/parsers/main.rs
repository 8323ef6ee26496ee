//! The fuzzer's checks, on a fixed run of mutations, and on what the fuzzer has found.

mod checks;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};

fn seed(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/parsers/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(9309), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_mutation_of_a_seed_breaks_its_parser(parser: Index, edits in prop::collection::vec(any::<(Index, Index, u8)>(), 0..12)) {
        let parser = parser.get(&checks::ALL);
        let mut input = seed(parser.name);
        for (at, from, byte) in edits {
            let (at, copied) = (at.index(input.len()), *from.get(&input));
            match byte % 4 {
                0 => input[at] = byte,
                1 => _ = input.remove(at),
                _ => input.insert(at, copied),
            }
        }
        (parser.check)(&input);
    }
}

fn check(name: &str, input: &[u8]) {
    (checks::ALL.iter().find(|parser| parser.name == name).unwrap().check)(input);
}

#[test]
fn sizes_in_a_damaged_journal_do_not_overflow_a_report() {
    check("journal", &seed("journal"));
}

#[test]
fn an_empty_path_is_the_root() {
    check("target", b"https://a.test");
}
