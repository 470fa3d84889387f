//! Reads what stands between an attribute's parentheses.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use rankwise_rules::{CONCURRENT_CALLS, Collect, Dispatch, Execute};
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, LitStr, Path, Result, Token};

use crate::model::{Chosen, Layout, Mode, Options, PythonClass, WorkerOptions};

const FUNCTION_OPTIONS: &[&str] = &[
    "dispatch",
    "execute",
    "collect",
    "output",
    "over",
    "group",
    "skip_empty",
    "retry",
    "chunk",
    "concurrent",
];

/// The options of `#[worker(…)]`.
pub fn worker(tokens: TokenStream) -> Result<WorkerOptions> {
    let (mut roles, mut python) = (None, None);
    let parser = syn::meta::parser(|meta| match meta.path.to_token_stream().to_string().as_str() {
        "group" => once(&meta, &mut roles, role_list(value(&meta, "group = \"sampler\"")?)?),
        "python" => once(&meta, &mut python, class(value(&meta, "python = \"rewards.Scorer\"")?)?),
        other => Err(unknown("option", other, meta.path.span(), &["group", "python"])),
    });
    parser.parse2(tokens)?;
    Ok(WorkerOptions { roles: roles.unwrap_or_default(), python })
}

fn role_list(input: syn::parse::ParseStream<'_>) -> Result<Vec<LitStr>> {
    if !input.peek(syn::token::Bracket) {
        return Ok(vec![role(input)?]);
    }
    let list;
    let brackets = syn::bracketed!(list in input);
    let listed: Vec<LitStr> = list.parse_terminated(role, Token![,])?.into_iter().collect();
    if listed.is_empty() {
        return Err(Error::new(brackets.span.join(), "name at least one role, or leave `group` out"));
    }
    for (index, role) in listed.iter().enumerate() {
        if listed[..index].iter().any(|earlier| earlier.value() == role.value()) {
            return Err(Error::new(role.span(), "this role is listed twice; remove one"));
        }
    }
    Ok(listed)
}

fn class(input: syn::parse::ParseStream<'_>) -> Result<PythonClass> {
    let span = input.span();
    let path = input.parse::<LitStr>().map(|path| path.value()).unwrap_or_default();
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|one| one.is_alphanumeric() || one == '_');
    match path.rsplit_once('.') {
        Some((module, name)) if path.split('.').all(is_name) && name != "py" => {
            Ok(PythonClass { module: module.to_owned(), name: name.to_owned(), span })
        }
        _ => Err(Error::new(span, "expected a module and its class in quotes, as in `\"rewards.Scorer\"`")),
    }
}

/// The options of `#[function(…)]`.
pub fn function(tokens: TokenStream) -> Result<Options> {
    let mut options = Options::default();
    let parser = syn::meta::parser(|meta| match meta.path.to_token_stream().to_string().as_str() {
        "group" => once(&meta, &mut options.group, role(value(&meta, "group = \"sampler\"")?)?),
        "dispatch" => once(
            &meta,
            &mut options.dispatch,
            mode(&meta, "dispatch", Dispatch::WORDS, Some(Dispatch::Custom))?,
        ),
        "execute" => once(&meta, &mut options.execute, mode(&meta, "execute", Execute::WORDS, None)?),
        "collect" => {
            once(&meta, &mut options.collect, mode(&meta, "collect", Collect::WORDS, Some(Collect::Custom))?)
        }
        "output" => {
            let value = value(&meta, "output = Summary")?.parse()?;
            once(&meta, &mut options.output, Chosen { value, span: meta.path.span() })
        }
        "over" => {
            let input = value(&meta, "over = \"dp\"")?;
            let axis = input.parse().map_err(|cause| {
                Error::new(cause.span(), "expected an axis's name in quotes, as in `\"dp\"`")
            })?;
            once(&meta, &mut options.over, axis)
        }
        "chunk" => once(&meta, &mut options.chunk, count(&meta, "chunk = 16")?),
        "concurrent" if meta.input.peek(Token![=]) => {
            once(&meta, &mut options.concurrent, count(&meta, "concurrent = 16")?)
        }
        "concurrent" => {
            once(&meta, &mut options.concurrent, Chosen { value: CONCURRENT_CALLS, span: meta.path.span() })
        }
        "skip_empty" => flag(&meta, &mut options.skip_empty),
        "retry" => flag(&meta, &mut options.retry),
        other => Err(unknown("option", other, meta.path.span(), FUNCTION_OPTIONS)),
    });
    parser.parse2(tokens)?;
    Ok(options)
}

/// The options of `#[snapshot(…)]`.
pub fn snapshot(tokens: TokenStream) -> Result<Layout> {
    let (mut layout, mut given) = (Layout::default(), None);
    let parser = syn::meta::parser(|meta| {
        layout = match meta.path.to_token_stream().to_string().as_str() {
            "replicated" | "sharded" if given.is_some() => {
                return Err(meta.error("a state is either `replicated` or `sharded`; keep one"));
            }
            "replicated" => Layout::Replicated,
            "sharded" => Layout::Sharded,
            other => return Err(unknown("option", other, meta.path.span(), &["replicated", "sharded"])),
        };
        flag(&meta, &mut given)
    });
    parser.parse2(tokens)?;
    Ok(layout)
}

fn value<'a>(meta: &ParseNestedMeta<'a>, example: &str) -> Result<syn::parse::ParseStream<'a>> {
    meta.value()
        .map_err(|_| Error::new(meta.path.span(), format!("this option needs a value, as in `{example}`")))
}

fn role(input: syn::parse::ParseStream<'_>) -> Result<LitStr> {
    let span = input.span();
    let role = input.parse::<LitStr>().ok().filter(|role| !role.value().is_empty());
    role.ok_or_else(|| Error::new(span, "expected a role's name in quotes, as in `\"sampler\"`"))
}

fn count(meta: &ParseNestedMeta<'_>, example: &str) -> Result<Chosen<usize>> {
    let input = value(meta, example)?;
    let wrong = Error::new(input.span(), format!("expected a number above 0, as in `{example}`"));
    let number = input
        .parse::<syn::LitInt>()
        .and_then(|number| number.base10_parse())
        .ok()
        .filter(|number| *number > 0);
    number.map(|value| Chosen { value, span: meta.path.span() }).ok_or(wrong)
}

fn once<T>(meta: &ParseNestedMeta<'_>, slot: &mut Option<T>, value: T) -> Result<()> {
    match slot.replace(value) {
        Some(_) => Err(Error::new(meta.path.span(), "this option is given twice; remove one")),
        None => Ok(()),
    }
}

fn flag(meta: &ParseNestedMeta<'_>, slot: &mut Option<Span>) -> Result<()> {
    if meta.input.peek(Token![=]) {
        return Err(Error::new(
            meta.path.span(),
            "this option takes no value; write its name alone, or leave it out",
        ));
    }
    once(meta, slot, meta.path.span())
}

fn mode<T, const N: usize>(
    meta: &ParseNestedMeta<'_>,
    option: &str,
    modes: [(&str, T); N],
    custom: Option<T>,
) -> Result<Chosen<Mode<T>>> {
    let names = modes.each_ref().map(|(name, _)| *name);
    let input = value(meta, &format!("{option} = \"{}\"", names[1]))?;
    let span = input.span();
    if let Ok(text) = input.parse::<LitStr>() {
        let known = modes.into_iter().find(|(name, _)| *name == text.value());
        let unknown = || unknown(&format!("`{option}` mode"), &text.value(), span, &names);
        return known
            .map(|(_, kind)| Chosen { value: Mode { kind, function: None }, span })
            .ok_or_else(unknown);
    }
    let path = input.parse::<Path>().ok();
    if let Some(name) = names.iter().find(|name| path.as_ref().is_some_and(|path| path.is_ident(name))) {
        let fix = if custom.is_some() {
            format!(", or `self::{name}` for a function of yours")
        } else {
            String::new()
        };
        return Err(Error::new(span, format!("write `{option} = \"{name}\"`, in quotes{fix}")));
    }
    let chosen =
        custom.zip(path).map(|(kind, path)| Chosen { value: Mode { kind, function: Some(path) }, span });
    chosen.ok_or_else(|| Error::new(span, format!("expected one of `\"{}\"`", names.join("\"`, `\""))))
}

fn unknown(what: &str, found: &str, span: Span, known: &[&str]) -> Error {
    let nearest = known.iter().min_by_key(|name| strsim::damerau_levenshtein(name, found));
    let fix = match nearest.filter(|name| strsim::damerau_levenshtein(name, found) <= 2) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("the choices are `{}`", known.join("`, `")),
    };
    Error::new(span, format!("unknown {what} `{found}`; {fix}"))
}
