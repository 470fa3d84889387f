//! Each misuse of the macros gives one error, on the user's own token, with the fix.

#[test]
fn misuses_are_explained() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
