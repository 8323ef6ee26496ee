//! One program for every parser, chosen by the PARSER variable, so that it is built once.
#![no_main]

#[path = "../../tests/parsers/checks.rs"]
mod checks;

static CHECK: std::sync::LazyLock<fn(&[u8])> = std::sync::LazyLock::new(|| {
    let wanted = std::env::var("PARSER").expect("PARSER names the parser");
    checks::ALL.iter().find(|it| it.name == wanted).expect("no such parser").check
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
