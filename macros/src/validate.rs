//! Refuses what makes no sense, on the user's own token and with the fix.

use proc_macro2::Span;
use rankwise_rules::Part;
use syn::visit::Visit;
use syn::{Error, Result, TraitItem, Type};

use crate::model::{Function, Implementation, Signature, SnapshotPair, Worker};

fn refuse(span: Option<Span>, message: &str) -> Result<()> {
    span.map_or(Ok(()), |span| Err(Error::new(span, message)))
}

pub fn no_generics(generics: &syn::Generics, what: &str) -> Result<()> {
    if generics.params.is_empty() {
        return Ok(());
    }
    let message =
        format!("{what} cannot be generic, because another process must find it; use concrete types");
    Err(Error::new_spanned(&generics.params, message))
}

/// What of a trait has no meaning for a Python class.
pub fn python_trait(declared: &syn::ItemTrait) -> Result<()> {
    no_generics(&declared.generics, "a worker")?;
    if !declared.supertraits.is_empty() {
        return Err(Error::new_spanned(
            &declared.supertraits,
            "declare all of the class's functions in one trait",
        ));
    }
    for item in &declared.items {
        let TraitItem::Fn(method) = item else {
            return Err(Error::new_spanned(item, "the trait declares only functions; move this out of it"));
        };
        if let Some(body) = &method.default {
            return Err(Error::new_spanned(
                body,
                "the Python class has the code; write `;` in place of this",
            ));
        }
        if let syn::ReturnType::Type(_, made) = &method.sig.output
            && method.sig.ident == "new"
            && !matches!(&**made, Type::Path(made) if made.path.is_ident("Self"))
        {
            return Err(Error::new_spanned(
                made,
                "`new` stands for `__init__`, and returns nothing; remove this",
            ));
        }
    }
    Ok(())
}

pub fn callable(signature: &syn::Signature) -> Result<()> {
    no_generics(&signature.generics, "a worker's function")?;
    refuse(
        signature.unsafety.map(|token| token.span),
        "a worker's function cannot be `unsafe`; move that inside",
    )?;
    match signature.receiver() {
        Some(receiver) if !matches!(*receiver.ty, Type::Reference(_)) => {
            Err(Error::new_spanned(receiver, "the object outlives each call; take `&self` or `&mut self`"))
        }
        _ => Ok(()),
    }
}

/// Finds the first part of a type that cannot cross to another process.
struct Unsendable(Result<()>);

impl Visit<'_> for Unsendable {
    fn visit_type(&mut self, ty: &Type) {
        let message = match ty {
            Type::Reference(_) => {
                "a reference cannot go to another process; use an owned type, like `String` or `Vec<T>`"
            }
            Type::ImplTrait(_) => {
                "`impl Trait` cannot go to another process; name the type, or return `impl Stream<Item = T>`"
            }
            Type::Path(path) if path.path.segments.first().is_some_and(|first| first.ident == "Self") => {
                "`Self` would mean the handle on the caller's side; name the type"
            }
            _ => return syn::visit::visit_type(self, ty),
        };
        if self.0.is_ok() {
            self.0 = Err(Error::new_spanned(ty, message));
        }
    }
}

fn sendable<'a>(types: impl IntoIterator<Item = &'a Type>) -> Result<()> {
    let mut search = Unsendable(Ok(()));
    types.into_iter().for_each(|ty| search.visit_type(ty));
    search.0
}

fn arguments(signature: &Signature, sliced: bool) -> Result<()> {
    sendable(signature.arguments.iter().map(|argument| &argument.ty))?;
    let whole = signature.arguments.iter().find_map(|argument| argument.whole).filter(|_| !sliced);
    refuse(
        whole,
        "nothing is cut here, so `#[whole]` has no effect; remove it, or use `dispatch = \"slice\"`",
    )
}

fn no_stream(signature: &Signature) -> Result<()> {
    refuse(signature.stream.as_ref().map(|stream| stream.span), "only a `#[function]` can return a stream")
}

/// The token that stands for `part`.
fn span_of(part: Part, Function { signature, options, .. }: &Function) -> Option<Span> {
    let over = options.over.as_ref().map(syn::LitStr::span);
    match part {
        Part::Dispatch => options.dispatch.as_ref().map(|chosen| chosen.span).or(over),
        Part::Collect => options.collect.as_ref().map(|chosen| chosen.span),
        Part::Over => over,
        Part::Chunk => options.chunk.as_ref().map(|chosen| chosen.span),
        Part::Concurrent => options.concurrent.as_ref().map(|chosen| chosen.span),
        Part::SkipEmpty => options.skip_empty,
        Part::Retry => options.retry,
        Part::Stream => signature.stream.as_ref().map(|stream| stream.span),
    }
}

pub fn function(function: &Function) -> Result<()> {
    let Function { signature, options, .. } = function;
    let declaration = function.declaration();
    let sliced = declaration.dispatch().cuts();
    arguments(signature, sliced)?;
    sendable([&signature.value])?;
    if let Some((part, message)) = declaration.mistake() {
        return Err(Error::new(span_of(part, function).unwrap_or_else(Span::call_site), message));
    }
    refuse(
        span_of(Part::Concurrent, function).filter(|_| !signature.takes_self || signature.changes_self),
        "a `concurrent` function shares its object; take `&self`, and keep what changes in a `Cell` or `RefCell`",
    )?;
    refuse(
        span_of(Part::Dispatch, function)
            .filter(|_| sliced && signature.arguments.iter().all(|argument| argument.whole.is_some())),
        "there is no argument to cut; add one that implements `Split`, like `Vec<T>`, or use `dispatch = \"all\"`",
    )?;
    refuse(
        options.output.as_ref().map(|chosen| chosen.span).filter(|_| options.collect_function().is_none()),
        "`output` names what your own collect function returns; add `collect = path::to::function`, or remove it",
    )
}

/// The state of a Python worker is pickled, so its type may be left out.
fn snapshot_pair(SnapshotPair { snapshot, restore, .. }: &SnapshotPair, is_python: bool) -> Result<()> {
    refuse(
        (!snapshot.takes_self || !snapshot.arguments.is_empty()).then(|| snapshot.name.span()),
        "a `#[snapshot]` method takes `&self` and no arguments, and returns the state",
    )?;
    let takes_state = restore.arguments.len() == 1 || is_python && restore.arguments.is_empty();
    refuse(
        (!restore.takes_self || !takes_state).then(|| restore.name.span()),
        "a `#[restore]` method takes `&mut self` and one argument, the state",
    )?;
    no_stream(snapshot).and(no_stream(restore))?;
    sendable([&snapshot.value])?;
    arguments(restore, false)
}

pub fn worker(worker: &Worker) -> Result<()> {
    let is_python = matches!(worker.implementation, Implementation::Python(_));
    let mut signatures = worker.constructor.iter().chain(worker.signatures().map(|(signature, _)| signature));
    refuse(
        signatures.find_map(|signature| signature.context).filter(|_| is_python),
        "Python has its context from `rankwise.context()`; remove this parameter",
    )?;
    if let Some(new) = &worker.constructor {
        refuse(
            new.takes_self.then(|| new.name.span()),
            "`new` is the constructor, so it cannot take `self`",
        )?;
        no_stream(new)?;
        arguments(new, false)?;
    }
    for marked in &worker.functions {
        let name = &marked.signature.name;
        refuse(
            (name == "spawn" || name == "spawn_in").then(|| name.span()),
            "the handle uses this name to start the workers; rename the function",
        )?;
        function(marked)?;
        if let Some(role) = &marked.options.group
            && !worker.roles.is_empty()
            && worker.roles.iter().all(|known| known.value() != role.value())
        {
            return Err(Error::new(
                role.span(),
                "the worker has no such role; add it to `#[worker(group = […])]`",
            ));
        }
    }
    worker.snapshot_pair.as_ref().map_or(Ok(()), |pair| snapshot_pair(pair, is_python))
}
