//! The attribute and derive macros of Rankwise. They are documented where `rankwise` exports them.

mod entry;
mod expand;
mod model;
mod options;
mod parse;
mod split;
mod validate;

use proc_macro::TokenStream;

/// Implemented in `rankwise-macros`.
#[proc_macro_attribute]
pub fn worker(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut item = syn::parse_macro_input!(item as syn::Item);
    let glue = match &mut item {
        syn::Item::Impl(block) => parse::worker(options.into(), block).map(|worker| expand::worker(&worker)),
        syn::Item::Trait(declared) => {
            let glue = parse::python_worker(options.into(), declared).map(|worker| expand::worker(&worker));
            // Nothing implements it. It stays for the sake of its documentation, and of the names that it uses.
            declared
                .attrs
                .push(syn::parse_quote!(#[allow(dead_code, async_fn_in_trait, clippy::new_ret_no_self)]));
            glue
        }
        syn::Item::Struct(syn::ItemStruct { ident, generics, .. })
        | syn::Item::Enum(syn::ItemEnum { ident, generics, .. }) => {
            parse::type_roles(options.into(), generics).map(|roles| expand::type_roles(ident, &roles))
        }
        _ => Err(syn::Error::new(
            proc_macro2::Span::call_site(),
            "`#[worker]` goes on a struct, on its impl block, or on the trait that declares a Python class",
        )),
    };
    with_glue(&item, glue)
}

/// Implemented in `rankwise-macros`.
#[proc_macro_attribute]
pub fn function(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut item = syn::parse_macro_input!(item as syn::ItemFn);
    let function = parse::free_function(options.into(), &mut item);
    with_glue(&item, function.map(|function| expand::free_function(&function, &item.vis)))
}

/// Implemented in `rankwise-macros`.
#[proc_macro_derive(Split, attributes(split, whole))]
pub fn derive_split(item: TokenStream) -> TokenStream {
    split::derive(&syn::parse_macro_input!(item)).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Implemented in `rankwise-macros`.
#[proc_macro_attribute]
pub fn main(options: TokenStream, item: TokenStream) -> TokenStream {
    entry::expand(entry::EntryPoint::Main, options.into(), syn::parse_macro_input!(item)).into()
}

/// Implemented in `rankwise-macros`.
#[proc_macro_attribute]
pub fn test(options: TokenStream, item: TokenStream) -> TokenStream {
    entry::expand(entry::EntryPoint::Test, options.into(), syn::parse_macro_input!(item)).into()
}

/// The user's code is emitted even after a mistake, so that one mistake gives one error.
fn with_glue(item: &impl quote::ToTokens, glue: syn::Result<proc_macro2::TokenStream>) -> TokenStream {
    let glue = glue.unwrap_or_else(syn::Error::into_compile_error);
    quote::quote!(#item #glue).into()
}
