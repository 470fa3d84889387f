//! Run it through `fuzz/run`.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rankwise::fuzzing::messages(input));
