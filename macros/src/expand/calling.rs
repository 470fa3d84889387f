//! The caller's side of a function: pack the arguments, and say how the answers are joined.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use rankwise_rules::Collect;
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use super::tokens::{codec, local, python_codec};
use crate::model::{Argument, Function};

/// What the caller gets.
pub fn output(function: &Function) -> TokenStream {
    let Function { signature, options, .. } = function;
    let value = &signature.value;
    match (&options.output, function.declaration().collect()) {
        (_, Collect::None) if signature.stream.is_some() => {
            quote!(::rankwise::Streaming<(usize, #value)>)
        }
        _ if signature.stream.is_some() => quote!(::rankwise::Streaming<#value>),
        (Some(output), ..) => quote::ToTokens::to_token_stream(&output.value),
        (None, Collect::None) => quote!(::std::vec::Vec<#value>),
        _ => quote!(#value),
    }
}

/// The trailing arguments of `call` and `launch`.
pub fn parts(function: &Function) -> TokenStream {
    let Function { signature, options, .. } = function;
    let declaration = function.declaration();
    let arguments = match options.dispatch_function() {
        Some(path) => custom_arguments(&signature.arguments, path),
        None if declaration.dispatch().cuts() => sliced_arguments(function),
        None => same_arguments(None, &signature.arguments),
    };
    let result = if function.is_python { python_codec(&signature.value) } else { codec(&signature.value) };
    let collect = collector(function);
    let reading = match (signature.stream.is_some(), declaration.collect()) {
        (false, ..) => quote!(joined(#result, #collect)),
        (true, Collect::None) => quote!(ranked_items(#result)),
        (true, ..) => quote!(items(#result)),
    };
    quote!(#arguments, ::rankwise::__private::reading::#reading)
}

/// A `Result` of the payload of `values`, which stand for `arguments`. `packer` may have some before them.
fn pack(
    packer: &TokenStream,
    arguments: &[Argument],
    values: impl Iterator<Item = syn::Ident>,
) -> TokenStream {
    let packed = arguments.iter().zip(values).map(|(argument, value)| {
        // The same as the rank's, so that a type that cannot travel is one error.
        let (name, codec) = (argument.name.unraw().to_string(), python_codec(&argument.ty));
        quote!(.put(#name, #codec, &#value)?)
    });
    quote!(#packer #(#packed)* .finish())
}

fn new_packer() -> TokenStream {
    quote!(::rankwise::__private::Packer::default())
}

/// A Python class has its `declaration` before the arguments of its constructor.
pub fn same_arguments(declaration: Option<TokenStream>, arguments: &[Argument]) -> TokenStream {
    let mut packer = new_packer();
    packer.extend(
        declaration.map(|value| quote!(.put("declaration", ::rankwise::__private::codec(), &#value)?)),
    );
    let pack = pack(&packer, arguments, arguments.iter().map(|argument| argument.name.clone()));
    quote!(::rankwise::__private::Arguments::same(move || #pack))
}

fn custom_arguments(arguments: &[Argument], path: &syn::Path) -> TokenStream {
    let names = arguments.iter().map(|argument| &argument.name);
    let types = arguments.iter().map(|argument| &argument.ty);
    let own: Vec<_> = (0..arguments.len()).map(|index| local(&format!("own_{index}"))).collect();
    let pack = pack(&new_packer(), arguments, own.iter().cloned());
    let tuple = quote!((#(#types,)*));
    quote! {
        ::rankwise::__private::Arguments::custom::<#tuple>((#(#names,)*), #path, |(#(#own,)*)| #pack)
    }
}

fn sliced_arguments(Function { signature, options, .. }: &Function) -> TokenStream {
    let tags: Vec<_> = (0..signature.arguments.len()).map(|index| local(&format!("tag_{index}"))).collect();
    let probes = signature.arguments.iter().map(|Argument { ty, whole, .. }| match whole {
        Some(_) => quote!(::rankwise::__private::Whole),
        None => quote!((&&&::rankwise::__private::Probe::<#ty>::NEW).tag()),
    });
    let columns = signature.arguments.iter().zip(&tags).map(|(Argument { name, ty, .. }, tag)| {
        let (text, codec) = (name.unraw().to_string(), python_codec(ty));
        let column = format_ident!("column", span = ty.span());
        quote!(#tag.#column(#text, #codec, #name))
    });
    let span = options.dispatch.as_ref().map_or_else(proc_macro2::Span::call_site, |chosen| chosen.span);
    let any = syn::Ident::new("any", proc_macro2::Span::mixed_site().located_at(span));
    quote!({
        #(let #tags = #probes;)*
        let #any = ::rankwise::__private::Whole #(.or(#tags))*;
        ::rankwise::__private::Arguments::sliced(#any, ::std::vec![#(#columns),*])
    })
}

fn collector(function: &Function) -> TokenStream {
    let Function { signature, options, .. } = function;
    let value = &signature.value;
    let span = value.span();
    match function.declaration().collect() {
        Collect::First => quote!(::rankwise::__private::collect::first),
        Collect::None => quote!(::rankwise::__private::collect::all),
        Collect::Flatten => quote_spanned!(span=> ::rankwise::__private::collect::flatten::<#value>),
        Collect::Mean => quote_spanned!(span=> ::rankwise::__private::collect::mean::<#value>),
        Collect::Sum => {
            quote_spanned!(span=> (&&&::rankwise::__private::Probe::<#value>::NEW).adder().of::<#value>())
        }
        Collect::Custom => {
            let (answers, output, path) = (local("answers"), output(function), options.collect_function());
            quote!(|#answers| ::rankwise::__private::collect::custom::<#value, #output>(#answers, #path))
        }
    }
}
