//! The one description of a worker that both sides read: its name, its functions and their options.

use proc_macro2::TokenStream;
use quote::quote;
use rankwise_rules::Runners;
use syn::Ident;
use syn::ext::IdentExt;

use super::tokens::local;
use crate::model::{Chosen, Function, Implementation, Layout, PythonClass, Signature, SnapshotPair, Worker};

fn optional(value: Option<TokenStream>) -> TokenStream {
    match value {
        Some(value) => quote!(::core::option::Option::Some(#value)),
        None => quote!(::core::option::Option::None),
    }
}

fn number(chosen: Option<&Chosen<usize>>) -> TokenStream {
    optional(chosen.map(|Chosen { value, .. }| quote!(#value)))
}

/// As `Worker::function`, or `Class.function`.
pub(super) fn full_name(worker: &Worker, signature: &Signature) -> String {
    match &worker.implementation {
        Implementation::Rust(_) => format!("{}::{}", worker.name.unraw(), signature.name.unraw()),
        Implementation::Python(class) => format!("{}.{}", class.name, signature.name.unraw()),
    }
}

fn function(function: &Function, name: &str) -> TokenStream {
    let Function { signature, options, .. } = function;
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

/// A type's functions, as its schema lists them.
pub(super) struct Functions {
    schemas: Vec<TokenStream>,
    snapshot_functions: Option<TokenStream>,
}

impl Functions {
    /// The static that a `WorkerSchema` borrows, and that schema.
    fn emit(self, module: &TokenStream, name: &str, language: &TokenStream) -> (TokenStream, TokenStream) {
        let (functions, count) = (&self.schemas, self.schemas.len());
        let snapshot_functions =
            self.snapshot_functions.unwrap_or_else(|| quote!(::core::option::Option::None));
        let listed = quote! {
            static __RANKWISE_FUNCTIONS: [::rankwise::__private::FunctionSchema; #count] = [#(#functions),*];
        };
        let schema = quote! {
            ::rankwise::__private::WorkerSchema {
                module: ::std::borrow::Cow::Borrowed(#module),
                name: ::std::borrow::Cow::Borrowed(#name),
                occurrence: 0,
                language: ::rankwise::__private::Language::#language,
                functions: ::std::borrow::Cow::Borrowed(&__RANKWISE_FUNCTIONS),
                snapshot_functions: #snapshot_functions,
            }
        };
        (listed, schema)
    }

    /// Defines `__RANKWISE_TYPE`, in the executable's list.
    pub fn in_rust(self, name: &Ident, roles: &TokenStream, construct: &TokenStream) -> TokenStream {
        let (listed, schema) =
            self.emit(&quote!(::core::module_path!()), &name.unraw().to_string(), &quote!(Rust));
        let call = local("call");
        quote! {
            #listed

            #[::rankwise::__private::linkme::distributed_slice(::rankwise::__private::RANKWISE_WORKER_TYPES)]
            #[linkme(crate = ::rankwise::__private::linkme)]
            static __RANKWISE_TYPE: ::rankwise::__private::WorkerType = ::rankwise::__private::WorkerType {
                schema: #schema,
                roles: #roles,
                construct: |#call| ::core::result::Result::Ok(::std::boxed::Box::new(#construct)),
            };
        }
    }

    /// Defines `__RANKWISE_TYPE`, which only the driver needs.
    pub fn in_python(
        self,
        PythonClass { module, name, .. }: &PythonClass,
        roles: &TokenStream,
    ) -> TokenStream {
        let (listed, schema) = self.emit(&quote!(#module), name, &quote!(Python));
        quote! {
            #listed

            static __RANKWISE_TYPE: ::rankwise::__private::PythonType =
                ::rankwise::__private::PythonType { schema: #schema, roles: #roles };
        }
    }
}

pub(super) fn of_worker(worker: &Worker) -> Functions {
    let mut functions: Vec<TokenStream> =
        worker.functions.iter().map(|one| function(one, &full_name(worker, &one.signature))).collect();
    let mut snapshot_functions = None;
    // `#[snapshot]` and `#[restore]` are numbered after the functions.
    if let Some(SnapshotPair { layout, snapshot, restore }) = &worker.snapshot_pair {
        let id = functions.len() as u16;
        let saved = &snapshot.value;
        let restored = restore.arguments.first().map_or(saved, |state| &state.ty);
        let cfgs = snapshot.cfgs.iter().chain(&restore.cfgs);
        let pair = local("_pair");
        let layout = match layout {
            Layout::PerRank => quote!(PerRank),
            Layout::Replicated => quote!(Replicated),
            Layout::Sharded => quote!(Sharded),
        };
        snapshot_functions = Some(quote! {{
            let #pair = ::core::option::Option::None::<::rankwise::__private::SnapshotFunctions>;
            #(#cfgs)*
            let #pair = ::core::option::Option::Some(::rankwise::__private::snapshot_functions::<#saved, #restored>(
                ::rankwise::__private::FunctionId(#id),
                ::rankwise::__private::FunctionId(#id + 1),
                ::rankwise::__private::StateLayout::#layout,
            ));
            #pair
        }});
        for signature in [snapshot, restore] {
            let name = full_name(worker, signature);
            functions.push(quote!(::rankwise::__private::FunctionSchema::plain(#name)));
        }
    }
    Functions { schemas: functions, snapshot_functions }
}

pub(super) fn of_free_function(free: &Function, roles: &TokenStream) -> TokenStream {
    let name = &free.signature.name;
    let schemas = vec![function(free, &name.unraw().to_string())];
    Functions { schemas, snapshot_functions: None }.in_rust(name, roles, &quote!(#name {}))
}
