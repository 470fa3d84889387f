//! The worker's side of a function: unpack the arguments, run it, and pack the result.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use super::{local, wire};
use crate::model::{Checkpoint, Signature, Worker};

/// An expression that runs the function and gives its value, or returns its failure.
fn run(callee: &TokenStream, signature: &Signature) -> TokenStream {
    let (call, result, error) = (local("call"), local("result"), local("error"));
    let values: Vec<_> =
        (0..signature.arguments.len()).map(|index| local(&format!("value_{index}"))).collect();
    let reads = signature.arguments.iter().map(|argument| {
        let (name, wire) = (argument.name.unraw().to_string(), wire(&argument.ty));
        quote!(#call.argument(#wire, #name)?)
    });
    let object = signature.takes_self.then(|| quote!(self,));
    let context = signature.takes_context.then(|| quote!(#call.context(),));
    let mut running = quote!(#callee(#object #context #(#values),*));
    if signature.is_async {
        running = quote!(#call.block_on(#running));
    }
    if signature.fallible {
        running = quote! {
            match #running {
                ::core::result::Result::Ok(#result) => #result,
                ::core::result::Result::Err(#error) => {
                    return ::core::result::Result::Err((&&&::rankwise::__private::Raised::new(#error)).describe());
                }
            }
        };
    }
    quote!({
        #(let #values = #reads;)*
        #running
    })
}

/// An expression that builds the object.
pub fn construct(Worker { ty, constructor, .. }: &Worker) -> TokenStream {
    let Some(new) = constructor else {
        return quote_spanned!(ty.span()=> ::rankwise::__private::by_default::<#ty>());
    };
    let running = run(&quote!(<#ty>::new), new);
    let made = syn::Ident::new("made", proc_macro2::Span::mixed_site().located_at(new.name.span()));
    quote!({
        let #made = #running;
        ::rankwise::__private::constructed::<#ty, _>(#made)
    })
}

/// `#[snapshot]` and `#[restore]` are numbered after the functions.
pub fn checkpoint(worker: &Worker) -> TokenStream {
    let Some(Checkpoint { snapshot, restore }) = &worker.checkpoint else {
        return quote!(::core::option::Option::None);
    };
    let id = worker.functions.len() as u16;
    let (saved, restored) = (&snapshot.value, &restore.arguments[0].ty);
    let name = |signature: &Signature| format!("{}::{}", worker.name.unraw(), signature.name.unraw());
    let (snapshot, restore) = (name(snapshot), name(restore));
    quote! {
        ::core::option::Option::Some(::rankwise::__private::Checkpoint::new::<#saved, #restored>(
            (#snapshot, ::rankwise::__private::FunctionId(#id)),
            (#restore, ::rankwise::__private::FunctionId(#id + 1)),
        ))
    }
}

fn object<'a>(
    ty: &TokenStream,
    functions: impl Iterator<Item = (TokenStream, &'a Signature)>,
) -> TokenStream {
    let (call, function, result) = (local("call"), local("function"), local("result"));
    let arms = functions.enumerate().map(|(index, (callee, signature))| {
        let (id, cfgs) = (index as u16, &signature.cfgs);
        let (running, wire) = (run(&callee, signature), wire(&signature.value));
        quote! {
            #(#cfgs)*
            #id => {
                let #result = #running;
                #call.answer(#wire, #result)
            }
        }
    });
    quote! {
        impl ::rankwise::__private::Object for #ty {
            fn invoke(
                &mut self,
                #function: ::rankwise::__private::FunctionId,
                #call: &mut ::rankwise::__private::Invocation<'_>,
            ) -> ::core::result::Result<::rankwise::__private::Payload, ::rankwise::__private::Failure> {
                match #function.0 {
                    #(#arms)*
                    _ => ::core::result::Result::Err(#call.unknown(#function)),
                }
            }
        }
    }
}

pub fn worker(Worker { ty, functions, checkpoint, .. }: &Worker) -> TokenStream {
    let checkpoint = checkpoint.iter().flat_map(|checkpoint| [&checkpoint.snapshot, &checkpoint.restore]);
    let functions = functions.iter().map(|function| &function.signature).chain(checkpoint).map(|signature| {
        let name = &signature.name;
        (quote!(Self::#name), signature)
    });
    object(&quote!(#ty), functions)
}

pub fn free_function(signature: &Signature) -> TokenStream {
    let name = &signature.name;
    object(&quote!(#name), std::iter::once((quote!(#name), signature)))
}
