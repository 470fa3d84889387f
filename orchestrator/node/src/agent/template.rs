//! Fills in names as Python's `string.Template.safe_substitute` does, which torchrun applies to arguments and prefixes.

/// `$name` and `${name}` become their value, and `$$` becomes `$`. Any other `$` stays.
pub(super) fn substitute(mut text: &[u8], values: &[(&str, &str)]) -> Vec<u8> {
    let mut filled = Vec::with_capacity(text.len());
    while let Some(dollar) = text.iter().position(|&byte| byte == b'$') {
        filled.extend(&text[..dollar]);
        let rest = &text[dollar + 1..];
        let goes_on =
            |after: &[u8]| after.first().is_some_and(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let after_name = |name: &str| {
            let braced = || rest.strip_prefix(b"{")?.strip_prefix(name.as_bytes())?.strip_prefix(b"}");
            rest.strip_prefix(name.as_bytes()).filter(|after| !goes_on(after)).or_else(braced)
        };
        let found = values.iter().find_map(|(name, value)| Some((*value, after_name(name)?)));
        let (value, after) = found.unwrap_or(("$", rest.strip_prefix(b"$").unwrap_or(rest)));
        filled.extend(value.as_bytes());
        text = after;
    }
    filled.extend(text);
    filled
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_whole_names_are_filled_in() {
        let filled = super::substitute(b"$r ${r}x $rx $r_ ${r $$r $$$r ${other} $r.$", &[("r", "7")]);
        assert_eq!(String::from_utf8(filled).unwrap(), "7 7x $rx $r_ ${r $r $7 ${other} 7.$");
    }
}
