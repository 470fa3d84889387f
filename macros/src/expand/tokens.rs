//! Small pieces that both sides of the glue emit.

use proc_macro2::{Span, TokenStream};
use quote::quote_spanned;
use syn::spanned::Spanned;
use syn::{Ident, Type};

/// A local of ours, which no name of the user's can hide.
pub(super) fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// Spanned so that a type which cannot travel is blamed itself.
pub(super) fn codec(ty: &Type) -> TokenStream {
    quote_spanned!(ty.span()=> ::rankwise::__private::codec::<#ty>())
}

/// The same for what a Python worker returns.
pub(super) fn python_codec(ty: &Type) -> TokenStream {
    quote_spanned!(ty.span()=> ::rankwise::__private::python_codec::<#ty>())
}
