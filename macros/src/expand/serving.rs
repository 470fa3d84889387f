//! The worker's side of a function: unpack the arguments, run it, and pack the result.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use super::tokens::{codec, local, python_codec};
use crate::model::{Layout, Signature, Worker};

/// The value of a user's `Result`, or else a return with its failure.
fn unless_it_failed(outcome: &TokenStream) -> TokenStream {
    let (result, error) = (local("result"), local("error"));
    quote! {
        match #outcome {
            ::core::result::Result::Ok(#result) => #result,
            ::core::result::Result::Err(#error) => {
                return ::core::result::Result::Err((&&&::rankwise::__private::Raised::new(#error)).describe());
            }
        }
    }
}

/// An expression that runs the function and gives its value, or returns its failure.
fn run(Served { callee, signature, is_concurrent, shard }: &Served<'_>) -> TokenStream {
    let call = local("call");
    let values: Vec<_> =
        (0..signature.arguments.len()).map(|index| local(&format!("value_{index}"))).collect();
    let reads = signature.arguments.iter().map(|argument| {
        // A Python worker may be the caller.
        let (name, codec) = (argument.name.unraw().to_string(), python_codec(&argument.ty));
        match shard {
            Some(shards) => quote!(#shards.take(#call, #codec)?),
            None => quote!(#call.argument(#codec, #name)?),
        }
    });
    let object = signature.takes_self.then(|| if *is_concurrent { quote!(&*self,) } else { quote!(self,) });
    let context = signature.context.map(|_| quote!(#call.context(),));
    let mut running = quote!(#callee(#object #context #(#values),*));
    if signature.is_async {
        running = if *is_concurrent { quote!(#running.await) } else { quote!(#call.block_on(#running)) };
    }
    if signature.fallible {
        running = unless_it_failed(&running);
    }
    quote!({
        #(let #values = #reads;)*
        #running
    })
}

/// An expression that builds the object.
pub fn construct(ty: &syn::Type, constructor: Option<&Signature>) -> TokenStream {
    let Some(new) = constructor else {
        return quote_spanned!(ty.span()=> ::rankwise::__private::by_default::<#ty>());
    };
    let running =
        run(&Served { callee: quote!(<#ty>::new), signature: new, is_concurrent: false, shard: None });
    let made = syn::Ident::new("made", proc_macro2::Span::mixed_site().located_at(new.name.span()));
    quote!({
        let #made = #running;
        ::rankwise::__private::constructed::<#ty, _>(#made)
    })
}

/// One function of the dispatch table.
struct Served<'a> {
    callee: TokenStream,
    signature: &'a Signature,
    is_concurrent: bool,
    /// For a sharded `#[snapshot]` and its `#[restore]`, what cuts and joins their state.
    shard: Option<TokenStream>,
}

fn arm(index: usize, served: &Served<'_>) -> TokenStream {
    let Served { signature, is_concurrent, shard, .. } = served;
    let (call, result, item) = (local("call"), local("result"), local("item"));
    let (id, cfgs) = (index as u16, &signature.cfgs);
    let (running, codec) = (run(served), codec(&signature.value));
    let open = signature.stream.as_ref().map(|stream| {
        let value = if stream.has_fallible_items { unless_it_failed(&quote!(#item)) } else { quote!(#item) };
        quote!(|#item| ::core::result::Result::Ok(#value))
    });
    let ending = match (open, is_concurrent) {
        (None, _) if shard.is_some() && signature.arguments.is_empty() => {
            quote!(#shard.give(#call, #codec, #result))
        }
        (None, _) => quote!(#call.answer(#codec, #result)),
        (Some(open), true) => quote!(#call.stream(#codec, #result, #open).await),
        (Some(open), false) => quote!(#call.stream_alone(#codec, #result, #open)),
    };
    quote! {
        #(#cfgs)*
        #id => {
            let #result = #running;
            #ending
        }
    }
}

fn object(ty: &TokenStream, functions: &[Served<'_>]) -> TokenStream {
    let (call, function) = (local("call"), local("function"));
    let [exclusive, concurrent] = [false, true].map(|is_concurrent| {
        let served = functions.iter().enumerate().filter(|(_, served)| served.is_concurrent == is_concurrent);
        let arms = served.map(|(index, served)| arm(index, served));
        quote! {
            match #function.0 {
                #(#arms)*
                _ => ::core::result::Result::Err(#call.unknown(#function)),
            }
        }
    });
    quote! {
        impl ::rankwise::__private::Object for #ty {
            fn invoke(
                &mut self,
                #function: ::rankwise::__private::FunctionId,
                #call: &mut ::rankwise::__private::Invocation,
            ) -> ::core::result::Result<::rankwise::__private::Payload, ::rankwise::__private::Failure> {
                #exclusive
            }

            #[allow(unused_mut)]
            fn start(
                self: ::std::rc::Rc<Self>,
                #function: ::rankwise::__private::FunctionId,
                mut #call: ::rankwise::__private::Invocation,
            ) -> ::rankwise::__private::Started {
                ::std::boxed::Box::pin(async move { #concurrent })
            }
        }
    }
}

pub fn worker(ty: &syn::Type, worker: &Worker) -> TokenStream {
    let sharded = worker.snapshot_pair.as_ref().filter(|pair| pair.layout == Layout::Sharded);
    let shards = sharded.map(|pair| {
        let state = &pair.snapshot.value;
        quote_spanned!(state.span()=> ::rankwise::__private::shards::<#state>())
    });
    let served = worker.signatures().enumerate().map(|(id, (signature, is_concurrent))| {
        let (name, shard) = (&signature.name, shards.clone().filter(|_| id >= worker.functions.len()));
        Served { callee: quote!(Self::#name), signature, is_concurrent, shard }
    });
    object(&quote::ToTokens::to_token_stream(ty), &served.collect::<Vec<_>>())
}

pub fn free_function(signature: &Signature) -> TokenStream {
    let name = &signature.name;
    object(&quote!(#name), &[Served { callee: quote!(#name), signature, is_concurrent: false, shard: None }])
}
