//! What a rank is told of the Python class that it is to build.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;

use crate::model::{PythonClass, Signature, Worker};

fn parameters(signature: Option<&Signature>) -> Vec<String> {
    let arguments = signature.iter().flat_map(|signature| &signature.arguments);
    arguments.map(|argument| argument.name.unraw().to_string()).collect()
}

fn names(names: &[String]) -> TokenStream {
    quote!(::std::vec![#(::std::borrow::Cow::Borrowed(#names)),*])
}

/// An expression of the type `ClassDeclaration`.
pub(super) fn declaration(PythonClass { module, name, .. }: &PythonClass, worker: &Worker) -> TokenStream {
    let constructor_parameters = names(&parameters(worker.constructor.as_ref()));
    let methods = worker.signatures().enumerate().map(|(id, (signature, is_concurrent))| {
        // The snapshot and the restore come after the functions.
        let (gives_snapshot, takes_snapshot) = (id == worker.functions.len(), id > worker.functions.len());
        let parameters =
            names(&if takes_snapshot { vec!["state".to_owned()] } else { parameters(Some(signature)) });
        let (name, is_stream) = (signature.name.unraw().to_string(), signature.stream.is_some());
        let conditions = signature.cfgs.iter().filter_map(|cfg| Some(&cfg.meta.require_list().ok()?.tokens));
        quote! {
            ::core::cfg!(all(#(#conditions),*)).then(|| ::rankwise::__private::MethodDeclaration {
                name: ::std::borrow::Cow::Borrowed(#name),
                parameters: #parameters,
                is_stream: #is_stream,
                is_concurrent: #is_concurrent,
                gives_snapshot: #gives_snapshot,
            })
        }
    });
    quote! {
        ::rankwise::__private::ClassDeclaration {
            module: ::std::borrow::Cow::Borrowed(#module),
            name: ::std::borrow::Cow::Borrowed(#name),
            constructor_parameters: #constructor_parameters,
            methods: ::std::vec![#(#methods),*],
        }
    }
}
