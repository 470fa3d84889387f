//! Run it through `fuzz/run`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| rankwise::fuzzing::ranks(input));
