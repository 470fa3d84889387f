//! The one description of a worker that both sides read: its name, its functions and their options.

use proc_macro2::TokenStream;
use quote::quote;
use rankwise_rules::Runners;
use syn::Ident;
use syn::ext::IdentExt;

use super::tokens::local;
use crate::model::{Chosen, Function, Signature, SnapshotPair, Worker};

fn optional(value: Option<TokenStream>) -> TokenStream {
    match value {
        Some(value) => quote!(::core::option::Option::Some(#value)),
        None => quote!(::core::option::Option::None),
    }
}

fn number(chosen: Option<&Chosen<usize>>) -> TokenStream {
    optional(chosen.map(|Chosen { value, .. }| quote!(#value)))
}

/// As `Worker::function`.
pub(super) fn full_name(worker: &Worker, signature: &Signature) -> String {
    format!("{}::{}", worker.name.unraw(), signature.name.unraw())
}

fn function(function: &Function, name: &str) -> TokenStream {
    let Function { signature, options } = function;
    let [role, over] = [&options.group, &options.over]
        .map(|name| optional(name.as_ref().map(|name| quote!(::std::borrow::Cow::Borrowed(#name)))));
    let chunk = number(options.chunk.as_ref());
    let targets = match function.declaration().runners() {
        Runners::All => quote!(All),
        Runners::FirstAnswers => quote!(FirstAnswers),
        Runners::FirstRuns => quote!(FirstRuns),
        Runners::AnyRuns => quote!(AnyRuns),
        Runners::Chunks => quote!(Chunks(#chunk)),
    };
    let retry = options.retry.is_some();
    let skip_empty = options.skip_empty.is_some();
    let concurrent = number(options.concurrent.as_ref());
    let is_stream = signature.stream.is_some();
    quote! {
        ::rankwise::__private::FunctionSchema {
            name: ::std::borrow::Cow::Borrowed(#name),
            role: #role,
            targets: ::rankwise::__private::Targets::#targets,
            over: #over,
            retry: #retry,
            skip_empty: #skip_empty,
            concurrent: #concurrent,
            is_stream: #is_stream,
        }
    }
}

/// What `__RANKWISE_TYPE` is made of.
struct Registration<'a> {
    name: &'a Ident,
    functions: Vec<TokenStream>,
    snapshot_functions: Option<TokenStream>,
}

impl Registration<'_> {
    /// Defines `__RANKWISE_TYPE`, in the executable's list.
    fn emit(self, roles: &TokenStream, construct: &TokenStream) -> TokenStream {
        let name = self.name.unraw().to_string();
        let functions = self.functions;
        let count = functions.len();
        let snapshot_functions =
            self.snapshot_functions.unwrap_or_else(|| quote!(::core::option::Option::None));
        let call = local("call");
        quote! {
            static __RANKWISE_FUNCTIONS: [::rankwise::__private::FunctionSchema; #count] = [#(#functions),*];

            #[::rankwise::__private::linkme::distributed_slice(::rankwise::__private::RANKWISE_WORKER_TYPES)]
            #[linkme(crate = ::rankwise::__private::linkme)]
            static __RANKWISE_TYPE: ::rankwise::__private::WorkerType = ::rankwise::__private::WorkerType {
                schema: ::rankwise::__private::WorkerSchema {
                    module: ::std::borrow::Cow::Borrowed(::core::module_path!()),
                    name: ::std::borrow::Cow::Borrowed(#name),
                    occurrence: 0,
                    language: ::rankwise::__private::Language::Rust,
                    functions: ::std::borrow::Cow::Borrowed(&__RANKWISE_FUNCTIONS),
                    snapshot_functions: #snapshot_functions,
                },
                roles: #roles,
                construct: |#call| ::core::result::Result::Ok(::std::boxed::Box::new(#construct)),
            };
        }
    }
}

pub(super) fn of_worker(worker: &Worker, roles: &TokenStream, construct: &TokenStream) -> TokenStream {
    let mut functions: Vec<TokenStream> =
        worker.functions.iter().map(|one| function(one, &full_name(worker, &one.signature))).collect();
    let mut snapshot_functions = None;
    // `#[snapshot]` and `#[restore]` are numbered after the functions.
    if let Some(SnapshotPair { snapshot, restore }) = &worker.snapshot_pair {
        let id = functions.len() as u16;
        let (saved, restored) = (&snapshot.value, &restore.arguments[0].ty);
        let cfgs = snapshot.cfgs.iter().chain(&restore.cfgs);
        let pair = local("_pair");
        snapshot_functions = Some(quote! {{
            let #pair = ::core::option::Option::None::<::rankwise::__private::SnapshotFunctions>;
            #(#cfgs)*
            let #pair = ::core::option::Option::Some(::rankwise::__private::snapshot_functions::<#saved, #restored>(
                ::rankwise::__private::FunctionId(#id),
                ::rankwise::__private::FunctionId(#id + 1),
            ));
            #pair
        }});
        for signature in [snapshot, restore] {
            let name = full_name(worker, signature);
            functions.push(quote!(::rankwise::__private::FunctionSchema::plain(#name)));
        }
    }
    Registration { name: &worker.name, functions, snapshot_functions }.emit(roles, construct)
}

pub(super) fn of_free_function(free: &Function, roles: &TokenStream) -> TokenStream {
    let name = &free.signature.name;
    let functions = vec![function(free, &name.unraw().to_string())];
    Registration { name, functions, snapshot_functions: None }.emit(roles, &quote!(#name {}))
}
