//! Turns the user's items into the model, and takes our own attributes off them.

use proc_macro2::TokenStream;
use quote::format_ident;
use syn::spanned::Spanned;
use syn::{
    Attribute, Error, FnArg, GenericArgument, ImplItem, LitStr, Meta, Pat, PathArguments, Result, TraitItem,
    Type,
};

use crate::model::{
    Argument, Function, Implementation, Layout, Signature, SnapshotPair, Stream, Worker, WorkerOptions,
};
use crate::{options, validate};

/// The roles of a `#[worker]` that stands on the struct.
pub fn type_roles(options: TokenStream, generics: &syn::Generics) -> Result<Vec<LitStr>> {
    validate::no_generics(generics, "a worker")?;
    roles_in_rust(options)
}

fn roles_in_rust(options: TokenStream) -> Result<Vec<LitStr>> {
    let WorkerOptions { roles, python } = options::worker(options)?;
    let misplaced = "`python` goes on a trait that declares the class's methods, not on a struct or an impl";
    python.map_or(Ok(roles), |class| Err(Error::new(class.span, misplaced)))
}

/// A method, with our attributes taken off it.
struct Method<'a> {
    sig: &'a syn::Signature,
    attrs: &'a [Attribute],
    marks: Vec<Attribute>,
    /// One entry for each parameter.
    whole: Vec<Option<Attribute>>,
}

impl<'a> Method<'a> {
    /// Take all methods before the first error can return, since the compiler would report each attribute left.
    fn take(attrs: &'a mut Vec<Attribute>, sig: &'a mut syn::Signature) -> Self {
        let ours =
            |attr: &mut Attribute| ["function", "snapshot", "restore"].iter().any(|name| is(attr, name));
        let (marks, whole) = (attrs.extract_if(.., ours).collect(), take_whole(sig));
        Self { sig, attrs, marks, whole }
    }
}

pub fn python_worker(options: TokenStream, declared: &mut syn::ItemTrait) -> Result<Worker> {
    let shape = validate::python_trait(declared);
    let methods: Vec<Method<'_>> = (declared.items.iter_mut())
        .filter_map(|item| if let TraitItem::Fn(method) = item { Some(method) } else { None })
        .map(|method| Method::take(&mut method.attrs, &mut method.sig))
        .collect();

    let WorkerOptions { roles, python } = options::worker(options)?;
    let unnamed = "a trait declares a Python class; name it, as in `#[worker(python = \"rewards.Scorer\")]`";
    let class = python.ok_or_else(|| Error::new(declared.ident.span(), unnamed))?;
    shape?;
    if let Some(method) = methods.iter().find(|method| method.marks.is_empty() && method.sig.ident != "new") {
        let fix = if method.sig.ident == "__init__" { "name it `new`" } else { "mark it `#[function]`" };
        return Err(Error::new(method.sig.ident.span(), format!("nothing can call this; {fix}")));
    }
    from_methods(&declared.ident, Implementation::Python(class), roles, methods)
}

pub fn worker(options: TokenStream, block: &mut syn::ItemImpl) -> Result<Worker> {
    let methods: Vec<Method<'_>> = (block.items.iter_mut())
        .filter_map(|item| if let ImplItem::Fn(method) = item { Some(method) } else { None })
        .map(|method| Method::take(&mut method.attrs, &mut method.sig))
        .collect();

    let roles = roles_in_rust(options)?;
    validate::no_generics(&block.generics, "a worker")?;
    if let Some((_, path, _)) = &block.trait_ {
        return Err(Error::new_spanned(
            path,
            "`#[worker]` goes on the struct's own impl block, not on a trait's",
        ));
    }
    let name = last_segment(&block.self_ty).filter(|segment| segment.arguments.is_none());
    let name =
        name.ok_or_else(|| Error::new_spanned(&block.self_ty, "a worker is a struct without generics"))?;
    from_methods(&name.ident, Implementation::Rust(block.self_ty.clone()), roles, methods)
}

fn from_methods(
    name: &syn::Ident,
    implementation: Implementation,
    roles: Vec<LitStr>,
    methods: Vec<Method<'_>>,
) -> Result<Worker> {
    let is_python = matches!(implementation, Implementation::Python(_));
    let (mut constructor, mut functions, mut snapshot, mut restore) = (None, Vec::new(), None, None);
    let mut layout = Layout::default();
    for method in methods {
        let read = || signature(method.sig, method.attrs, &method.whole);
        match &method.marks[..] {
            [_, extra, ..] => {
                return Err(Error::new_spanned(extra, "a method takes one mark; remove this one"));
            }
            [mark] if method.sig.ident == "new" => {
                return Err(Error::new_spanned(
                    mark,
                    "`new` is the constructor and runs on spawn; remove this mark",
                ));
            }
            [] if method.sig.ident == "new" => constructor = Some(read()?),
            [] => {
                if let Some(whole) = method.whole.iter().flatten().next() {
                    return Err(Error::new_spanned(
                        whole,
                        "`#[whole]` needs `#[function(dispatch = \"slice\")]`",
                    ));
                }
            }
            [mark] if is(mark, "function") => {
                let options = options::function(mark_options(mark)?)?;
                functions.push(Function { options, signature: read()?, is_python });
            }
            [mark] => {
                let slot = if is(mark, "snapshot") {
                    layout = options::snapshot(mark_options(mark)?)?;
                    &mut snapshot
                } else {
                    mark.meta
                        .require_path_only()
                        .map_err(|_| Error::new_spanned(mark, "this mark takes no options"))?;
                    &mut restore
                };
                if slot.replace(read()?).is_some() {
                    return Err(Error::new_spanned(mark, "only one method can have this mark; remove one"));
                }
            }
        }
    }
    let snapshot_pair = snapshot_pair(layout, snapshot, restore)?;
    let worker = Worker { name: name.clone(), implementation, roles, constructor, functions, snapshot_pair };
    validate::worker(&worker)?;
    Ok(worker)
}

fn snapshot_pair(
    layout: Layout,
    snapshot: Option<Signature>,
    restore: Option<Signature>,
) -> Result<Option<SnapshotPair>> {
    let (lonely, message) = match (snapshot, restore) {
        (Some(snapshot), Some(restore)) => return Ok(Some(SnapshotPair { layout, snapshot, restore })),
        (None, None) => return Ok(None),
        (Some(snapshot), None) => (snapshot, "nothing takes this state back; add a `#[restore]` method"),
        (None, Some(restore)) => (restore, "nothing saves a state for this; add a `#[snapshot]` method"),
    };
    Err(Error::new(lonely.name.span(), message))
}

pub fn free_function(options: TokenStream, item: &mut syn::ItemFn) -> Result<Function> {
    let whole = take_whole(&mut item.sig);
    if let Some(receiver) = item.sig.receiver() {
        return Err(Error::new_spanned(receiver, "this is a method; put `#[worker]` on its impl block"));
    }
    let function = Function {
        options: options::function(options)?,
        signature: signature(&item.sig, &item.attrs, &whole)?,
        is_python: false,
    };
    validate::function(&function)?;
    Ok(function)
}

fn is(attr: &Attribute, name: &str) -> bool {
    let segments: Vec<_> = attr.path().segments.iter().map(|segment| &segment.ident).collect();
    matches!(segments[..], [last] if last == name)
        || matches!(segments[..], [first, last] if first == "rankwise" && last == name)
}

fn mark_options(mark: &Attribute) -> Result<TokenStream> {
    match &mark.meta {
        Meta::Path(_) => Ok(TokenStream::new()),
        other => Ok(other.require_list()?.tokens.clone()),
    }
}

fn take_whole(signature: &mut syn::Signature) -> Vec<Option<Attribute>> {
    let take = |input: &mut FnArg| match input {
        FnArg::Typed(typed) => typed.attrs.extract_if(.., |attr| is(attr, "whole")).last(),
        FnArg::Receiver(_) => None,
    };
    signature.inputs.iter_mut().map(take).collect()
}

/// Sees through the invisible groups that `macro_rules!` puts around a type.
fn bare(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => bare(&group.elem),
        Type::Paren(paren) => bare(&paren.elem),
        other => other,
    }
}

fn last_segment(ty: &Type) -> Option<&syn::PathSegment> {
    if let Type::Path(path) = bare(ty) { path.path.segments.last() } else { None }
}

fn is_context(ty: &Type) -> bool {
    matches!(bare(ty), Type::Reference(reference) if last_segment(&reference.elem).is_some_and(|last| last.ident == "Context"))
}

fn signature(sig: &syn::Signature, attrs: &[Attribute], whole: &[Option<Attribute>]) -> Result<Signature> {
    validate::callable(sig)?;
    let mut context = None;
    let mut arguments = Vec::new();
    for (input, whole) in sig.inputs.iter().zip(whole) {
        let FnArg::Typed(typed) = input else { continue };
        if is_context(&typed.ty) {
            if context.is_some() || !arguments.is_empty() {
                return Err(Error::new_spanned(
                    typed,
                    "`&Context` must come before the arguments; move it first",
                ));
            }
            context = Some(typed.ty.span());
            continue;
        }
        let name = match &*typed.pat {
            Pat::Ident(pattern) => pattern.ident.clone(),
            _ => format_ident!("argument_{}", arguments.len() + 1),
        };
        arguments.push(Argument {
            name,
            ty: (*typed.ty).clone(),
            whole: whole.as_ref().map(|attr| attr.path().span()),
        });
    }
    let (value, fallible) = match &sig.output {
        syn::ReturnType::Default => (syn::parse_quote!(()), false),
        syn::ReturnType::Type(_, ty) => without_result(ty),
    };
    let (value, stream) = match stream_item(&value).map(without_result) {
        Some((item, has_fallible_items)) => (item, Some(Stream { span: value.span(), has_fallible_items })),
        None => (value, None),
    };
    let named = |name: &str| attrs.iter().filter(|attr| attr.path().is_ident(name)).cloned().collect();
    Ok(Signature {
        name: sig.ident.clone(),
        takes_self: sig.receiver().is_some(),
        changes_self: sig
            .receiver()
            .is_some_and(|receiver| matches!(&*receiver.ty, Type::Reference(to) if to.mutability.is_some())),
        context,
        is_async: sig.asyncness.is_some(),
        arguments,
        value,
        fallible,
        stream,
        docs: named("doc"),
        cfgs: named("cfg"),
    })
}

/// The `T` of `impl Stream<Item = T>`.
fn stream_item(ty: &Type) -> Option<&Type> {
    let Type::ImplTrait(bounds) = bare(ty) else { return None };
    bounds.bounds.iter().find_map(|bound| {
        let syn::TypeParamBound::Trait(bound) = bound else { return None };
        let last = bound.path.segments.last().filter(|last| last.ident == "Stream")?;
        let PathArguments::AngleBracketed(generics) = &last.arguments else { return None };
        if let GenericArgument::AssocType(item) = generics.args.first()? { Some(&item.ty) } else { None }
    })
}

fn without_result(ty: &Type) -> (Type, bool) {
    let Some(result) = last_segment(ty).filter(|last| last.ident == "Result") else {
        return (ty.clone(), false);
    };
    if let PathArguments::AngleBracketed(generics) = &result.arguments
        && let Some(GenericArgument::Type(value)) = generics.args.first()
    {
        return (value.clone(), true);
    }
    (syn::parse_quote!(<#ty as ::rankwise::__private::Fallible>::Value), true)
}
