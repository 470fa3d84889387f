//! The one description of a worker that both sides read: its name, its functions and their options.

use proc_macro2::TokenStream;
use quote::quote;
use rankwise_rules::Runners;
use syn::Ident;
use syn::ext::IdentExt;
use syn::visit_mut::VisitMut;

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

/// As it is written, but with no paths, since another program reaches the same types by other ones.
fn type_name(ty: &syn::Type) -> String {
    struct WithoutPaths;
    impl VisitMut for WithoutPaths {
        fn visit_path_mut(&mut self, path: &mut syn::Path) {
            path.leading_colon = None;
            path.segments = path.segments.pop().map(syn::punctuated::Pair::into_value).into_iter().collect();
            syn::visit_mut::visit_path_mut(self, path);
        }

        fn visit_type_path_mut(&mut self, ty: &mut syn::TypePath) {
            ty.qself = None;
            self.visit_path_mut(&mut ty.path);
        }
    }
    let mut ty = ty.clone();
    WithoutPaths.visit_type_mut(&mut ty);
    quote!(#ty).to_string().replace([' ', '\n'], "").replace(',', ", ")
}

fn signature(function: &Function) -> TokenStream {
    let (Function { signature, .. }, declaration) = (function, function.declaration());
    let text = |text: &str| quote!(::std::borrow::Cow::Borrowed(#text));
    let parameters = signature.arguments.iter().map(|argument| {
        let (name, type_name) = (text(&argument.name.unraw().to_string()), text(&type_name(&argument.ty)));
        quote! {
            ::rankwise::__private::Parameter {
                name: #name,
                type_name: ::core::option::Option::Some(#type_name),
                has_default: false,
            }
        }
    });
    let whole = signature.arguments.iter().filter(|argument| argument.whole.is_some());
    let whole = whole.map(|argument| text(&argument.name.unraw().to_string()));
    let result = text(&type_name(&signature.value));
    let (dispatch, collect) = (text(declaration.dispatch().word()), text(declaration.collect().word()));
    quote! {
        ::rankwise::__private::FunctionSignature {
            parameters: ::std::borrow::Cow::Borrowed(&[#(#parameters),*]),
            is_open: false,
            whole: ::std::borrow::Cow::Borrowed(&[#(#whole),*]),
            result: ::core::option::Option::Some(#result),
            dispatch: #dispatch,
            collect: #collect,
            pickled_options: ::core::option::Option::None,
        }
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
    let signature = self::signature(function);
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
            signature: #signature,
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
